"""What to do about exposed copies between host and GPU: merge, pin, overlap, shrink or drop them."""

from typing import NamedTuple

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.events.idle.host import SIZEABLE_COPY_BYTES
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_FINDING_SHARE
from nsys_diagnose.hardware.gpus import is_integrated
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind, halved
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.copies import DURATION_NS, moves_parameters
from nsys_diagnose.program.description import PLAIN_CUDA, Framework
from nsys_diagnose.program.window import Window
from nsys_diagnose.topics.loading.advice import LoaderNeeds
from nsys_diagnose.topics.transfers.link_facts import mostly_pageable

RECIPE_WORTH = 0.2  # of the cost; where pinning and overlap save less, only moving fewer bytes is left
MIN_MERGED, MAX_MERGED = 4, 10  # copies of one step that can be packed together; more needs restructuring

MIN_TINY_COPIES = 50  # fewer small copies than this are not a pattern


class Direction(NamedTuple):
    cause: Cause
    kind: OpKind
    copying: Reason
    staging: Reason
    shrink: FixKind
    noun: str


UP = Direction(Cause.H2D_TRANSFER, OpKind.H2D, Reason.H2D_COPY, Reason.H2D_STAGING, FixKind.H2D, "upload")
DOWN = Direction(Cause.D2H_TRANSFER, OpKind.D2H, Reason.D2H_COPY, Reason.D2H_STAGING, FixKind.D2H, "download")

_PINNED_BY_COMPILER = dict.fromkeys(
    ("OpenACC", "OpenMP"),
    ("Allocate host arrays in pinned memory; with NVIDIA's compilers, `-gpu=mem:separate:pinnedalloc`.",),
)
_PIN_IN_CUDA = "Allocate the host buffers once with `cudaMallocHost`, or pin them with `cudaHostRegister`."
_PIN_IN_NUMBA = "Allocate the host arrays once with `cuda.pinned_array`, and copy to and from those."
_PIN = {
    UP: {
        "PyTorch": (
            "Upload from pinned tensors (`pin_memory=True` where they are made or loaded), with "
            "`.to(device, non_blocking=True)`.",
        ),
        **_PINNED_BY_COMPILER,
        "JAX": ("Stage batches in `pinned_host` memory, and call `jax.device_put` one batch ahead.",),
        "CuPy": ("Keep the host arrays in pinned memory, from `cupyx.empty_pinned`.",),
        "Numba": (_PIN_IN_NUMBA,),
        "RAPIDS": ("The library makes these copies: hand it data in pinned memory (`cupyx.empty_pinned`).",),
        PLAIN_CUDA: (_PIN_IN_CUDA,),
    },
    DOWN: {
        "PyTorch": ("Copy into one reused buffer from `torch.empty(..., pin_memory=True)`, not with `.cpu()`.",),
        **_PINNED_BY_COMPILER,
        **dict.fromkeys(
            ("CuPy", "RAPIDS"), ("Copy into one reused buffer from `cupyx.empty_pinned`, with CuPy's `get(out=...)`.",)
        ),
        "Numba": (_PIN_IN_NUMBA,),
        PLAIN_CUDA: (_PIN_IN_CUDA,),
    },
}
_OVERLAP = {
    "PyTorch": (
        "Copy one step ahead of (or behind) the compute on a second `torch.cuda.Stream`, from pinned memory with "
        "`non_blocking=True`, and join with `wait_stream`.",
    ),
    "JAX": ("Start the next transfer (`jax.device_put`, `copy_to_host_async`) before the current step is awaited.",),
    "CuPy": ("Copy the next chunk on a `cupy.cuda.Stream(non_blocking=True)` of its own while this one computes.",),
    "Numba": ("Split the work into chunks, and give each chunk's copies and kernels a `cuda.stream()` of its own.",),
    "TensorFlow": ("End the input pipeline with `tf.data.experimental.prefetch_to_device`.",),
    "OpenACC": ("Split the work into chunks, and give each chunk's `update` and loops an `async` queue of its own.",),
    "OpenMP": (
        "Split the work into chunks, and chain each chunk's `target update` and loops with `nowait` and `depend`.",
    ),
    PLAIN_CUDA: (
        "Use two sets of buffers: copy the next step's data, or the next chunk, with `cudaMemcpyAsync` on a second "
        "stream while this one computes. Create that stream with `cudaStreamNonBlocking`.",
    ),
}
SHRINK = {
    UP: "Send values of fewer bits, and convert them on the GPU.",
    DOWN: "Reduce or narrow the results on the GPU, and download only what the host reads.",
}
_KEEP = "Uploads of one size recur: if they are the same data, such as weights or a table, keep it on the GPU."
MIN_RECURRING = 3  # uploads of one size
_SHARE_MEMORY = (
    "This GPU shares the host's memory, so it needs no copy. Allocate the buffers with `cudaHostAlloc` and "
    "`cudaHostAllocMapped`, or with `cudaMallocManaged`, and hand the same pointer to the CPU and to the kernels.",
    "Before Orin, the GPU does not cache mapped memory: use managed memory for data that kernels read many times.",
)
_PIN_ONCE = (
    "The gain leaves out the time that pinning takes, which can exceed one copy's: it pays only if real runs use "
    "these buffers again, which this trace does not show."
)
_NO_OFFLOAD = (
    "FSDP makes these uploads as it gathers parameters, so it offloads them to the CPU. If they fit, turn that off "
    "(`offload_policy`, or `cpu_offload` in FSDP1). If not, shard over more GPUs, or give each pass a larger batch.",
)
_BATCH = ("Pack the small copies into one pinned buffer and copy that once, or keep the values on the GPU.",)


class Remedy(NamedTuple):
    title: str
    actions: tuple[str, ...]
    fixes: tuple[Fix, ...]
    assumption: str


def _pageable(window: Window, direction: Direction) -> bool:
    return mostly_pageable(window.ops(direction.kind))


def _any_loop_is_pageable(window: Window, direction: Direction) -> bool:
    return any(_pageable(part, direction) for part in (window, *(own.window for own in window.stretches)))


def _pin_and_overlap(run: LoaderNeeds, directions: tuple[Direction, ...]) -> Remedy:
    nouns = " and ".join(f"{direction.noun}s" for direction in directions)
    unpinned = [direction for direction in directions if _any_loop_is_pageable(run.window, direction)]
    pinning = dict.fromkeys(
        action for direction in unpinned for action in run.program.framework.actions(_PIN[direction])
    )
    return Remedy(
        f"Pin and overlap the {nouns}" if unpinned else f"Overlap the {nouns} with compute",
        (*pinning, *run.program.framework.actions(_OVERLAP)),
        tuple(Fix(FixKind.OVERLAP, direction.shrink.value) for direction in directions),
        f"the {nouns} run from pinned memory, beside compute" + (" and each other" if len(directions) > 1 else ""),
    )


def _pin(framework: Framework, direction: Direction) -> Remedy:
    return Remedy(
        f"Use pinned memory for {direction.noun}s",
        (*framework.actions(_PIN[direction]), _PIN_ONCE),
        (Fix(FixKind.PIN, direction.shrink.value),),
        f"the {direction.noun}s run at the link's pinned rate"
        + ", and the host does not wait for them" * (direction == UP),
    )


def _saves_enough(run: LoaderNeeds, cost: TimeCost, remedy: Remedy, directions: tuple[Direction, ...]) -> bool:
    """Whether it wins a good part of the copies' time, once nothing else is in the way."""
    share = cost.share(*(direction.cause for direction in directions))
    if not (run.replay and run.replay.trusted):
        return _pageable(run.window, directions[0]) or run.window.share(Cause.COMPUTE) >= MAJORITY_SHARE * share
    return any(
        run.replay.time_left(made) - run.replay.time_left((*made, *remedy.fixes)) >= RECIPE_WORTH * share
        for made in ((), (Fix(FixKind.DATA),))
    )


def joint_remedy(run: LoaderNeeds, cost: TimeCost) -> Remedy | None:
    """In a loop that copies both ways, one change serves both."""
    if run.window.leader is None or min(cost.share(UP.cause), cost.share(DOWN.cause)) < MIN_FINDING_SHARE:
        return None
    if small_copies(cost, UP) or small_copies(cost, DOWN) or is_integrated(run.window.gpus[0].device):
        return None
    remedy = _pin_and_overlap(run, (UP, DOWN))
    return remedy if _saves_enough(run, cost, remedy, (UP, DOWN)) else None


def small_copies(cost: TimeCost, direction: Direction) -> Fact | None:
    """None unless the time goes to many small copies."""
    copies = cost.window.ops(direction.kind)
    small = copies.filter(pl.col("size_bytes") < SIZEABLE_COPY_BYTES)
    total_ns = max(copies.select(DURATION_NS.sum()).item(), cost.time_ns(direction.cause))
    if small.height < MIN_TINY_COPIES or small.select(DURATION_NS.sum()).item() < MAJORITY_SHARE * total_ns:
        return None
    value = f"{small.height:,} of {copies.height:,} are under 64 KiB"
    return fact("Small copies", value, small_count=small.height, copy_count=copies.height)


def _shares_with_graphics(run: LoaderNeeds) -> bool:
    return catalogue.named(run.timeline.host.calls.select("name"), "name", catalogue.INTEROP_CALL).height > 0


def direction_remedy(run: LoaderNeeds, cost: TimeCost, direction: Direction) -> Remedy:
    """The cheapest change that takes away a good part of the cost."""
    window = run.window
    nouns = f"{direction.noun}s"
    if direction == UP and moves_parameters(run.timeline, window.ops(UP.kind)):
        return Remedy("Keep FSDP's parameters on the GPU", _NO_OFFLOAD, (Fix(UP.shrink),), "they fit there, and stay")
    if is_integrated(window.gpus[0].device) and not _shares_with_graphics(run):
        fixes = (Fix(direction.shrink),)
        return Remedy(f"Use zero-copy memory in place of the {nouns}", _SHARE_MEMORY, fixes, f"the {nouns} are gone")
    merged = min(round(window.per_step(window.ops(direction.kind).height) or MAX_MERGED), MAX_MERGED)
    if merged >= MIN_MERGED and small_copies(cost, direction):
        fixes = (Fix(direction.shrink, factor=merged),)
        return Remedy(f"Merge the many small {nouns}", _BATCH, fixes, f"every {merged} {nouns} become one")
    # With no loop, there is no next step to overlap with.
    recipe = _pin_and_overlap(run, (direction,)) if window.leader else _pin(run.program.framework, direction)
    already_done = direction == UP and run.loader_advice.uploads_itself and not _pageable(window, UP)
    if not already_done and _saves_enough(run, cost, recipe, (direction,)):
        return recipe
    fixes = (halved(direction.shrink),)
    sizes = window.ops(direction.kind).filter(pl.col("size_bytes") >= SIZEABLE_COPY_BYTES)["size_bytes"]
    recurs = direction == UP and not run.activity.has_loader and (sizes.unique_counts() >= MIN_RECURRING).any()
    return Remedy(
        f"{direction.noun.capitalize()} fewer bytes",
        (SHRINK[direction], *[_KEEP] * recurs),
        fixes,
        "half the bytes are moved",
    )
