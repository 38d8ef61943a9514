"""Collectives, peer copies and MPI calls that no compute hides."""

from dataclasses import replace

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings import names
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import breakdown, fact, time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.missing_records import needs_mpi
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import UNKNOWN_WON, ByScenario, Fix, FixKind, Shorten, halved
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.collectives import waiting_spans
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.description import PLAIN_CUDA, VLLM
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.kernels.traits import TraitNeeds
from nsys_diagnose.topics.parallelism.pipeline import pipeline_bubbles
from nsys_diagnose.topics.parallelism.small_collectives import BUCKET_BYTES

ENOUGH_COMPUTE = 0.5  # of the cost; with less compute than this to hide behind, overlap is not the remedy
LARGE_BUCKET_BYTES = 4 * BUCKET_BYTES  # the default's buckets overshoot by a layer, and stay under this
# Of a bubble. Smaller micro-batches run less efficiently, and their messages are shorter too.
BUBBLE_WON = ByScenario(0.25, 0.5, 0.55)

_MAKE_A_RANK_LATE = (Cause.DATA_STALL, Cause.HOST_CODE, Cause.SYNC, Cause.H2D_TRANSFER, Cause.LAUNCH_OVERHEAD)
_OVERLAP = {
    "PyTorch": ("Start the collective with `async_op=True`, do independent work, and only then call `wait()`.",),
    VLLM: ("vLLM issues these itself. Use the fewest GPUs for each replica at which the model fits.",),
    "JAX": ("Turn on XLA's latency-hiding scheduler, and shard so that fewer collectives lie on the critical path.",),
    PLAIN_CUDA: (
        "Compute the boundary first, exchange it on a second stream (or with `MPI_Isend` and `MPI_Irecv`), and "
        "compute the interior meanwhile.",
    ),
}
_GRADIENTS = (
    "For gradients, let `DistributedDataParallel` reduce during the backward pass (tune `bucket_cap_mb`), and use "
    "`no_sync()` on all but the last micro-batch.",
)
_LAST_GRADIENTS = (
    "Most of the all-reduces already run beside compute. What is left is mostly the last gradients: use smaller "
    "buckets (`bucket_cap_mb` on `DistributedDataParallel`), and fewer bytes."
)
_SMALLER_BUCKETS = (
    "Lower `bucket_cap_mb` on `DistributedDataParallel` (the default is 25), so that the first gradients are reduced "
    "while the backward pass goes on. A single parameter is never split: shard one that is this large."
)
_EARLIER_BUCKETS = (
    "`DistributedDataParallel` overlaps these already, except for the last buckets: tune `bucket_cap_mb`, and use "
    "`no_sync()` on all but the last micro-batch."
)
_COMPRESS = (
    "Halve the bytes of 32-bit gradients with `register_comm_hook` and `bf16_compress_hook` "
    "(`fp16_compress_hook` before Ampere)."
)
_TENSOR_PARALLEL = (
    "The next layer needs each result, so these collectives cannot simply run in the background. Use the smallest "
    "tensor-parallel size at which the model fits, and replicas or pipeline stages for the other GPUs.",
    "Keep each tensor-parallel group on GPUs that NVLink joins, and turn on the framework's fused or overlapped "
    "tensor-parallel kernels if it has them.",
)
_SHRINK = {
    "PyTorch": ("Send less, and less often: 16-bit tensors, and a larger batch on each GPU between exchanges.",),
    PLAIN_CUDA: (
        "Send less, and less often: lower precision, fewer and larger messages, more work between exchanges.",
    ),
}
_MICRO_BATCHES = {
    "PyTorch": (
        "Double the number of micro-batches (`n_microbatches` in `torch.distributed.pipelining`; in Megatron or "
        "DeepSpeed, halve the micro-batch size). An interleaved schedule shrinks the bubble further.",
    ),
    PLAIN_CUDA: ("Split each batch into twice as many pieces, and pass each on as soon as it is done.",),
}
_TRACE_ALL_RANKS = (
    "Diagnose all ranks' traces together: this time includes waiting for the slowest, which they would show."
)


def _waits(run: TraitNeeds) -> dict[int, Spans]:
    """By GPU, the time in collectives and MPI calls before the last rank had arrived."""
    return {gpu.index: waiting_spans(run.collectives.exchanges.filter(gpu=gpu.index)) for gpu in run.window.gpus}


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


def _for_late_ranks(
    cost: TimeCost, proposed: Recommendation, waits: dict[int, Spans], waiting_ns: int
) -> Recommendation:
    """Faster links do nothing for time spent waiting. Where another finding is the cause, the gain is that one's."""
    return replace(
        proposed,
        title="Remove the wait for straggler ranks",
        facts=(time_fact("Waiting for the last rank", cost.window, waiting_ns), *proposed.facts),
        actions=("Fix what holds up the last rank. The table of ranks names it, if it is always the same one.",),
        fixes=(Shorten(waits, UNKNOWN_WON),),
        basis=Basis.BOUNDED,
        assumption="no rank waits for another",
        counted_under=_MAKE_A_RANK_LATE,
    )


def _is_host_bound(run: TraitNeeds) -> bool:
    path = run.critical_path.by_cause
    return path.get(Cause.LAUNCH_OVERHEAD, 0) > MAJORITY_SHARE * sum(path.values())


def _for_parallelism(run: TraitNeeds, cost: TimeCost, proposed: Recommendation) -> Recommendation:
    """Where a library issues the collectives, the program has no call of its own to make asynchronous."""

    def ranges(pattern: str) -> pl.DataFrame:
        return catalogue.named(run.timeline.host.ranges, "label", pattern)

    def mostly_in(pattern: str) -> bool:
        return run.evidence.launched_in_ns(cost, ranges(pattern), Reason.COLLECTIVE) > MAJORITY_SHARE * cost.total_ns

    if mostly_in(catalogue.TENSOR_PARALLEL_RANGE) or (run.program.framework.engine and _mostly_reduces(run.window)):
        return replace(
            proposed,
            title="Reduce tensor-parallel communication",
            actions=_TENSOR_PARALLEL,
            fixes=(halved(FixKind.COMM),),
            basis=Basis.ASSUMED,
            assumption="communication takes half the time, and compute stays as it is",
            # A host that sets this rank's pace is late on the untraced ranks too, and this one waits for them.
            counted_under=(Cause.LAUNCH_OVERHEAD,) * (run.program.framework.serves_tokens and _is_host_bound(run)),
        )
    if ranges(catalogue.DDP_RANGE).is_empty() or not mostly_in(catalogue.GRADIENT_HOOK_RANGE):
        return proposed
    size_bytes = run.collectives.ops.select(pl.col("size_bytes").max()).item()
    buckets = _SMALLER_BUCKETS if (size_bytes or 0) > LARGE_BUCKET_BYTES else _EARLIER_BUCKETS
    overlap = proposed.basis == Basis.PREDICTED
    return replace(
        proposed,
        title="Overlap the gradient all-reduce with the backward pass"
        if overlap
        else "Compress the gradient all-reduce",
        facts=(*proposed.facts, fact("Largest message", size_bytes and units.size(size_bytes), size_bytes=size_bytes)),
        actions=(buckets, _COMPRESS) if overlap else (_COMPRESS, *_SHRINK["PyTorch"]),
    )


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    window = run.window
    proposed, most_ns = _for_transfer(run, cost), MAJORITY_SHARE * cost.total_ns
    bubbles = pipeline_bubbles(window, run.collectives)
    bubble_ns = sum(
        (cost.pieces(gpu, Reason.COLLECTIVE) & bubbles[gpu.index]).total_ns for gpu in window.gpus if bubbles
    )
    if bubble_ns > most_ns:
        return _for_pipeline(run, proposed, bubbles, bubble_ns)
    waits = _waits(run)
    if (waiting_ns := sum(cost.within_ns(gpu, waits[gpu.index]) for gpu in window.gpus)) > most_ns:
        return _for_late_ranks(cost, proposed, waits, waiting_ns)
    proposed = _for_parallelism(run, cost, proposed)
    if run.collectives.exchanges["last_arrival_ns"].count():
        return replace(proposed, facts=(*proposed.facts, time_fact("Waiting for the last rank", window, waiting_ns)))
    return replace(proposed, actions=(*proposed.actions, _TRACE_ALL_RANKS))


def _mostly_reduces(window: Window) -> bool:
    ops = window.ops(OpKind.COLLECTIVE, OpKind.PEER)
    reducing = catalogue.named(ops, "name", catalogue.ALL_REDUCE_KERNEL)
    return bool(reducing.select(DURATION_NS.sum()).item() > MAJORITY_SHARE * ops.select(DURATION_NS.sum()).item())


def _for_transfer(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    window = run.window
    cost_ns, ops = cost.total_ns, window.ops(OpKind.COLLECTIVE, OpKind.PEER)
    times_ns = {
        names.kernel(name): time_ns for name, time_ns in ops.group_by("name").agg(DURATION_NS.sum()).iter_rows()
    }
    total_ns, host_ns = sum(times_ns.values()), cost.time_ns(Reason.HOST_COLLECTIVE)
    hidden = 1 - min(cost.time_ns(Reason.COLLECTIVE) / max(total_ns, 1), 1)
    whole = "the communication time on the GPU"
    overlap = window.time_ns(Cause.COMPUTE) >= ENOUGH_COMPUTE * cost_ns
    gradients = run.program.framework.name == "PyTorch" and _mostly_reduces(window) and run.program.trains
    hiding = (_GRADIENTS if gradients else ()) + run.program.framework.actions(_OVERLAP)
    if gradients and hidden > MAJORITY_SHARE:
        hiding = (_LAST_GRADIENTS,)
    return Recommendation(
        title="Overlap communication with compute" if overlap else "Reduce the volume of communication",
        seen=f"Communication held up the GPU for {cost.in_words}.",
        why=(
            "A collective or peer copy ran, or the launching thread was in a communication call, with no compute "
            "beside it. This includes time spent waiting for slower ranks."
        ),
        facts=(
            breakdown("On the GPU", times_ns, total_ns, whole),
            fact("Hidden behind compute", f"{units.percent(hidden)} of {whole}" if total_ns else None, share=hidden),
            time_fact("On the host", window, host_ns),
            run.evidence.by_event(cost, "MPI calls", run.timeline.host.mpi_calls, Reason.HOST_COLLECTIVE),
            run.evidence.by_range(cost, Reason.COLLECTIVE, Reason.HOST_COLLECTIVE),
        ),
        actions=hiding if overlap else run.program.framework.actions(_SHRINK),
        confirm="Run one rank alone on the same share of the work: its step is the time with no communication.",
        fixes=(Fix(FixKind.OVERLAP, "comm") if overlap else halved(FixKind.COMM),),
        basis=Basis.PREDICTED if overlap else Basis.ASSUMED,
        assumption="communication runs beside other work" if overlap else "communication takes half the time",
    )


RULE = LedgerRule("communication", "Exposed communication", Cause.COMMUNICATION, _recommend, needs_mpi)
