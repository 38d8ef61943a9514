"""Collectives, peer copies and MPI calls that no compute hides."""

from dataclasses import replace

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, units
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings import names
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import breakdown, fact, time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.missing_records import needs_mpi
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import UNKNOWN_WON, WORTHWHILE, ByScenario, Fix, FixKind, Shorten, halved
from nsys_diagnose.model.parallelism import Axis, MessageSize
from nsys_diagnose.model.result import Fact, Straggler
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.collectives import by_gpu, waiting_spans
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.program.mpi_calls import BLOCKING_SEND
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.kernels.traits import TraitNeeds
from nsys_diagnose.topics.parallelism.advice import remedy
from nsys_diagnose.topics.parallelism.axes import main_axis
from nsys_diagnose.topics.parallelism.backward import BackwardNeeds, backward_share, beside_backward
from nsys_diagnose.topics.parallelism.bandwidth import message_sizes, off_link_share, sized_collectives
from nsys_diagnose.topics.parallelism.pipeline import pipeline_bubbles
from nsys_diagnose.topics.parallelism.ranks import find_straggler

ENOUGH_COMPUTE = 0.5  # of the cost; with less compute than this left to hide behind, overlap is not the remedy
MIN_TRANSFER_SHARE = 0.05  # of the window
MIN_SENDS_IN_A_ROW = 3  # two are as often the parts of one message
MAX_TINY_BYTES, MIN_WAIT_NS = 64 * 1024, 500 * units.US  # any link carries this in a tenth of that time
# Of a bubble. Smaller micro-batches run less efficiently, and their messages are shorter too.
BUBBLE_WON = ByScenario(0.25, 0.5, 0.55)

_MAKE_A_RANK_LATE = (Cause.DATA_STALL, Cause.HOST_CODE, Cause.SYNC, Cause.H2D_TRANSFER, Cause.LAUNCH_OVERHEAD)
_MICRO_BATCHES = {
    "PyTorch": (
        "Double the number of micro-batches (`n_microbatches` in `torch.distributed.pipelining`; in Megatron or "
        "DeepSpeed, halve the micro-batch size). An interleaved schedule shrinks the bubble further.",
    ),
    PLAIN_CUDA: ("Split each batch into twice as many pieces, and pass each on as soon as it is done.",),
}
_POST_AT_ONCE = (
    "A rank makes {} blocking sends in a row, so each receiver waits for those before it. Post them together with "
    "`MPI_Isend`, or use one collective such as `MPI_Scatter` or `MPI_Bcast`."
)
_WAITING = "Of that, waiting for the last rank"
_CHECK_TRANSPORT = (
    "First run once with `NCCL_DEBUG=INFO`, which names the transport: these collectives reach {} of the rate of such "
    "GPUs in one machine."
)
_THE_REST = "That leaves the transfers, for which this gain does not count."
_ONLY_ONE = "The window has a single exchange, which need not be typical: capture several."
_TRACE_ALL_RANKS = (
    "Diagnose all ranks' traces together: this time includes waiting for the slowest, which they would show."
)


def _waits(run: TraitNeeds) -> dict[int, Spans]:
    """By GPU, the time in collectives and MPI calls before the last rank had arrived."""
    own = by_gpu(run.collectives.exchanges)
    return {gpu.index: waiting_spans(own[gpu.index]) if gpu.index in own else Spans.of() for gpu in run.window.gpus}


def _for_pipeline(
    run: TraitNeeds, proposed: Recommendation, bubbles: dict[int, Spans], bubble_ns: int
) -> Recommendation:
    """With p stages and m micro-batches, the bubble lasts p - 1 micro-batches, so halving them halves it."""
    return replace(
        proposed,
        title="Use more micro-batches in the pipeline",
        why="The GPUs take turns: each waits in a send or receive while its neighbour computes what it needs.",
        facts=(time_fact("Pipeline bubble", run.window, bubble_ns), *proposed.facts),
        actions=run.program.framework.actions(_MICRO_BATCHES),
        confirm="In a new trace, the bubble should be about half as long, and compute about as long as now.",
        fixes=(Shorten(bubbles, BUBBLE_WON),),
        basis=Basis.PREDICTED,
        assumption="each batch is split into twice as many micro-batches, which still fill the GPU",
    )


def _late_action(straggler: Straggler | None) -> str:
    if straggler is None:
        return (
            "No one rank is always last, and their kernels do not account for the waits. Exchange less often, so that "
            "the hosts' differences even out."
        )
    if straggler.cause == Cause.COMMUNICATION:
        return (
            "The late rank is itself in communication while the others wait. Post all its sends and receives at once "
            "(`MPI_Isend`, `MPI_Irecv`), or use one collective."
        )
    return "Fix what holds up the late rank, which the table of ranks names."


def _for_late_ranks(
    cost: TimeCost, proposed: Recommendation, waits: dict[int, Spans], waiting_ns: int, straggler: Straggler | None
) -> Recommendation:
    """Faster links do nothing for time spent waiting. Where another finding is the cause, the gain is that one's."""
    rest_ns = cost.total_ns - waiting_ns
    is_left = rest_ns >= MIN_TRANSFER_SHARE * cost.window.total_ns
    return replace(
        proposed,
        seen=f"{proposed.seen} Of that, {units.percent(waiting_ns / cost.total_ns)} is waiting for the last rank.",
        title="Remove the wait for the straggler" if straggler else "Remove the ranks' waits for each other",
        facts=(time_fact(_WAITING, cost.window, waiting_ns), *proposed.facts),
        actions=(_late_action(straggler), *((_THE_REST, *proposed.actions) if is_left else ())),
        fixes=(Shorten(waits, UNKNOWN_WON),),
        basis=Basis.BOUNDED,
        assumption="no rank waits for another",
        counted_under=() if straggler and straggler.cause == Cause.INITIALIZATION else _MAKE_A_RANK_LATE,
    )


def _waits_for_hosts(run: TraitNeeds) -> bool:
    """Whether the host sets the pace, and the collectives mostly take far longer than the fastest of their kind."""
    path, ops = run.critical_path.by_cause, run.window.ops(OpKind.COLLECTIVE)
    least_ns, all_ns = ops.select(least=DURATION_NS.min().over("name").sum(), every=DURATION_NS.sum()).row(0)
    is_host_bound = path.get(Cause.LAUNCH_OVERHEAD, 0) > MAJORITY_SHARE * sum(path.values())
    return is_host_bound and least_ns <= MAJORITY_SHARE * all_ns


def _recommend(run: BackwardNeeds, cost: TimeCost) -> Recommendation:
    window = run.window
    proposed, most_ns = _for_transfer(run, cost), MAJORITY_SHARE * cost.total_ns
    bubbles = pipeline_bubbles(run)
    bubble_ns = sum(
        (cost.pieces(gpu, Reason.COLLECTIVE) & bubbles[gpu.index]).total_ns for gpu in window.gpus if bubbles
    )
    if bubble_ns > most_ns:
        return _for_pipeline(run, proposed, bubbles, bubble_ns)
    waits = _waits(run)
    if (waiting_ns := sum(cost.within_ns(gpu, waits[gpu.index]) for gpu in window.gpus)) > most_ns:
        return _for_late_ranks(cost, proposed, waits, waiting_ns, find_straggler(run))
    if run.collectives.exchanges["last_arrival_ns"].count():
        return replace(proposed, facts=(*proposed.facts, time_fact(_WAITING, window, waiting_ns)))
    if run.collectives.exchanges.height == 1 and not window.time_ns(Cause.COMPUTE):
        # It could all be a wait, or the making of connections.
        gains_elsewhere = window.share(Cause.COMMUNICATION) * WORTHWHILE <= 1
        return replace(
            proposed,
            title="Trace the other ranks too",
            actions=(_TRACE_ALL_RANKS, _ONLY_ONE),
            confirm="In a report on all ranks, this time should be split into waiting and transfer.",
            fixes=(),
            is_the_limit=not gains_elsewhere,
        )
    facts = (*proposed.facts, _slow_for_its_size(run))
    return replace(proposed, facts=facts, actions=(*proposed.actions, _TRACE_ALL_RANKS))


def _slow_for_its_size(run: TraitNeeds) -> Fact | None:
    """With no partner in the trace, that is the one sure sign of waiting."""
    if (sized := sized_collectives(run)).is_empty():
        return None
    if (tiny := sized.filter(pl.col("whole_bytes") < MAX_TINY_BYTES, DURATION_NS > MIN_WAIT_NS)).is_empty():
        return None
    size_bytes, time_ns = tiny.sort(DURATION_NS, "start_ns").select("whole_bytes", time_ns=DURATION_NS).row(-1)
    value = f"a collective of only {units.size(size_bytes)} takes {units.duration(time_ns)}"
    return fact("Probably waiting for another rank", value, size_bytes=size_bytes, time_ns=time_ns)


def _axis_fact(axis: Axis | None) -> Fact | None:
    if axis is None or axis.kind == "unknown":
        return None
    inferred = ", going by the pattern of the exchanges" * (axis.evidence == "pattern")
    return fact(
        "Mostly for",
        f"{axis.kind} parallelism" + (f" among {axis.size:,} ranks" if axis.size else "") + inferred,
        rank_count=axis.size,
    )


def _message_fact(row: MessageSize | None) -> Fact | None:
    if row is None or not row.size_bytes:  # calls of unknown size are not one message
        return None
    parts = [f"{row.operation.replace('_', '-')} of {units.size(row.size_bytes)} in {units.duration(row.transfer_ns)}"]
    parts += [f"a bus bandwidth of {units.rate(row.bus_bytes_per_s)}"] if row.bus_bytes_per_s else []
    parts += [f"bound by {row.bound}"] if row.bound else []
    return fact(
        "Its message with most transfer time", ", ".join(parts), size_bytes=row.size_bytes, time_ns=row.transfer_ns
    )


def _sends_in_a_row(run: TraitNeeds) -> int:
    """How many blocking sends the rank with most of them usually makes with no other call or kernel between."""
    calls = run.collectives.mpi_calls.with_columns(sends=catalogue.matches("name", BLOCKING_SEND))
    if not calls["sends"].any():
        return 0
    index = calls.filter("sends")["gpu"].mode().min()
    gpu, calls = next(own for own in run.window.gpus if own.index == index), calls.filter(gpu=index)
    launched = np.searchsorted(
        blocks.in_order(column(gpu.ops_of(OpKind.KERNEL), "launch_ns")), column(calls, "start_ns")
    )
    runs = calls.with_columns(run=pl.struct("sends", launched=pl.Series(launched)).rle_id()).filter("sends")
    return int(np.median(column(runs.group_by("run").len(), "len")))


def _for_transfer(run: BackwardNeeds, cost: TimeCost) -> Recommendation:
    window = run.window
    cost_ns, ops = cost.total_ns, window.ops(OpKind.COLLECTIVE, OpKind.PEER)
    times_ns = {
        names.kernel(name): time_ns for name, time_ns in ops.group_by("name").agg(DURATION_NS.sum()).iter_rows()
    }
    total_ns, host_ns = sum(times_ns.values()), cost.time_ns(Reason.HOST_COLLECTIVE)
    running = [(gpu, gpu.parts.clip(Spans.cover(gpu.ops_of(OpKind.COLLECTIVE, OpKind.PEER)))) for gpu in window.gpus]
    hidden_ns = sum((spans & gpu.pieces(Reason.COMPUTE)).total_ns for gpu, spans in running)
    hidden = hidden_ns / max(sum(spans.total_ns for _, spans in running), 1)
    whole = "the communication time on the GPU"
    axis = main_axis(run)
    of_gradients = axis is not None and axis.kind == "data"
    free_ns = window.time_ns(Cause.COMPUTE) * (backward_share(run) if of_gradients else 1) - hidden_ns
    title, actions, overlap = remedy(run, axis, free_ns >= ENOUGH_COMPUTE * cost_ns)
    overlapped = beside_backward(run) if of_gradients else Fix(FixKind.OVERLAP, "comm")
    if host_ns > MAJORITY_SHARE * cost_ns and (sends := _sends_in_a_row(run)) >= MIN_SENDS_IN_A_ROW:
        title, actions, overlap = "Post the sends at once", (_POST_AT_ONCE.format(sends),), False
    if link_share := off_link_share(run):
        actions = (_CHECK_TRANSPORT.format(units.percent(link_share)), *actions)
    main = next((own for own in message_sizes(run) if axis and own.axis == axis.kind), None)
    # A host that sets this rank's pace is late on the untraced ranks too, and this one waits for them.
    waits_for_hosts = not run.collectives.any_matched and run.program.framework.serves_tokens and _waits_for_hosts(run)
    return Recommendation(
        title=title,
        seen=f"Communication had no compute beside it for {cost.in_words}.",
        why=(
            "A collective or peer copy ran, or the launching thread was in a communication call. "
            "This includes time spent waiting for slower ranks."
        ),
        facts=(
            _axis_fact(axis),
            _message_fact(main),
            breakdown("On the GPU", times_ns, total_ns, whole),
            fact("Hidden behind compute", f"{units.percent(hidden)} of {whole}" if total_ns else None, share=hidden),
            time_fact("On the host", window, host_ns),
            run.evidence.by_event(cost, "MPI calls", run.timeline.host.mpi_calls, Reason.HOST_COLLECTIVE),
            run.evidence.by_range(cost, Reason.COLLECTIVE, Reason.HOST_COLLECTIVE),
        ),
        actions=actions,
        counted_under=(Cause.LAUNCH_OVERHEAD,) * waits_for_hosts,
        confirm="Run one rank alone on the same share of the work: its step is the time with no communication.",
        fixes=(overlapped if overlap else halved(FixKind.COMM),),
        basis=Basis.PREDICTED if overlap else Basis.ASSUMED,
        assumption="communication runs beside other work" if overlap else "communication takes half the time",
    )


RULE = LedgerRule("communication", "Exposed communication", Cause.COMMUNICATION, _recommend, needs_mpi)
