"""A row of the result's table of communication."""

from dataclasses import dataclass
from typing import Literal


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
