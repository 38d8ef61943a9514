"""GPUs that work in lockstep wait for the one with most compute."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames, units
from nsys_diagnose.core.arrays import Ints, column, columns, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import LISTED, fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, RootCause
from nsys_diagnose.findings.missing_records import needs_mpi
from nsys_diagnose.findings.rule import MAJORITY_SHARE, NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import ByScenario, Rebalance, Shorten
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.collectives import is_lone_rank, untraced_processes, waiting_spans
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.program.like_kernels import LIKE
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.parallelism.axes import axes
from nsys_diagnose.topics.parallelism.periods import periods

# What the ledger calls it when a GPU waits in a collective or for another's event, and at a barrier between threads.
_IN_COLLECTIVE = (Reason.COLLECTIVE, Reason.HOST_COLLECTIVE, Reason.QUEUED)
_AT_BARRIER = (Reason.AFTER_SYNC, Reason.SYNC_RETURN, Reason.HOST_WORK)
_WAITING_CAUSES = tuple(dict.fromkeys(reason.cause for reason in (*_IN_COLLECTIVE, *_AT_BARRIER)))
MIN_COMMON_SHARE = 0.8  # of each GPU's window; GPUs that work at different times are not sharing one piece of work
SAME_PACE = 0.05  # steps that differ by more are not in lockstep
MIN_BESIDE_SHARE = 0.5  # of a GPU's compute; GPUs that work one after another gain nothing from equal parts

MIN_IMBALANCE_SHARE = 0.02  # of the window; GPUs of one model differ by about this much on equal work
WON = ByScenario(0.6, 1, 1)  # of the waiting; work comes in whole rows, samples or layers, so some difference stays

_SHARE_OUT = {
    "PyTorch": ("Give each GPU the same amount of work: equal tokens or samples a rank, or layers a stage.",),
    PLAIN_CUDA: ("Split the work so that each GPU takes the same time, or hand it out in chunks from one queue.",),
}
_VARYING = {
    "PyTorch": ("Give the ranks batches of equal cost in each step: group samples by length, or pack equal tokens.",),
    PLAIN_CUDA: ("Share the work out anew as it changes, or hand it out in chunks from one queue.",),
}
_EACH_PHASE = (
    "Share out the work between each two exchanges evenly, or move the exchanges together so that it evens out."
)
_ROUTING = (
    "If the experts get unequal numbers of tokens, raise the weight of the router's load-balancing loss, or cap "
    "what each expert takes."
)
_PLACEMENT = (
    "If the experts get unequal numbers of tokens, spread the busiest ones over the GPUs, or give them replicas."
)
_RESHARD = (
    "Most of the difference is in embedding lookups: shard the tables by their measured cost, and split the hottest "
    "ones by row or column."
)
_SPORADIC = (
    "The GPUs run the same launches, and now one, now another takes longer. Unless the data decides their time, look "
    "for other processes or falling clocks on these GPUs, with `nvidia-smi dmon`."
)
_SAME_LAUNCHES = "both run the same kernels and grids, so the busier GPU is slower or its data costs more"
_SLOWER_GPU = (
    "Compare the GPUs' clocks, temperatures and power limits with `nvidia-smi -q -d CLOCK,TEMPERATURE,POWER`. "
    "If they always differ, or some data costs more, give the slower GPUs less of the work.",
)


def _in_lockstep(gpus: list[GpuWindow]) -> bool:
    """For GPUs with no collective in the trace: whether one process drives them all at one pace."""
    steps_ns = [gpu.step_ns for gpu in gpus if gpu.step_count]
    same_pace = not steps_ns or (len(steps_ns) == len(gpus) and max(steps_ns) <= (1 + SAME_PACE) * min(steps_ns))
    return same_pace and bool(frozenset.intersection(*(gpu.timeline.pids for gpu in gpus)))


def _up_to(spans: Spans, edges_ns: Ints, budgets_ns: Ints) -> Spans:
    """The last `budgets_ns` of `spans` in each step. No span crosses an edge."""
    step = np.searchsorted(edges_ns, spans.start_ns, "right") - 1
    later_ns = spans.covered_before(edges_ns)[step + 1] - np.cumsum(spans.length_ns)
    return Spans.of(spans.end_ns - np.clip(budgets_ns[step] - later_ns, 0, spans.length_ns), spans.end_ns)


def _late_but_light(gpus: list[GpuWindow], matched: pl.DataFrame, edges_ns: Ints, compute_ns: Ints) -> pl.DataFrame:
    """The collectives that waited for a GPU with less than its share of the compute, which more work would not help."""
    step = np.clip(np.searchsorted(edges_ns, column(matched, "last_arrival_ns")) - 1, 0, len(edges_ns) - 2)
    light = np.zeros(matched.height, dtype=np.bool_)
    for gpu, below in zip(gpus, compute_ns < compute_ns.mean(axis=0), strict=True):
        light |= (column(matched, "last_gpu") == gpu.index) & below[step]
    return matched.filter(light)


def _waits_for_busier_gpu(run: Needs, rest: TimeCost) -> dict[int, Spans]:
    """By GPU: its waiting while the step's busiest GPU computes, up to the difference between their compute."""
    gpus, matched = run.window.gpus, run.collectives.exchanges.drop_nulls("last_gpu")
    if len(gpus) < 2 or not (matched.height or _in_lockstep(gpus)):
        return {}
    edges_ns, _, compute_ns, _ = periods(run)
    if edges_ns[-1] - edges_ns[0] < MIN_COMMON_SHARE * max(max(gpu.parts.total_ns for gpu in gpus), 1):
        return {}
    steps = Spans(edges_ns[:-1], edges_ns[1:], np.zeros(len(edges_ns) - 1, dtype=np.int32))
    busiest = Spans.merge(
        gpus[row].pieces(Reason.COMPUTE) & steps[led] for row, led in groups(compute_ns.argmax(axis=0))
    )
    reasons = _IN_COLLECTIVE if matched.height else (*_IN_COLLECTIVE, *_AT_BARRIER)
    late_but_light = _late_but_light(gpus, matched, edges_ns, compute_ns)
    waits = {}
    for gpu, own_ns in zip(gpus, compute_ns, strict=True):
        compute = gpu.pieces(Reason.COMPUTE)
        # Only the steps that another GPU leads say whether this one works beside it.
        behind = compute & steps[own_ns < compute_ns.max(axis=0)]
        if len(behind) and (behind & busiest).total_ns >= MIN_BESIDE_SHARE * behind.total_ns:
            waiting = Spans.merge(rest.pieces(gpu, reason) for reason in reasons) & busiest
            waiting -= waiting_spans(late_but_light.filter(gpu=gpu.index))
            waits[gpu.index] = _up_to(waiting, edges_ns, compute_ns.max(axis=0) - own_ns)
    notable = sum(spans.total_ns for spans in waits.values()) >= max(MIN_IMBALANCE_SHARE * run.window.total_ns, 1)
    return waits if notable else {}


def _runs_same_launches(first: GpuWindow, other: GpuWindow) -> bool:
    """Whether nearly all of the first GPU's time is in kernels that the other launches as often, with the same grid."""

    def timed(ops: pl.DataFrame) -> pl.DataFrame:
        return ops.filter(kind=int(OpKind.KERNEL)).with_columns(len=1, time_ns=DURATION_NS)

    ours, theirs = (frames.totals(gpu.ops, LIKE, pl.col("len", "time_ns").sum(), first=timed) for gpu in (first, other))
    alike = ours.join(theirs, on=LIKE).filter((pl.col("len") / pl.col("len_right") - 1).abs() <= SAME_PACE)
    return alike.height > 0 and alike["time_ns"].sum() >= (1 - SAME_PACE) * float(ours["time_ns"].sum())


def _in_embeddings(busiest: GpuWindow, lightest: GpuWindow) -> bool:
    """Whether lookups in embedding tables make up most of the difference between the two."""
    kernels = [gpu.ops_of(OpKind.KERNEL).select("name", "start_ns", "end_ns") for gpu in (busiest, lightest)]
    lookups = [catalogue.named(own, "name", catalogue.EMBEDDING_TABLE_KERNEL) for own in kernels]
    (more_ns, less_ns), (looked_ns, looked_less_ns) = (
        [blocks.summed(np.subtract, *columns(own, "end_ns", "start_ns")) for own in both] for both in (kernels, lookups)
    )
    return looked_ns - looked_less_ns > MAJORITY_SHARE * (more_ns - less_ns) > 0


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    window = run.window
    _, edges_ns, by_step_ns, inside_steps = periods(run)
    compute_ns = np.maximum(by_step_ns.sum(axis=1), 1)
    busiest, lightest = window.gpus[int(compute_ns.argmax())], window.gpus[int(compute_ns.argmin())]
    excess_ns = max(periods(run).excess_ns, 1)
    steady = compute_ns.max() - compute_ns.mean() >= MAJORITY_SHARE * excess_ns
    same_launches = _runs_same_launches(busiest, lightest)
    slower = steady and same_launches
    # Work that moves to a faster GPU also shrinks, so the common time is the harmonic mean.
    own_ns, indexes = np.maximum(by_step_ns, 1), [gpu.index for gpu in window.gpus]
    even, harmonic = own_ns.mean(axis=0) / own_ns, 1 / np.mean(1 / own_ns, axis=0) / own_ns
    factors = np.stack([1 + WON.pessimistic * (even - 1), even, harmonic if slower else even], axis=1)
    balanced = Rebalance(dict(zip(indexes, edges_ns, strict=True)), dict(zip(indexes, factors, strict=True)))
    # The replay follows waits in collectives. Those at a barrier or in MPI are recorded time.
    waits = Shorten(cost.spans(Reason.HOST_COLLECTIVE, *_AT_BARRIER), WON)
    most, least = (gpu.by_cause[Cause.COMPUTE] / gpu.parts.total_ns for gpu in (busiest, lightest))
    shares = f"{units.percent(most)} of the window on {busiest.device.key}, "
    shares += f"{units.percent(least)} on {lightest.device.key}"
    near = compute_ns >= (1 - MIN_IMBALANCE_SHARE) * compute_ns.max()
    peers = [gpu.device.key for gpu, is_near in zip(window.gpus, near, strict=True) if is_near and gpu is not busiest]
    changes = "one exchange to the next, so a step's totals hide it" if inside_steps else "step to step"
    actions = (*[_SPORADIC] * same_launches, *run.program.framework.actions(_SHARE_OUT if steady else _VARYING))
    if has_experts := any(axis.kind == "expert" for axis in axes(run)):
        actions = (_ROUTING if run.program.trains else _PLACEMENT,)
    elif _in_embeddings(busiest, lightest):
        actions = (_RESHARD,)
    elif inside_steps and not steady:
        actions = (_EACH_PHASE,)
    return Recommendation(
        title="Find why the same launches take longer on some GPUs"
        if same_launches and not (has_experts or inside_steps)
        else "Balance the work between the GPUs",
        seen=f"GPUs waited for a busier one for {cost.in_words}.",
        why="The GPUs work side by side and keep in step, so the one with most compute sets the pace for all.",
        facts=(
            fact("Compute", shares, busiest_share=most, lightest_share=least),
            fact("Nearly as busy", ", ".join(peers[:LISTED]) + ", and more" * (len(peers) > LISTED)),
            fact("The busiest GPU", None if steady else f"changes from {changes}"),
            fact("Same launches", _SAME_LAUNCHES if slower else None),
        ),
        actions=_SLOWER_GPU if slower and not has_experts else actions,
        confirm="In a new trace, every GPU should compute for about the same share of each step.",
        fixes=(balanced, waits),
        assumption="the same work is shared out so that all GPUs finish together",
    )


def _not_checkable(run: Needs) -> NotCheckable | None:
    if is_lone_rank(run.timeline) or untraced_processes(run.timeline) or len(run.window.gpus) < len(run.timeline.gpus):
        return NotCheckable("It needs every GPU of the job.")
    return needs_mpi(run)


RULE = LedgerRule(
    "load-imbalance",
    "Load imbalance",
    Cause.COMMUNICATION,
    _recommend,
    _not_checkable,
    root_cause=RootCause("spent waiting for a busier GPU", _WAITING_CAUSES, _waits_for_busier_gpu),
)
