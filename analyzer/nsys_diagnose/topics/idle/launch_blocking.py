"""Every launch waits for its own kernel, as CUDA_LAUNCH_BLOCKING=1 makes it."""

from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact, how_many
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, RootCause
from nsys_diagnose.findings.rule import Recommendation
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import Fix, FixKind, HostTime
from nsys_diagnose.model.trace import CallKind


def _spans(run: Needs, rest: TimeCost) -> dict[int, Spans]:
    calls = run.timeline.host.calls
    launches = run.timeline.blocking & (column(calls, "kind") == CallKind.LAUNCH)
    if not launches.any():
        return {}
    inside = Spans.cover(frames.taken(calls, launches))
    drained = {gpu.index: gpu.ledger.drained_by.where(lambda part: launches[part.tag]) for gpu in run.window.gpus}
    return {index: Spans.merge([inside, after]) for index, after in drained.items()}


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    calls, inside = run.timeline.calls_with_blocking, run.window.gpus[0].parts.hold_start
    count = frames.filtered(
        calls.select("start_ns", "kind", "blocking"), inside, blocking=True, kind=int(CallKind.LAUNCH)
    ).height
    each = run.window.per_step(count)
    return Recommendation(
        title="Unset CUDA_LAUNCH_BLOCKING",
        seen=f"Launches that block left the GPU idle for {cost.in_words}.",
        why=(
            "Nearly every launch call returned just after its kernel had ended, however long the kernel ran. So the "
            "host never gets ahead, and the GPU idles between any two kernels. This is told from the timing alone."
        ),
        confidence="likely",
        facts=(fact("Launches that block", how_many(run.window, count), call_count=count, calls_per_step=each),),
        actions=(
            "Remove `CUDA_LAUNCH_BLOCKING=1` from the job script, the container and `os.environ`. It is for debugging.",
            "If it is not set, look for a debugger or another tool that runs kernels one at a time.",
        ),
        confirm="In a new trace, a launch call should take some microseconds, whatever its kernel takes.",
        fixes=(Fix(FixKind.HOST, HostTime.BLOCKING_LAUNCHES),),
        assumption="launches return at once",
    )


RULE = LedgerRule(
    "launch-blocking",
    "Synchronous launches",
    Cause.SYNC,
    _recommend,
    root_cause=RootCause("due to launches that wait for their own kernels", (Cause.SYNC,), _spans),
)
