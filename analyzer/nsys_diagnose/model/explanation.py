"""Why a profiled kernel takes the time that it does."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class KernelExplanation:
    """Of a kernel's main configuration, and one launch of it. What Nsight Compute did not measure is null or absent."""

    kernel: str
    share: float
    """Of all kernel time in the window or, with no trace, of the profiled time."""
    summary: str
    next_step: str | None
    traced_ns: int | None
    """The mean in the window."""
    profiled_ns: int | None
    bound: str | None
    bound_share: float | None
    stalls: dict[str, float]
    """The largest shares of the warps' cycles, by Nsight Compute's name for the reason."""
    l1_hit_rate: float | None
    l2_hit_rate: float | None
    achieved_occupancy: float | None
    theoretical_occupancy: float | None
    dram_bytes: int | None
    data_bytes: int | None
    """For a matrix product, an estimate of its operands and result."""
