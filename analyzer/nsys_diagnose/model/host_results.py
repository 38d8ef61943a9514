"""The parts of a diagnosis that say what a step waits for: its critical path, the host's threads and other ranks."""

from dataclasses import dataclass
from typing import Literal

ExcessStall = Literal["one_gpu", "saturated_loader"]


@dataclass(frozen=True, kw_only=True)
class PathRange:
    name: str | None
    """The innermost of the program's NVTX ranges. Null for the time in none, or in ranges that are not listed."""
    time_ns: int
    cause: str
    """What most of that time is."""


@dataclass(frozen=True, kw_only=True)
class StepPath:
    """The chain of host work, launches and GPU work in which each waited for the one before."""

    is_step: bool
    """Whether it is scaled to one mean step. If the window is not made of like steps, it is scaled to that."""
    length_ns: int
    """That of a mean step or, with no steps, of the window. A server's waits for requests are left out."""
    cause_ns: dict[str, int]
    ranges: tuple[PathRange, ...]
    excess_stall: ExcessStall | None
    """Why it has far more data stall than the ledger: it follows the one GPU that waits, or the loader never rests."""


@dataclass(frozen=True, kw_only=True)
class HostThread:
    """Its three times add up to the window."""

    pid: int
    tid: int
    launches: bool
    running_ns: int
    preempted_ns: int
    blocked_ns: int


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """All the collective kernels, peer copies or MPI calls of one name in the window. Totals are summed over ranks."""

    name: str
    kind: Literal["collective", "peer_copy", "mpi"]
    count: int
    per_step: float | None
    """On the average GPU."""
    total_ns: int
    mean_size_bytes: int | None
    bytes_per_s: float | None
    """Message size over transfer time, or over the whole time where waiting is unknown. Not NCCL's bus bandwidth."""
    hidden_share: float
    """Of the time, the share in which the rank's GPU computed."""
    waiting_ns: int | None
    """For the last rank to arrive. Null if no partner is in the trace."""
    transfer_ns: int | None
