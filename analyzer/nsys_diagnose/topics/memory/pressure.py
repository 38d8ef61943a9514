"""The GPU's memory is full, so the allocator gives back its cache and asks again."""

from typing import Protocol

import polars as pl

from nsys_diagnose.core import frames, units
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.once import once
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact, how_many
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, RootCause, needs_calls
from nsys_diagnose.findings.rule import NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.memory import Memory
from nsys_diagnose.model.trace import CallKind, Platform, Profiler
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.memory.usage import failed_allocations

FULL_SHARE = 0.92  # of the capacity; the context and libraries, which the records leave out, take the rest
_LESS = {
    "PyTorch": ("Hold less at once: take a smaller batch, and free tensors that outlive their use.",),
    PLAIN_CUDA: ("Hold less at once, or allocate the large buffers once and reuse them.",),
}
_LESS_IN_TRAINING = (
    "Hold less at once: take a smaller batch and accumulate gradients, or recompute activations in the backward pass."
)
_EXPANDABLE = (
    "Set `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`, so that free blocks of the wrong size can be used."
)


class MemoryNeeds(Needs, Protocol):
    memory: dict[int, Memory]


@once
def _frees(run: MemoryNeeds) -> pl.DataFrame:
    return frames.filtered(run.timeline.host.calls, pl.col("kind") == CallKind.FREE)


def failure_count(timeline: Timeline, gpu: GpuWindow) -> int:
    times_ns = failed_allocations(timeline, gpu)
    return pl.DataFrame({"start_ns": times_ns}).filter(gpu.parts.hold_start).height


def _is_short(run: MemoryNeeds, gpu: GpuWindow) -> bool:
    """The PyTorch profiler does not record that a call failed. There, a cache that is given back when full tells."""
    if failure_count(run.timeline, gpu):
        return True
    held, capacity = gpu.timeline.memory.filter(gpu.parts.hold_start), gpu.device.memory_bytes
    if run.capture.profiler != Profiler.PYTORCH or held.is_empty() or not capacity:
        return False
    is_full = column(held, "reserved_bytes").max() >= FULL_SHARE * capacity
    return bool(is_full) and not _frees(run).filter(gpu.parts.hold_start).is_empty()


def _spans(run: MemoryNeeds, cost: TimeCost) -> dict[int, Spans]:
    allocating = (gpu for gpu in run.window.gpus if gpu.by_cause[Cause.ALLOCATION])
    return {gpu.index: gpu.pieces(Reason.ALLOCATION) for gpu in allocating if _is_short(run, gpu)}


def _recommend(run: MemoryNeeds, cost: TimeCost) -> Recommendation:
    gpu, framework = max(run.window.gpus, key=lambda gpu: cost.on_gpu_ns(gpu, Cause.ALLOCATION)), run.program.framework
    calls = frames.filtered(run.timeline.host.calls, pl.col("kind").is_in([CallKind.ALLOCATE, CallKind.FREE]))
    failures, memory = failure_count(run.timeline, gpu), run.memory.get(gpu.index)
    reserved = memory and f"{units.size(memory.peak_reserved_bytes)} reserved"
    if memory and memory.capacity_bytes:
        reserved = f"{reserved} of {units.size(memory.capacity_bytes)}"
    if memory and memory.peak_allocated_bytes:
        reserved = f"{reserved}, with at most {units.size(memory.peak_allocated_bytes)} in tensors"
    sign = "Allocations fail" if failures else "The cache is given back when the memory is nearly full"
    expandable = framework.name == "PyTorch" and run.capture.platform != Platform.WINDOWS
    return Recommendation(
        title="Use less GPU memory, or fragment it less",
        seen=f"{sign}, and the GPU waited for frees and new allocations for {cost.in_words}.",
        why=(
            "The memory is full, or its free blocks are too small. A caching allocator then frees all that it does not "
            "use, which waits for the GPU, and has to allocate it again."
        ),
        confidence="measured" if failures else "likely",
        facts=(
            fact("Failed allocations", how_many(run.window, failures) if failures else None, call_count=failures),
            run.evidence.by_event(cost, "Calls", calls, Reason.ALLOCATION),
            fact("At the peak", reserved or None),
            run.evidence.by_range(cost, Reason.ALLOCATION),
        ),
        frames=run.hot_frames.calling(calls.filter(gpu.parts.hold_start)),
        actions=(
            *[_EXPANDABLE] * expandable,
            *((_LESS_IN_TRAINING,) if run.program.trains else framework.actions(_LESS)),
        ),
        confirm="In a new trace, no allocation should fail, and none should be freed once the program is warm.",
        fixes=(Fix(FixKind.ALLOC),),
        assumption="the work fits, so that allocations come from the cache",
    )


def _not_checkable(run: MemoryNeeds) -> NotCheckable | None:
    if run.capture.profiler == Profiler.PYTORCH and not run.memory and _frees(run).height:
        return NotCheckable("The trace does not show why memory is freed: record it with profile_memory=True.")
    return needs_calls(run)


RULE = LedgerRule(
    "memory-pressure",
    "Memory pressure",
    Cause.ALLOCATION,
    _recommend,
    _not_checkable,
    root_cause=RootCause("the allocator making room in a full memory", (Cause.ALLOCATION,), _spans),
)
