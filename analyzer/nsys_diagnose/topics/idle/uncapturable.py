"""Launch overhead that a CUDA graph would not remove."""

from dataclasses import replace

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.meanings import GRAPH_LAUNCH_CALL
from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact, how_many, leading
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import UNKNOWN_WON, Shorten
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import KERNEL_KINDS, OpKind
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.kernels.traits import TraitNeeds
from nsys_diagnose.topics.loading.advice import VIDEO

_FEWER_COPIES = "Pack neighbouring buffers into one, and copy or clear that with one call."
MIN_GRAPH_LAUNCHES = 10  # in work that does not repeat; fewer are single calls that are slow, and no sequence
_MOVES = (OpKind.H2D, OpKind.D2H, OpKind.DEVICE_COPY, OpKind.MEMSET)
SLOW_LAUNCH_NS = 100 * units.US  # twenty times a usual one
_ONE_KERNEL = (
    "A step is one kernel between MPI calls, which a graph cannot hold. Give each launch more work: a larger part of "
    "the problem for each rank, or several iterations between exchanges."
)


def _follows_mpi(run: TraitNeeds, window: Window) -> bool:
    """Whether a step is one kernel and an exchange, which leaves a graph nothing to join."""
    steps = window.per_step(sum(gpu.ops_of(*KERNEL_KINDS).height for gpu in window.gpus))
    return bool(steps and round(steps) == 1 and (window.per_step(run.collectives.mpi_calls.height) or 0) >= 1)


def _for_slow_launches(
    cost: TimeCost, proposed: Recommendation, name: str, calls: Fact | None, is_single: bool
) -> Recommendation:
    """The time is inside the calls, and not between them."""
    if is_single:
        action = "The driver loads a kernel at its first launch: run it once before the part that is timed."
    elif GRAPH_LAUNCH_CALL.search(name):
        action = (
            "Tracing each node slows a graph's launch: time a run without the profiler. If it stays, launch earlier."
        )
    else:
        action = (
            "Look for other threads that call CUDA at the same time, since they share a lock, and launch less often."
        )
    return replace(
        proposed,
        title="Leave first launches out of the timing" if is_single else f"{name}: shorten these slow calls",
        seen=f"The GPU waited for launches for {cost.in_words}, mostly inside {name}.",
        why=f"With nothing queued, the thread was in calls that each took over {units.duration(SLOW_LAUNCH_NS)}.",
        facts=(calls, *proposed.facts[:1]),
        actions=(action,),
        confirm="In a new trace, these calls should take some microseconds.",
        fixes=(Shorten(cost.spans(Reason.DISPATCH), UNKNOWN_WON),),
        basis=Basis.BOUNDED,
        assumption="the calls return at once",
    )


def _with_blocking_calls(cost: TimeCost) -> dict[int, Spans]:
    """The ledger counts the time that a blocking copy takes to issue as synchronisation."""
    own = cost.spans()
    return {gpu.index: Spans.merge([own[gpu.index], gpu.pieces(Reason.SYNC_RETURN)]) for gpu in cost.window.gpus}


def without_a_graph(
    run: TraitNeeds, cost: TimeCost, proposed: Recommendation, calls: Fact | None, count: int
) -> Recommendation | None:
    """`proposed` is for a graph, `calls` has the slow ones, and `count` is of the kernels. None if a graph fits."""
    home, host_late = cost.home, cost.is_mostly(Reason.DISPATCH)
    if host_late and (name := leading(calls)):
        return _for_slow_launches(cost, proposed, name, calls, is_single=not home.leader and count < MIN_GRAPH_LAUNCHES)
    others = home.ops(*_MOVES).height
    if count < MIN_GRAPH_LAUNCHES <= others and not home.ops(OpKind.GRAPH).height:
        return replace(
            proposed,
            title="Make fewer, larger copies",
            why="Each copy or memset takes microseconds to issue and to start, and there are many."
            + " These gaps also hold the host's other short work, which fewer copies would not remove." * host_late,
            confidence="inferred" if host_late else proposed.confidence,
            facts=(fact("Copies and memsets", how_many(home, others), count=others), proposed.facts[0]),
            actions=(_FEWER_COPIES,),
            confirm="In a new trace, the table of transfers should show fewer of them, with the same bytes.",
            fixes=(Shorten(_with_blocking_calls(cost), UNKNOWN_WON),),
            basis=Basis.BOUNDED,
            assumption="the gaps between them go",
        )
    if not home.leader and count + others < MIN_GRAPH_LAUNCHES and not home.ops(OpKind.GRAPH).height:
        return replace(
            proposed,
            title="Give each launch more work",
            actions=("There are too few launches for a graph. These gaps stay as they are when the work grows.",),
            confirm="With a larger problem, their share should fall.",
            fixes=(),
            assumption=None,
        )
    decoding = catalogue.named(run.timeline.host.ranges, "label", catalogue.VIDEO_DECODER_RANGE)
    if host_late and run.evidence.share_in(cost, decoding, Reason.DISPATCH) >= MAJORITY_SHARE:
        return replace(
            proposed,
            title="Overlap the decoder's own launches",
            why="The launching thread was inside a video decoder, whose launches the program cannot capture.",
            facts=(run.evidence.by_range(cost, Reason.DISPATCH),),
            actions=(VIDEO.more_workers,),
            counted_under=(Cause.HOST_CODE, Cause.DATA_STALL),
            confirm="With two decoders, the frames should come faster.",
            fixes=(Shorten(cost.spans(), UNKNOWN_WON),),
            basis=Basis.BOUNDED,
            assumption="another decoder's work fills these gaps",
        )
    if run.collectives.mpi_calls.height and _follows_mpi(run, home):
        return replace(
            proposed,
            title="Launch less often",
            actions=(_ONE_KERNEL,),
            fixes=(Shorten(cost.spans(), UNKNOWN_WON),),
            basis=Basis.BOUNDED,
            assumption="these gaps go",
        )
    return None
