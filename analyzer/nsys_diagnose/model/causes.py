"""The one table of causes: the ledger's entries, and the kinds of evidence that put time into each.

Views, verdicts, the ledger and the replay all derive what they know of a cause from its row here.
"""

from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import Self

_WHITE, _BLACK = "#fff", "#000"


class Cause(StrEnum):
    """A ledger entry. Every nanosecond of a GPU's window belongs to exactly one."""

    label: str
    phrase: str
    """Completes "The GPU ... 40% of the time"."""
    colour: str
    text_colour: str
    """Has 4.5:1 contrast on `colour`."""

    def __new__(cls, value: str, *row: str) -> Self:
        cause = str.__new__(cls, value)
        cause._value_ = value
        cause.label, cause.phrase, cause.colour, cause.text_colour = row
        return cause

    COMPUTE = "compute", "compute", "computes", "#2e7d4f", _WHITE
    COMMUNICATION = "communication", "communication", "waits for communication", "#7b52c7", _WHITE
    H2D_TRANSFER = "h2d_transfer", "host-to-device transfer", "waits for uploads", "#1f6fc4", _WHITE
    D2H_TRANSFER = "d2h_transfer", "device-to-host transfer", "waits for downloads", "#6fbdf0", _BLACK
    UNIFIED_MEMORY = "unified_memory", "unified memory", "waits for page migrations", "#36c2b4", _BLACK
    DEVICE_MEMORY = "device_memory", "device copies and memsets", "copies or clears its own memory", "#a5cf7c", _BLACK
    DATA_STALL = "data_stall", "data stall", "waits for input data", "#cc3a2f", _WHITE
    LAUNCH_OVERHEAD = "launch_overhead", "launch overhead", "waits between short kernels", "#f29d2e", _BLACK
    SYNC = "sync", "synchronisation", "idles after blocking calls", "#ee86c3", _BLACK
    HOST_CODE = "host_code", "host code", "waits for host code", "#94623c", _WHITE
    ALLOCATION = "allocation", "allocation", "waits for allocations", "#e8d44d", _BLACK
    INITIALIZATION = "initialization", "initialisation", "waits for set-up", "#c2b0e8", _BLACK
    WAITING_FOR_REQUESTS = "waiting_for_requests", "waiting for requests", "waits for requests", "#dfe3c3", _BLACK
    DEVICE_WAIT = "device_wait", "device wait", "holds queued work without running it", "#a12a6b", _WHITE
    PROFILER = "profiler", "profiler overhead", "waits for the profiler", "#5d6b7a", _WHITE
    UNEXPLAINED = "unexplained", "unexplained", "cannot be accounted for", "#b4b8bd", _BLACK

    @cached_property
    def reasons(self) -> tuple["Reason", ...]:
        return tuple(reason for reason in Reason if reason.cause == self)


class Queue(Enum):
    """The state of the GPU's queue of work."""

    RUNNING = auto()
    STALLED = auto()  # work has been launched, and has yet to start
    EMPTY = auto()  # the host is late with the next launch


class Reason(Enum):
    """Why an interval was given its cause: the cause, the state of the queue, and the evidence in words.

    Where several kinds of work run at once, the first in this table takes the time.
    """

    COMPUTE = Cause.COMPUTE, Queue.RUNNING, "a kernel or graph was running"
    COLLECTIVE = Cause.COMMUNICATION, Queue.RUNNING, "a collective kernel or peer copy ran with no compute beside it"
    H2D_COPY = Cause.H2D_TRANSFER, Queue.RUNNING, "an upload ran with no compute beside it"
    D2H_COPY = Cause.D2H_TRANSFER, Queue.RUNNING, "a download ran with no compute beside it"
    MIGRATION = Cause.UNIFIED_MEMORY, Queue.RUNNING, "pages migrated with no compute beside them"
    DEVICE_COPY = Cause.DEVICE_MEMORY, Queue.RUNNING, "a device copy or memset ran with no compute beside it"

    START_LATENCY = Cause.LAUNCH_OVERHEAD, Queue.STALLED, "launched work was starting"
    QUEUED = Cause.DEVICE_WAIT, Queue.STALLED, "launched work sat in the queue with nothing running"
    SWITCHED_OUT = Cause.DEVICE_WAIT, Queue.STALLED, "launched work waited while the GPU ran another process"
    PAGE_FAULT = Cause.UNIFIED_MEMORY, Queue.STALLED, "the driver was serving page faults, or starting a prefetch"

    PROFILER = Cause.PROFILER, Queue.EMPTY, "the profiler's own work held up the launching thread"
    COLLECTING = Cause.HOST_CODE, Queue.EMPTY, "Python was collecting garbage"
    GIL_WAIT = Cause.HOST_CODE, Queue.EMPTY, "the launching thread waited for the GIL, which another thread held"
    PREEMPTED = Cause.HOST_CODE, Queue.EMPTY, "the launching thread was ready to run, and had no CPU"
    REQUEST_WAIT = Cause.WAITING_FOR_REQUESTS, Queue.EMPTY, "the launching thread was waiting for a request to arrive"
    LOADER_NAMED = Cause.DATA_STALL, Queue.EMPTY, "the launching thread was in an NVTX range that names data loading"
    HOST_COLLECTIVE = (
        Cause.COMMUNICATION,
        Queue.EMPTY,
        "the launching thread was in MPI or a range named for a collective",
    )
    INITIALIZATION = Cause.INITIALIZATION, Queue.EMPTY, "the launching thread was loading, compiling or setting up"
    ALLOCATION = Cause.ALLOCATION, Queue.EMPTY, "the launching thread was allocating or freeing memory"
    H2D_STAGING = Cause.H2D_TRANSFER, Queue.EMPTY, "the host was inside the upload call"
    D2H_STAGING = Cause.D2H_TRANSFER, Queue.EMPTY, "the host was inside the download call"
    SYNC_RETURN = Cause.SYNC, Queue.EMPTY, "the GPU had finished and the blocking call had not yet returned"
    SLOW_CALL = Cause.HOST_CODE, Queue.EMPTY, "the launching thread was inside a slow CUDA call"
    AFTER_SYNC = Cause.SYNC, Queue.EMPTY, "a blocking call had drained the queue that would have hidden this host time"
    COMPILING = Cause.INITIALIZATION, Queue.EMPTY, "a long gap ended in the load of newly compiled code"
    LOADER_THREAD = Cause.DATA_STALL, Queue.EMPTY, "the launching thread went on only when a loader's thread was done"
    LOADER_PATTERN = Cause.DATA_STALL, Queue.EMPTY, "the host launched nothing until it uploaded a batch"
    HOST_WORK = Cause.HOST_CODE, Queue.EMPTY, "the launching thread issued no GPU work for a long stretch"
    HOST_PAGING = Cause.HOST_CODE, Queue.EMPTY, "nothing more was launched, and the host was reading managed memory"
    DISPATCH = Cause.LAUNCH_OVERHEAD, Queue.EMPTY, "the host was on its way from one launch to the next"

    NO_LAUNCH = Cause.UNEXPLAINED, Queue.EMPTY, "the next operation has no launch record"
    LOST_RECORD = Cause.UNEXPLAINED, Queue.EMPTY, "work was launched whose GPU record is missing"
    DROPPED = Cause.UNEXPLAINED, Queue.EMPTY, "most events are missing, calls and GPU work alike"
    NOT_TRACED = Cause.UNEXPLAINED, Queue.EMPTY, "the program ran on while CUDA was not being traced"
    CLOCK = Cause.UNEXPLAINED, Queue.STALLED, "the host and GPU clocks disagree by more than this gap"

    def __init__(self, cause: Cause, queue: Queue, text: str) -> None:
        self.cause, self.queue, self.text = cause, queue, text


BUSY_REASONS = tuple(reason for reason in Reason if reason.queue == Queue.RUNNING)
IDLE_REASONS = tuple(reason for reason in Reason if reason.queue != Queue.RUNNING)
CAUSES_INSIDE_GRAPHS = (
    Cause.LAUNCH_OVERHEAD,
    Cause.DEVICE_WAIT,
    Cause.DEVICE_MEMORY,
    Cause.H2D_TRANSFER,
    Cause.D2H_TRANSFER,
    Cause.COMMUNICATION,
)
"""What a CUDA graph can hold. If it is traced whole, all of that counts as compute."""
CAUSES = {cause.value: cause for cause in Cause}
"""By the name that results give each."""
