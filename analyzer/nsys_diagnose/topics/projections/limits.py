"""Whether the job would run at all: its memory, and its precision."""

from collections.abc import Iterator

from nsys_diagnose.core import units
from nsys_diagnose.model.memory import Memory
from nsys_diagnose.model.trace import Gpu
from nsys_diagnose.topics.memory.pressure import FULL_SHARE
from nsys_diagnose.topics.projections.move import usable

CACHE_SLACK = 1.1  # a caching allocator needs about this much more than its live tensors, since blocks fragment


def needed_bytes(memory: Memory, batch: float) -> float:
    """All that does not persist is taken to grow with the batch; and where that is not known, all."""
    peak = memory.peak_allocated_bytes or memory.peak_reserved_bytes
    grown = peak + (peak - min(memory.persistent_bytes or 0, peak)) * (batch - 1)
    return grown * min(CACHE_SLACK, memory.peak_reserved_bytes / max(peak, 1))


def largest_batch(memory: Memory | None, gpu: Gpu) -> float | None:
    """As a factor on today's. Without `persistent_bytes` it is a lower bound."""
    if not (memory and memory.is_complete and gpu.memory_bytes):
        return None
    if (each := needed_bytes(memory, 2) - needed_bytes(memory, 1)) <= 0:
        return None
    return max(1 + (FULL_SHARE * gpu.memory_bytes - needed_bytes(memory, 1)) / each, 0)


def fits(memory: Memory | None, now: Gpu, gpu: Gpu, batch: float) -> tuple[bool | None, str | None]:
    """Whether it does, if the trace tells, and a sentence unless it plainly does."""
    has_room = gpu is now or (gpu.memory_bytes or 0) >= (now.memory_bytes or float("inf")) * FULL_SHARE
    if batch <= 1 and has_room:
        return True, None
    if not gpu.memory_bytes:
        return None, "The size of its memory is not known, so neither is whether the job fits."
    capacity = units.size(gpu.memory_bytes)
    if memory and needed_bytes(memory, batch) > FULL_SHARE * gpu.memory_bytes:
        needed = units.size(needed_bytes(memory, batch))
        if batch > 1 and memory.persistent_bytes is None:
            return None, f"It may not fit: it needs up to {needed} of {capacity}, if none of the peak is weights."
        return False, f"It would not fit: it needs about {needed}, besides CUDA's own, of {capacity}."
    if memory and memory.is_complete:
        return True, None
    return None, f"The trace has no {'whole ' * bool(memory)}memory records to show that it fits."


def missing_precisions(gpu: Gpu, used: set[str]) -> Iterator[str]:
    for precision in sorted(used - {"int8"}):
        if (found := usable(gpu, precision)) and found[0] != precision:
            yield f"It has no {precision.upper()}: that work is taken to run in {found[0].upper()}."
