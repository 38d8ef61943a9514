"""What to change on each axis of a parallel job, where its transfers are exposed."""

from typing import NamedTuple

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.parallelism import FSDP1_RANGE, FSDP2_RANGE, SPARSE_PIPELINE_RANGE
from nsys_diagnose.findings.rule import MAJORITY_SHARE, TraceNeeds
from nsys_diagnose.model.parallelism import Axis
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.topics.parallelism.backward import split_compiled_graph
from nsys_diagnose.topics.parallelism.bandwidth import message_sizes
from nsys_diagnose.topics.parallelism.small_collectives import BUCKET_BYTES

LARGE_BUCKET_BYTES = 4 * BUCKET_BYTES  # the default's buckets overshoot by a layer, and stay under this
HIDDEN_ALREADY = 0.25  # of an axis's time is exposed, at most

_HIDDEN = "Most of this communication runs beside compute already."
_OVERLAP = {
    "PyTorch": ("Start the collective with `async_op=True`, do independent work, and only then call `wait()`.",),
    "JAX": ("Turn on XLA's latency-hiding scheduler, and shard so that fewer collectives lie on the critical path.",),
    PLAIN_CUDA: (
        "Compute the boundary first, exchange it on a stream of higher priority (or with `MPI_Isend` and `MPI_Irecv`), "
        "and compute the interior meanwhile.",
    ),
}
_SHRINK = {
    "PyTorch": ("Send less, and less often: narrower types, and a larger batch on each GPU between exchanges.",),
    PLAIN_CUDA: (
        "Send less, and less often: lower precision, fewer and larger messages, more work between exchanges.",
    ),
}
_NARROWER = "Send narrower types. These bytes grow with the batch, so a larger one would not help."
_PIPELINED = (
    "The next batch's ids are distributed ahead already. Move more of the work that needs no embedding to between "
    "the start of the pooled embeddings' exchange and the wait for it."
)
_FEWER = "Where exchanges are this short, latency probably bounds them, rather than their size: make fewer."
_USE_DDP = "Let `DistributedDataParallel` reduce the gradients during the backward pass, in buckets."
_SMALLER_BUCKETS = (
    "Lower `bucket_cap_mb` on `DistributedDataParallel` (the default is 25), so that the first gradients are reduced "
    "while the backward pass goes on. A single parameter is never split: shard one that is this large."
)
_EARLIER_BUCKETS = (
    "The all-reduces overlap the backward pass already, except for the last buckets: tune `bucket_cap_mb` on "
    "`DistributedDataParallel`."
)
_COMPRESS = (
    "Halve the bytes of 32-bit gradients with `register_comm_hook` and `bf16_compress_hook` "
    "(`fp16_compress_hook` before Ampere)."
)
_TENSOR = (
    "The next layer needs each result, so these collectives cannot simply run in the background. Use the smallest "
    "tensor-parallel size at which the model fits, and replicas or pipeline stages for the other GPUs.",
    "Keep each tensor-parallel group on GPUs that NVLink joins, and turn on the framework's fused or overlapped "
    "tensor-parallel kernels if it has them.",
)
_PREFETCH = {
    FSDP2_RANGE: "Gather the next layer while this one runs: call `set_modules_to_forward_prefetch` and "
    "`set_modules_to_backward_prefetch` on each FSDP module. It takes the memory of one more layer.",
    FSDP1_RANGE: "Gather the next layer while this one runs: give FSDP `forward_prefetch=True` and "
    "`backward_prefetch=BackwardPrefetch.BACKWARD_PRE`. It takes the memory of one more layer.",
}
_SHARDED_UPDATE = (
    "Where it does not yet, start each gradient's reduce-scatter from a backward hook, and each parameter's "
    "all-gather ahead of the layer that needs it."
)
_SHARD_LESS = (
    "Gather less often: keep parameters gathered between forward and backward, or shard within one machine only."
)
_BY_AXIS = {
    "expert": (
        "Overlap the experts' all-to-all with compute",
        "Split each batch in two, and run one half's dispatch and combine beside the other's experts. Keep each "
        "expert group within one machine if it fits.",
    ),
    "embedding": (
        "Overlap the embeddings' all-to-all with compute",
        "Distribute the next batch's ids while this one runs (in TorchRec, `TrainPipelineSparseDist`), and run the "
        "dense layers that need no embedding before waiting for it.",
    ),
    "context": (
        "Overlap the exchange of keys and values with attention",
        "Send the next block of keys and values while attention runs on this one, or use fewer context-parallel ranks.",
    ),
    "pipeline": (
        "Overlap the pipeline's sends with compute",
        "Use more micro-batches, and a schedule that receives the next one's input while this one runs.",
    ),
}


class Remedy(NamedTuple):
    title: str
    actions: tuple[str, ...]
    overlaps: bool
    """Whether it hides the transfers. If not, it shortens them, by a factor that the trace cannot tell."""


def _has_ranges(run: TraceNeeds, pattern: str) -> bool:
    return catalogue.named(run.timeline.host.ranges, "label", f"(?-i){pattern}").height > 0


def _for_gradients(run: TraceNeeds, axis: Axis, can_hide: bool) -> Remedy:
    is_overlapped = axis.exposed_ns < MAJORITY_SHARE * axis.total_ns or _has_ranges(run, catalogue.DDP_RANGE)
    title = "Overlap the gradient all-reduce with the backward pass"
    if not can_hide:
        return Remedy("Compress the gradient all-reduce", (_COMPRESS, *_SHRINK["PyTorch"]), False)
    if not is_overlapped:
        return Remedy(title, (_USE_DDP, *split_compiled_graph(run)), True)
    largest_bytes = max((own.size_bytes or 0 for own in message_sizes(run) if own.axis == "data"), default=0)
    return Remedy(
        title, (_SMALLER_BUCKETS if largest_bytes > LARGE_BUCKET_BYTES else _EARLIER_BUCKETS, _COMPRESS), True
    )


def remedy(run: TraceNeeds, axis: Axis | None, can_hide: bool) -> Remedy:
    """With `can_hide`, there is compute enough to run the transfers beside."""
    framework, kind = run.program.framework, axis.kind if axis else None
    shrink = (_NARROWER,) if kind in ("expert", "embedding", "context", "pipeline") else framework.actions(_SHRINK)
    if kind == "tensor":
        return Remedy("Reduce tensor-parallel communication", _TENSOR, False)
    if axis and kind == "data" and framework.name == "PyTorch":
        return _for_gradients(run, axis, can_hide)
    if kind == "sharded" and framework.name == "PyTorch":
        prefetch = next((action for pattern, action in _PREFETCH.items() if _has_ranges(run, pattern)), None)
        if not can_hide:
            return Remedy("Gather the sharded parameters less often", (_SHARD_LESS,), False)
        title = "Prefetch FSDP's all-gathers" if prefetch else "Overlap the sharded update's collectives with compute"
        return Remedy(
            title, (prefetch,) if prefetch else (_SHARDED_UPDATE, *split_compiled_graph(run, for_ddp=False)), True
        )
    if axis and axis.exposed_ns < HIDDEN_ALREADY * axis.total_ns:
        return Remedy("Shorten the transfers that compute does not hide", (_HIDDEN, *shrink), False)
    if kind == "embedding" and can_hide and _has_ranges(run, SPARSE_PIPELINE_RANGE):
        return Remedy(_BY_AXIS[kind][0], (_PIPELINED,), True)
    if kind in _BY_AXIS and can_hide:
        return Remedy(_BY_AXIS[kind][0], (_BY_AXIS[kind][1],), True)
    is_latency = next((own.bound == "latency" for own in message_sizes(run) if own.axis == kind), False)
    if can_hide or is_latency:
        return Remedy(
            "Overlap communication with compute", (*framework.actions(_OVERLAP), *[_FEWER] * is_latency), True
        )
    return Remedy("Reduce the volume of communication", shrink, False)
