"""A loader's worker processes are started anew for each epoch, and the first batches have to be waited for."""

from nsys_diagnose import catalogue
from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import FOREVER_NS, Span, Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import Needs
from nsys_diagnose.findings.rule import MIN_ACTION_SHARE
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.result import Fact

TITLE = "Keep the loader's workers alive between epochs"
ACTION = (
    "The thread starts or reaps processes during these gaps, as a `DataLoader` does for each epoch: give it "
    "`persistent_workers=True`. More workers would take longer to start."
)
BETWEEN_LOOPS = "If real runs have several epochs, `persistent_workers=True` starts each loader's workers only once."


def restart_share(run: Needs, cost: TimeCost, *reasons: Reason) -> float:
    """The share of the time for `reasons` that lies in gaps in which the thread forks, or waits for a child."""
    if run.program.framework.name != "PyTorch" or not run.activity.has_loader:
        return 0
    forks = catalogue.named(run.timeline.host.os_calls, "name", catalogue.CHILD_PROCESS_CALL)
    return run.evidence.share_around(cost, forks, *reasons)


def first_batches(run: Needs) -> Fact | None:
    """A loop's wait for its first batch lies in its warm-up, and comes again with each epoch."""
    if (gpu := run.window.leader) is None:
        return None
    inside_ns = gpu.by_cause[Cause.DATA_STALL]
    time_ns = gpu.ledger.by_cause(Span(gpu.timeline.extent.start_ns, gpu.span.end_ns))[Cause.DATA_STALL] - inside_ns
    if time_ns < MIN_ACTION_SHARE * (gpu.parts.total_ns - inside_ns):
        return None
    value = f"the GPU waits {units.duration(time_ns)} more for input between its first operation and the timed steps. "
    value += "The gain leaves that out"
    return fact("First batches", value, time_ns=time_ns)


def outside_the_window(run: Needs) -> Fact | None:
    """Workers are started before and between the loops, which the window leaves out."""
    gpu = run.window.leader
    if gpu is None or run.program.framework.name != "PyTorch":
        return None
    forks = KeyedSpans.cover(catalogue.named(run.timeline.host.os_calls, "name", catalogue.CHILD_PROCESS_CALL))
    inside = Spans.of([gpu.span.start_ns], [gpu.span.end_ns])

    def waits(thread: int) -> Spans:
        """The gap before the first launch also holds the program's start, so only its time in the loader counts."""
        gaps = run.activity.host_gaps(thread)
        gaps = gaps[gaps.touches(forks[thread])].clip(Span(-FOREVER_NS, gpu.span.end_ns))
        return Spans.merge([gaps & inside, (gaps - inside) & run.activity.named_loading[thread]])

    forking = Spans.merge(map(waits, run.timeline.threads.group_leaders))
    if (time_ns := forking.total_ns - gpu.parts.clip(forking).total_ns) < MIN_ACTION_SHARE * gpu.parts.total_ns:
        return None
    value = f"{units.duration(time_ns)} more goes to gaps in which processes start or end. The gain leaves that out"
    is_before = forking.start_ns[0] < gpu.span.start_ns
    return fact("Before and between the loops" if is_before else "Between the loops", value, time_ns=time_ns)
