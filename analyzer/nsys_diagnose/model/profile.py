"""One kernel launch as Nsight Compute measured it, in our own terms. What it did not measure is None or absent."""

from dataclasses import dataclass

Dims = tuple[int, int, int]


@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    launches: int
    """More than 1 for a row of a summary, whose figures are means."""
    grid: Dims | None
    block: Dims | None
    blocks: int | None
    threads: int | None
    gpu_name: str | None
    capability: tuple[int, int] | None
    sm_count: int | None
    clock_hz: float | None
    duration_ns: float | None

    flops: dict[str, float]
    """By fp64, fp32, fp16 and tensor_<type>."""
    tensor_counted: bool
    flops_estimated: tuple[str, ...] = ()
    may_be_halved: bool = False
    """Whether its tensor cores may be at their limit when the SM reads half busy, which its counters do not settle."""
    peak_flops: dict[str, float]
    """FLOP/s at the launch's own clock."""
    moved_bytes: dict[str, float]
    """By dram, l2 and l1."""
    dram_written_bytes: float | None
    hit_rates: dict[str, float]
    """By l1 and l2."""
    peak_bytes_per_s: dict[str, float]
    speed_of_light: dict[str, float]
    """The busiest sub-unit's share of its peak, by compute, memory, dram, l2 and l1."""
    tensor_active: float | None
    tensor_type: str | None
    fp64_active: float | None
    fma_active: float | None = None

    theoretical_occupancy: float | None
    achieved_occupancy: float | None
    block_limits: dict[str, int]
    """Blocks that an SM could hold, by the resource that limits them."""
    waves: float | None
    stalls: dict[str, float]
    """Shares of the warps' cycles, by the reason for which they issued nothing."""
    wasted_sector_share: float | None
    """Of the sectors requested from global memory."""
    conflict_share: float | None
    """Of the shared-memory wavefronts."""
    spill_share: float | None
    """Of the instructions executed."""
    registers: float | None = None
    """Of a thread."""


BOUND_LABELS = {
    "compute": "compute",
    "dram": "DRAM",
    "l2": "the L2 cache",
    "l1": "L1 or shared memory",
    "memory": "memory",
    "latency": "latency",
}
"""What can bound a kernel."""
