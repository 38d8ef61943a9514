"""The part of a result that describes how a job is spread over GPUs."""

from dataclasses import dataclass
from typing import Literal, get_args

AxisKind = Literal["data", "sharded", "tensor", "pipeline", "expert", "embedding", "context", "halo", "unknown"]
AxisEvidence = Literal["group", "kernels", "ranges", "pattern"]
Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_receive", "other"]
AXES: tuple[str, ...] = get_args(AxisKind)


@dataclass(frozen=True, kw_only=True)
class Axis:
    """The exchanges that serve one kind of parallelism. Times are of the average GPU, over the window."""

    kind: AxisKind
    size: int | None
    """The ranks in one of its groups. Null where the trace does not say."""
    evidence: AxisEvidence
    operations: tuple[Operation, ...]
    count: float
    total_ns: int
    waiting_ns: int | None
    """For the last rank to arrive. Null if no partner is in the trace, as is `transfer_ns`."""
    transfer_ns: int | None
    exposed_ns: int
    """With no compute beside it."""
    per_step_ns: int | None
    """`total_ns` for one step, if the window is made of steps."""


@dataclass(frozen=True, kw_only=True)
class MessageSize:
    """The collectives of one operation, axis and size. Sizes and rates are counted as nccl-tests counts them."""

    operation: Operation
    axis: AxisKind
    ranks: int | None
    size_bytes: int | None
    """The whole buffer."""
    count: int
    """Over all ranks."""
    transfer_ns: int
    """The median where partners are in the trace. Otherwise it is of the fastest calls, which waited least."""
    algorithm_bytes_per_s: float | None
    bus_bytes_per_s: float | None
    link_bytes_per_s: float | None
    """The bus bandwidth that large messages were measured to reach between such GPUs in one machine."""
    bound: Literal["latency", "bandwidth"] | None


@dataclass(frozen=True, kw_only=True)
class WaitMap:
    """The share of each step that each rank spends waiting for others."""

    devices: tuple[str, ...]
    """In a large job, those that wait least and most. One that waits least is one that the others wait for."""
    first_steps: tuple[int, ...]
    """Of each column, which may stand for several steps."""
    shares: tuple[tuple[float, ...], ...]
