"""A capture in our own terms. Readers produce it; nothing after them knows NVIDIA's names.

`schemas.py` declares the columns of each frame. Events are sorted by `start_ns`, operations within each GPU.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, StrEnum, auto
from functools import lru_cache
from typing import NamedTuple, Protocol, Self

import polars as pl

from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Ints, columns
from nsys_diagnose.model import schemas
from nsys_diagnose.model.causes import Reason

# The options of the PyTorch profiler that add work to every operator or Python call.
SLOWING_OPTIONS = ("with_stack", "record_shapes", "profile_memory")
GC_INFO = "record_python_gc_info"  # of PyTorch's _ExperimentalConfig

UNNAMED = "(unnamed)"  # stands for a name that the trace lacks
THREADS_PER_PID = 1 << 24
SPARE_TIDS = 1 << 16  # the highest, which no system gives out: for threads that a trace names by an address
MAX_PIDS = 1 << 24
GRID_FACTORS = (1, 2**31, 2**47)  # x, y, z
BLOCK_FACTORS = (1, 2**11, 2**22, 2**29, 2**38)  # x, y, z, registers a thread, bytes of shared memory


class Profiler(StrEnum):
    """Only the wording of a report depends on which one it was. The values are in the JSON."""

    NSYS = "nsys"
    PYTORCH = "pytorch"

    @property
    def product(self) -> str:
        return "Nsight Systems" if self == Profiler.NSYS else "PyTorch profiler"

    @property
    def range_name(self) -> str:
        """What its users call a named stretch of a thread's time."""
        return "NVTX range" if self == Profiler.NSYS else "range"


@lru_cache(maxsize=2**12)
def _unpack(packed: int, factors: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(packed % above // factor for factor, above in zip(factors, (*factors[1:], 2**63), strict=True))


def unpack_grid(packed: int) -> tuple[int, int, int]:
    x, y, z = _unpack(packed, GRID_FACTORS)
    return x, y, z


def block_counts(packed: Ints) -> Ints:
    """Of many packed grids."""
    _, by_y, by_z = GRID_FACTORS
    return packed % by_y * (packed % by_z // by_y) * (packed // by_z)


def unpack_block(packed: int) -> tuple[tuple[int, int, int], int, int]:
    """The block's dimensions, registers a thread, and bytes of shared memory."""
    x, y, z, registers, shared_bytes = _unpack(packed, BLOCK_FACTORS)
    return (x, y, z), registers, shared_bytes


def call_keys(calls: pl.DataFrame) -> Ints:
    """One number for each process and correlation id."""
    return blocks.mapped(
        lambda thread, own: thread // THREADS_PER_PID << 32 | own, *columns(calls, "thread", "correlation")
    )


class OpKind(IntEnum):
    """A kind of GPU operation, and what the ledger calls the time in which one runs."""

    reason: Reason

    def __new__(cls, code: int, reason: Reason) -> Self:
        kind = int.__new__(cls, code)
        kind._value_, kind.reason = code, reason
        return kind

    KERNEL = 0, Reason.COMPUTE
    GRAPH = 1, Reason.COMPUTE
    COLLECTIVE = 2, Reason.COLLECTIVE
    H2D = 3, Reason.H2D_COPY
    D2H = 4, Reason.D2H_COPY
    PEER = 5, Reason.COLLECTIVE
    MIGRATION = 6, Reason.MIGRATION
    DEVICE_COPY = 7, Reason.DEVICE_COPY
    MEMSET = 8, Reason.DEVICE_COPY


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
    UNMAP = 4


class InterpreterState(IntEnum):
    """What a Python thread is doing."""

    WAITS_FOR_GIL = 0
    HOLDS_GIL = 1
    COLLECTS = 2


class MigrationReason(IntEnum):
    FAULT = 0  # with the neighbouring pages that the driver brings along
    PREFETCH = 1
    EVICTION = 2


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
    memory_bytes: int | None = None
    shift_ns: int = 0
    """What was added to its file's times to align it with the other ranks."""
    export_id: int | None = None
    uuid: str | None = None
    """Tells whether two files show one GPU. It identifies a machine, so it stays out of results."""
    major: int | None = None
    minor: int | None = None
    # What one SM holds.
    max_warps: int | None = None
    max_blocks: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None

    @property
    def label(self) -> str:
        return self.key.replace("gpu", "GPU ") if self.rank is None else f"rank {self.rank}"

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
    """Call stacks, fetched on demand. Samples have start_ns, thread and stack (an id), sorted by time.

    Each list has a stack for each id or call that was asked about, which is empty where the trace has none.
    """

    def cpu_samples(self) -> pl.DataFrame: ...
    def python_samples(self) -> pl.DataFrame: ...
    def cpu_stacks(self, ids: Sequence[int]) -> list[Stack]: ...
    def python_stacks(self, ids: Sequence[int]) -> list[Stack]: ...
    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]: ...


@dataclass(frozen=True)
class HostEvents:
    """What the host's threads did."""

    calls: pl.DataFrame
    ranges: pl.DataFrame
    operators: pl.DataFrame
    signatures: pl.DataFrame
    os_calls: pl.DataFrame
    mpi_calls: pl.DataFrame
    mpi_messages: pl.DataFrame
    messages: pl.DataFrame
    overhead: pl.DataFrame
    cpu_slices: pl.DataFrame
    interpreter: pl.DataFrame
    untraced: pl.DataFrame
    thread_names: pl.DataFrame
    stacks: Stacks
    pids_per_file: int
    """In a job of several files, the processes of each get a range of ids that is this long. Else MAX_PIDS."""

    def __post_init__(self) -> None:
        schemas.check_frames(self)


@dataclass(frozen=True)
class GpuEvents:
    """What the GPUs did."""

    ops: pl.DataFrame
    stream_refs: pl.DataFrame
    blocking_streams: pl.DataFrame
    faults: pl.DataFrame
    migrations: pl.DataFrame
    gpu_slices: pl.DataFrame
    metrics: pl.DataFrame
    memory: pl.DataFrame

    def __post_init__(self) -> None:
        schemas.check_frames(self)


class Platform(Enum):
    LINUX = auto()  # also where the trace does not say
    WSL = auto()
    WINDOWS = auto()

    @property
    def has_windows_driver(self) -> bool:
        """That driver submits launches in batches, and can neither page managed memory on demand nor prefetch it."""
        return self != Platform.LINUX


class EventCounts(NamedTuple):
    """CUDA events, as the profiler itself counted them."""

    produced: int
    collected: int


@dataclass(frozen=True)
class CaptureInfo:
    """What is known of the capture as a whole."""

    duration_ns: int | None
    began_utc_ns: int | None
    zero_utc_ns: int | None
    """The wall clock at the trace's time zero. That is when the capture began, unless the export shifted its times."""
    dropped_rows: dict[str, int]
    """Rows left out because their times or ids were unusable, by table."""
    missing_values: dict[str, int]
    """Rows that were kept without a value that the diagnosis relies on, by what is missing."""
    uses_managed_memory: bool
    prefetches_managed_memory: bool
    exporter_version: str | None
    cpu_cores: int | None
    profiler: Profiler = Profiler.NSYS
    unreadable_events: int = 0
    """Events so damaged that not even their kind is known."""
    file_count: int = 1
    """Files that hold different ranks."""
    world_size: int | None = None
    """The ranks of the whole job, traced or not."""
    event_counts: EventCounts | None = None
    is_thinned: bool = False
    """Whether most events were taken out of the file after the capture."""
    unsupported_driver: str | None = None
    """The driver's CUDA version, if the profiler said that it does not support it."""
    sampling_refused: bool = False
    """Whether the profiler said that the system would not let it sample CPUs."""
    repeat_shifts_ns: tuple[int, ...] = ()
    """For repeated captures that were joined, what was added to the times of each after the first."""
    profiler_options: tuple[str, ...] | None = None
    platform: Platform = Platform.LINUX
    recorded_pids: Mapping[int, int] = field(default_factory=dict)
    """For processes that were renumbered when files were joined."""
    marks_operators: bool = False
    """Whether PyTorch opened an NVTX range for each operator."""

    @property
    def slowing_options(self) -> list[str]:
        options = [option for option in SLOWING_OPTIONS if option in (self.profiler_options or ())]
        return options + ["an NVTX range for each operator"] * self.marks_operators

    def recorded_pid(self, pid: int) -> int:
        """The pid as the process's own file has it."""
        return self.recorded_pids.get(pid, pid)

    def recorded_tid(self, thread: int) -> int | None:
        """None for a thread whose id the reader had to make up."""
        tid = thread % THREADS_PER_PID
        return None if self.profiler == Profiler.PYTORCH and tid >= THREADS_PER_PID - SPARE_TIDS else tid


@dataclass(frozen=True)
class Trace:
    gpus: tuple[Gpu, ...]
    device: GpuEvents
    host: HostEvents
    capture: CaptureInfo
