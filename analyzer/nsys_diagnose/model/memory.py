"""The part of a result that describes a GPU's memory."""

from dataclasses import dataclass

from nsys_diagnose.model.lines import CodePlace


@dataclass(frozen=True, kw_only=True)
class MemoryHolder:
    """Blocks that were live at the peak, by what allocated them."""

    operator: str | None
    place: CodePlace | None
    size_bytes: int


@dataclass(frozen=True, kw_only=True)
class MemoryLevel:
    """The most that was held from this moment to the next one's."""

    start_ns: int
    reserved_bytes: int
    allocated_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Peaks are of the whole capture, since a job must fit in its warm-up too. CUDA's own context is not counted."""

    capacity_bytes: int | None
    peak_reserved_bytes: int
    """Held from CUDA."""
    peak_allocated_bytes: int | None
    """In live tensors. Where this is null, the fields below are of the reserved memory."""
    peak_ns: int
    is_complete: bool
    """False if the records miss what was allocated before the capture began, so that all sizes are lower bounds."""
    persistent_bytes: int | None
    """The least that is held during a typical step. Null without steps, or if a framework's cache hides it."""
    step_bytes: int | None
    """What a typical step adds to that at most."""
    growth_bytes_per_step: int | None
    """Zero unless the least that a step holds keeps rising. Null with too few steps to tell."""
    failed_allocations: int
    holders: tuple[MemoryHolder, ...]
    """The largest, of the blocks allocated during the capture. Only the GPU with the highest peak has them."""
    series: tuple[MemoryLevel, ...]
    """Only that GPU has this, too."""
