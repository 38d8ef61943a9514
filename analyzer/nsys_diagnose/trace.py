"""A capture in our own terms. Readers produce it; nothing after them knows NVIDIA's names.

Times are Int64 nanoseconds since the capture began. A `thread` is `pid * THREADS_PER_PID + tid`.
Every frame is sorted by `start_ns`, and its rows have `end_ns >= start_ns`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Protocol

import polars as pl

THREADS_PER_PID = 1 << 24
PIDS_PER_FILE = 1 << 22  # the most that Linux uses; in a job of several files, each gets a range this long
GRID_FACTORS = (1, 2**31, 2**47)  # x, y, z
BLOCK_FACTORS = (1, 2**11, 2**22, 2**29, 2**38)  # x, y, z, registers a thread, bytes of shared memory


def _unpack(packed: int, factors: tuple[int, ...]) -> list[int]:
    return [packed % above // factor for factor, above in zip(factors, (*factors[1:], 2**63), strict=True)]


def unpack_grid(packed: int) -> tuple[int, int, int]:
    x, y, z = _unpack(packed, GRID_FACTORS)
    return x, y, z


def unpack_block(packed: int) -> tuple[tuple[int, int, int], int, int]:
    """The block's dimensions, registers a thread, and bytes of shared memory."""
    x, y, z, registers, shared_bytes = _unpack(packed, BLOCK_FACTORS)
    return (x, y, z), registers, shared_bytes


class OpKind(IntEnum):
    KERNEL = 0
    GRAPH = 1
    COLLECTIVE = 2
    H2D = 3
    D2H = 4
    PEER = 5
    MIGRATION = 6
    DEVICE_COPY = 7
    MEMSET = 8


COMPUTE_KINDS = (OpKind.KERNEL, OpKind.GRAPH)
KERNEL_KINDS = (OpKind.KERNEL, OpKind.COLLECTIVE)
HOST_COPY_KINDS = (OpKind.H2D, OpKind.D2H)


class CallKind(IntEnum):
    OTHER = 0
    LAUNCH = 1
    COPY = 2
    ASYNC_COPY = 3
    MEMSET = 4
    DEVICE_SYNC = 5
    STREAM_SYNC = 6
    EVENT_SYNC = 7
    EVENT_RECORD = 8
    STREAM_WAIT = 9
    ALLOCATE = 10
    FREE = 11
    INITIALIZE = 12
    CAPTURE_BEGIN = 13
    CAPTURE_END = 14
    QUERY = 15


SYNC_KINDS = (CallKind.DEVICE_SYNC, CallKind.STREAM_SYNC, CallKind.EVENT_SYNC)
ISSUE_KINDS = (CallKind.LAUNCH, CallKind.COPY, CallKind.ASYNC_COPY, CallKind.MEMSET)


class OsKind(IntEnum):
    OTHER = 0
    WAIT = 1
    READ = 2
    WRITE = 3


@dataclass(frozen=True)
class Gpu:
    """One physical GPU. Any property can be missing from an export."""

    key: str
    ordinal: int
    rank: int | None = None
    name: str | None = None
    sm_count: int | None = None
    clock_hz: int | None = None
    memory_bytes_per_s: int | None = None
    shift_ns: int = 0
    """What was added to its file's times to align it with the other ranks."""
    export_id: int | None = None
    major: int | None = None
    minor: int | None = None
    # What one SM holds.
    max_warps: int | None = None
    max_blocks: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None

    @property
    def capability(self) -> tuple[int, int] | None:
        return (self.major, self.minor or 0) if self.major else None


class Frame(NamedTuple):
    function: str
    place: str
    """A source file and line, or a binary's name."""
    library: bool | None
    """Whether it is third-party code. None where only its name can tell."""


Stack = tuple[Frame, ...]
"""The innermost frame first."""


class Stacks(Protocol):
    """Call stacks, fetched on demand. Samples have start_ns, thread and stack (an id), sorted by time."""

    def cpu_samples(self) -> pl.DataFrame: ...
    def python_samples(self) -> pl.DataFrame: ...
    def cpu_stacks(self, ids: Sequence[int]) -> list[Stack]: ...
    def python_stacks(self, ids: Sequence[int]) -> list[Stack]: ...
    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]: ...


@dataclass(frozen=True)
class Trace:
    gpus: tuple[Gpu, ...]
    ops: pl.DataFrame
    """GPU work: start_ns, end_ns, gpu (index into `gpus`), pid, stream, correlation, kind (OpKind),
    name, size_bytes (0 for kernels), pageable (the host side of a copy is not pinned),
    grid and block (packed by GRID_FACTORS and BLOCK_FACTORS; 0 if not known)."""
    calls: pl.DataFrame
    """CUDA API calls, one per correlation id: start_ns, end_ns, thread, correlation, name, kind (CallKind), failed."""
    stream_refs: pl.DataFrame
    """What a sync, event record or stream wait acted on: pid, correlation, gpu, stream, event, event_use."""
    ranges: pl.DataFrame
    """NVTX: start_ns, end_ns, thread, name, label (the name less its counters), library (not the program's own)."""
    os_calls: pl.DataFrame
    """start_ns, end_ns, thread, name, kind (OsKind)."""
    mpi_calls: pl.DataFrame
    """start_ns, end_ns, thread, name."""
    overhead: pl.DataFrame
    """start_ns, end_ns, thread, name, setup (the program's own loading or JIT, not the profiler's cost)."""
    faults: pl.DataFrame
    """GPU page faults: start_ns, end_ns, gpu."""
    metrics: pl.DataFrame
    """Samples: start_ns, gpu, metric (sm_active, occupancy, tensor_active, dram_read, dram_write, clock_hz), value."""
    partial: bool
    """Whether only the events around a chosen window were read."""
    capture_ns: int | None
    began_utc_ns: int | None
    stacks: Stacks
    dropped_rows: dict[str, int]
    """Rows left out because their times or ids were unusable, by table."""
    missing_values: dict[str, int]
    """Rows that were kept without a value that the diagnosis relies on, by what is missing."""
    uses_managed_memory: bool
    prefetches_managed_memory: bool
    exporter_version: str | None
    cpu_cores: int | None
    own_loader_pattern: str | None = None
    own_collective_pattern: str | None = None
    """These two are the user's, for NVTX ranges that our own patterns miss."""
    file_count: int = 1

    def own_pid(self, pid: int) -> int:
        """As the process's own file has it."""
        return pid % PIDS_PER_FILE if self.file_count > 1 else pid
