"""Rules whose cost is time in the ledger: a general one for each cause, and root causes, which take from those."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Generic, NamedTuple, Protocol, TypeVar

from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.evidence import INSTANCES, Evidence
from nsys_diagnose.findings.facts import fact, for_one_gpu
from nsys_diagnose.findings.hot_frames import HotFrames
from nsys_diagnose.findings.rule import (
    LOST_RECORDS,
    MIN_FINDING_SHARE,
    OPAQUE_GRAPHS,
    Detection,
    NotCheckable,
    Recommendation,
    Rule,
    RuleOutcome,
    TraceNeeds,
)
from nsys_diagnose.model.causes import CAUSES_INSIDE_GRAPHS, Cause, Reason
from nsys_diagnose.model.ledger import reasons_of
from nsys_diagnose.model.records import Record
from nsys_diagnose.program.window import Window

MIN_ONE_RANK_SHARE = 0.05  # of one GPU's window; less is within the jitter between ranks
ONE_GPU_SHARE = 0.75  # of a cost; the average over all GPUs then describes none of them
UNEVEN_RATIO = 1.25  # of the average; like ranks differ by less
_FIRST_CALL_CAUSES = (Cause.HOST_CODE, Cause.ALLOCATION, Cause.SYNC)
_COLD = NotCheckable("In a first pass that mostly loads and sets up, this time cannot be told from start-up.")


class Costs(NamedTuple):
    """The window's time, divided among the rules."""

    by_root_cause: dict[str, TimeCost]
    """By rule id."""
    rest: TimeCost
    """What is left for the general rules. It includes the time of root causes that are too small to be findings."""
    taken_by: dict[Cause, list[str]]
    """The names of the rules that took from each cause."""


class Needs(TraceNeeds, Protocol):
    """What every such rule may read. One that needs more extends this."""

    evidence: Evidence
    hot_frames: HotFrames
    opaque_graph_ns: int
    costs: Costs


OwnNeeds = TypeVar("OwnNeeds", bound=Needs, contravariant=True)


@dataclass(frozen=True)
class RootCause(Generic[OwnNeeds]):
    explanation: str
    """Completes "Most of the lost time is ..." in the verdict."""
    causes: tuple[Cause, ...]
    """The ledger entries that it takes from. Any other time in its spans stays where it is."""
    spans: Callable[[OwnNeeds, TimeCost], Mapping[int, Spans]]
    """When it applies, by GPU index. It is given what earlier root causes have left, and may not read `run.costs`."""


def all_time_of(reason: Reason, explanation: str) -> RootCause[Needs]:
    """A root cause that the ledger already tells apart."""
    return RootCause(
        explanation, (reason.cause,), lambda run, _: {gpu.index: gpu.pieces(reason) for gpu in run.window.gpus}
    )


def needs_calls(run: TraceNeeds) -> NotCheckable | None:
    return None if run.timeline.host.calls.height else NotCheckable("The trace has no CUDA API calls.", Record.CUDA)


def _is_notable(run: Needs, cost: TimeCost, further_ns: int = 0) -> bool:
    if cost.total_ns + further_ns >= MIN_FINDING_SHARE * max(run.window.working_ns, 1):
        return True
    # The mean over a large job hides what one rank suffers, although every rank then waits for it.
    shares = (cost.gpu_share(gpu, cause) for gpu in run.window.gpus for cause in cost.causes)
    return max(shares, default=0) >= MIN_ONE_RANK_SHARE and run.collectives.any_matched


def _with_worst_gpu(proposed: Recommendation, cost: TimeCost) -> Recommendation:
    """Names the GPU that suffers most, if the average hides it."""
    gpu = max(cost.window.gpus, key=lambda gpu: cost.gpu_share(gpu, *cost.causes))
    alone = Window([gpu], cost.window.stretches)
    time_ns, share = cost.on_gpu_ns(gpu, *cost.causes), cost.gpu_share(gpu, *cost.causes)
    is_only_briefer = time_ns * len(cost.window.gpus) <= cost.total_ns  # its share is of a shorter window
    if is_only_briefer or share <= max(UNEVEN_RATIO * cost.share(*cost.causes), MIN_FINDING_SHARE):
        return proposed
    value = f"{gpu.device.key}, with {for_one_gpu(alone, time_ns)} ({units.percent(share)} of its window)"
    worst = fact("Most affected GPU", value, time_ns=time_ns, per_step_ns=alone.per_step(time_ns), share=share)
    most = f" Most of it is on {gpu.device.label}, where it is {units.percent(share)} of the time."
    seen = proposed.seen + most * (time_ns > ONE_GPU_SHARE * cost.total_ns)
    return replace(proposed, seen=seen, facts=(*proposed.facts, worst))


@dataclass(frozen=True)
class LedgerRule(Rule[OwnNeeds]):
    cause: Cause
    recommend: Callable[[OwnNeeds, TimeCost], Recommendation]
    """Called when the cost is at least MIN_FINDING_SHARE of the working time, holds up one rank, or sets the pace."""
    not_checkable: Callable[[OwnNeeds], NotCheckable | None] = needs_calls
    """Called when the rule finds nothing: whether records that could have failed it are missing."""
    remark: Callable[[OwnNeeds], str | None] = lambda run: None
    """For a clear result: what looks like this problem in the trace, and is not."""
    _: KW_ONLY
    root_cause: RootCause[OwnNeeds] | None = None
    inside_kernels_ns: Callable[[OwnNeeds], int] = lambda run: 0
    """A further cost, which the ledger counts as compute."""
    sets_the_pace: Callable[[OwnNeeds, TimeCost], bool] = lambda run, cost: False
    """Whether it is found however little the ledger gives it, because it lies on the critical path."""
    outside_graphs: bool = False
    """Whether the problem shows even where CUDA graphs are traced whole, although they can hide its cause."""

    @property
    def is_general(self) -> bool:
        """Whether it gets all the time of its cause that has no root cause."""
        return self.root_cause is None and self.cause != Cause.COMPUTE

    def _obstacle(self, run: OwnNeeds) -> NotCheckable | None:
        if not run.window.gpus:
            return NotCheckable("It needs a trace with GPU work.", Record.CUDA)
        if run.lost.too_many:
            return LOST_RECORDS
        if own := self.not_checkable(run):
            return own
        is_hideable = self.cause in CAUSES_INSIDE_GRAPHS and not self.outside_graphs
        if is_hideable and run.opaque_graph_ns >= MIN_FINDING_SHARE * run.window.total_ns:
            return OPAQUE_GRAPHS
        is_idle_time = self.cause not in (Cause.COMPUTE, Cause.UNEXPLAINED)
        if is_idle_time and run.window.share(Cause.UNEXPLAINED) >= MIN_FINDING_SHARE:
            return NotCheckable("It could lie in the unexplained time.")
        return None

    def _detection(self, run: OwnNeeds, cost: TimeCost, cost_ns: int) -> Detection:
        proposed = _with_worst_gpu(self.recommend(run, cost), cost)
        is_notable = _is_notable(run, cost, cost_ns - cost.total_ns)  # if not, its gaps are not what it is about
        longest = run.evidence.worst_instances(cost, reasons_of(cost.causes), proposed.only_in) if is_notable else ()
        cause = max(cost.causes, key=cost.time_ns, default=self.cause)
        instances = (*proposed.instances, *longest)[:INSTANCES]
        detection = Detection(self.id, cause, cost_ns, proposed, instances, cost=cost if cost.total_ns else None)
        if self.root_cause is None:
            return detection
        explains = {taken: cost.time_ns(taken) for taken in cost.causes}
        return replace(detection, explains=explains, explanation=self.root_cause.explanation)

    def check(self, run: OwnNeeds) -> RuleOutcome:
        causes = (self.cause,) if self.is_general else ()
        cost = run.costs.by_root_cause.get(self.id) or replace(run.costs.rest, causes=causes)
        inside_ns = self.inside_kernels_ns(run)
        cost_ns = cost.total_ns + inside_ns
        share = f"{units.percent(cost_ns / max(run.window.total_ns, 1))} of the window."
        missing = Cause.DEVICE_WAIT if run.lost.lacks_graph_nodes else Cause.UNEXPLAINED
        if (run.lost.wholesale or run.lost.lacks_graph_nodes) and run.window.gpus and self.cause != missing:
            return self.unchecked(LOST_RECORDS, cost_ns)  # what is left may wait for what is lost, or run beside it
        if self.is_general and self.cause in _FIRST_CALL_CAUSES and run.window.is_cold and run.window.mostly_starts_up:
            return self.unchecked(_COLD, cost_ns)
        if _is_notable(run, cost, inside_ns) or self.sets_the_pace(run, cost):
            return self.found(share, self._detection(run, cost, cost_ns))
        if obstacle := self._obstacle(run):
            return self.unchecked(obstacle, cost_ns)
        takers = " and ".join(f"\u201c{name}\u201d" for cause in causes for name in run.costs.taken_by[cause])
        elsewhere = takers and f"{'The rest' if cost_ns else 'All'} of this time is under {takers}."
        amount = share if cost_ns else "None of the GPU's time in the window is put down to it." * (not takers)
        return self.clear(" ".join(filter(None, [amount, self.remark(run), elsewhere])), cost_ns)


def divide_costs(run: OwnNeeds, rules: Iterable[Rule[OwnNeeds]]) -> Costs:
    """Where two root causes explain the same time, the first takes it."""
    rest, by_root_cause = TimeCost.whole(run.window), {}
    taken_by: dict[Cause, list[str]] = {cause: [] for cause in Cause}
    for tag, rule in enumerate(rules):
        if not isinstance(rule, LedgerRule) or rule.root_cause is None or not run.window.gpus:
            continue
        cost, left = rest.split(tag, rule.root_cause.causes, rule.root_cause.spans(run, rest))
        by_root_cause[rule.id] = cost
        if _is_notable(run, cost):
            rest = left
            for cause in filter(cost.time_ns, cost.causes):
                taken_by[cause].append(rule.name)
    return Costs(by_root_cause, rest, taken_by)
