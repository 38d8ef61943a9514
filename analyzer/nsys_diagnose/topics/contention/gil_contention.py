"""The launching thread waits for Python's global interpreter lock, which another thread holds."""

from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import grouped, sums
from nsys_diagnose.events.idle.interpreter import gil_holders
from nsys_diagnose.findings import names
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import breakdown
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, all_time_of
from nsys_diagnose.findings.missing_records import not_python
from nsys_diagnose.findings.rule import SUSPECT_HOST_SHARE, NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind, HostTime
from nsys_diagnose.model.records import Record
from nsys_diagnose.model.trace import THREADS_PER_PID, InterpreterState


def _holders(run: Needs, cost: TimeCost) -> list[tuple[int, Spans]]:
    """Each thread that held the GIL while the GPU waited, and when. The longest first."""
    threads, late = run.timeline.threads, run.evidence.idle_by_thread(cost, [Reason.GIL_WAIT])
    waits = grouped((threads.group_leaders[thread], spans) for thread, spans in late)
    held = grouped(
        holding
        for leader, parts in waits.items()
        for holding in gil_holders(run.timeline.host, threads.group_of(leader), Spans.merge(parts)).items()
    )
    merged = [(holder, Spans.merge(parts)) for holder, parts in held.items()]
    return sorted(merged, key=lambda item: (-item[1].total_ns, item[0]))


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    cost_ns, holders = cost.time_ns(Cause.HOST_CODE), _holders(run, cost)
    labels_ns = sums(item for holder in holders for item in run.timeline.threads.time_by_label(*holder).items())
    by_thread = {
        f"pid {run.capture.recorded_pid(holder // THREADS_PER_PID)}, tid {holder % THREADS_PER_PID}": spans.total_ns
        for holder, spans in holders
    }
    by_range = {names.range(label): time_ns for label, time_ns in labels_ns.items()}
    return Recommendation(
        title="Move the other threads' Python work to another process",
        seen=f"The GPU waited while the launching thread waited for the GIL, for {cost.in_words}.",
        why="With nothing queued, the GIL trace shows the launching thread waiting, and another thread holding it.",
        facts=(
            breakdown("Who held the GIL", by_thread, cost_ns),
            breakdown("Their NVTX ranges", by_range, cost_ns, quote=True),
        ),
        frames=run.hot_frames.during(holders),
        actions=(
            "Run that thread's work (tokenising, decoding, logging, serving HTTP) in a process of its own.",
            "Or do it in calls that release the GIL, such as NumPy's or a compiled extension's.",
            "As a stopgap, `sys.setswitchinterval(0.0005)` makes a thread give the GIL back sooner.",
        ),
        confirm="Stop that thread for one run, or give it canned results, and compare step times.",
        fixes=(Fix(FixKind.HOST, HostTime.GIL_WAIT),),
        assumption="the launching thread no longer waits for the GIL",
    )


def _not_checkable(run: Needs) -> NotCheckable | None:
    if (run.timeline.host.interpreter["state"] == InterpreterState.HOLDS_GIL).any() or not_python(run):
        return None
    is_wanted = run.program.framework.is_python and run.window.share(Cause.HOST_CODE) >= SUSPECT_HOST_SHARE
    return NotCheckable("Waits for Python's GIL were not recorded.", Record.GIL, is_wanted)


RULE = LedgerRule(
    "gil-contention",
    "GIL contention",
    Cause.HOST_CODE,
    _recommend,
    _not_checkable,
    not_python,
    root_cause=all_time_of(Reason.GIL_WAIT, "spent waiting for the GIL"),
)
