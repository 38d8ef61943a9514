"""The ledger's entries, and the kinds of evidence that put time into each."""

from enum import Enum, StrEnum


class Cause(StrEnum):
    """A ledger entry. Every nanosecond of a GPU's window belongs to exactly one."""

    COMPUTE = "compute"
    COMMUNICATION = "communication"
    H2D_TRANSFER = "h2d_transfer"
    D2H_TRANSFER = "d2h_transfer"
    UNIFIED_MEMORY = "unified_memory"
    DEVICE_MEMORY = "device_memory"
    DATA_STALL = "data_stall"
    LAUNCH_OVERHEAD = "launch_overhead"
    SYNC = "sync"
    HOST_CODE = "host_code"
    ALLOCATION = "allocation"
    INITIALIZATION = "initialization"
    DEVICE_WAIT = "device_wait"
    PROFILER = "profiler"
    UNEXPLAINED = "unexplained"


LABELS: dict[str, str] = {
    Cause.COMPUTE: "compute",
    Cause.COMMUNICATION: "communication",
    Cause.H2D_TRANSFER: "host-to-device transfer",
    Cause.D2H_TRANSFER: "device-to-host transfer",
    Cause.UNIFIED_MEMORY: "unified memory",
    Cause.DEVICE_MEMORY: "device copies and memsets",
    Cause.DATA_STALL: "data stall",
    Cause.LAUNCH_OVERHEAD: "launch overhead",
    Cause.SYNC: "synchronisation",
    Cause.HOST_CODE: "host code",
    Cause.ALLOCATION: "allocation",
    Cause.INITIALIZATION: "initialisation",
    Cause.DEVICE_WAIT: "device wait",
    Cause.PROFILER: "profiler overhead",
    Cause.UNEXPLAINED: "unexplained",
    # What can bound a kernel, besides compute.
    "dram": "DRAM",
    "l2": "the L2 cache",
    "l1": "L1 or shared memory",
    "memory": "memory",
    "latency": "latency",
}


class Reason(Enum):
    """Why a stretch of time was given its cause: the ledger entry, and the evidence in words."""

    COMPUTE = Cause.COMPUTE, "a kernel or graph was running"
    COLLECTIVE = Cause.COMMUNICATION, "a collective kernel or peer copy ran with no compute beside it"
    H2D_COPY = Cause.H2D_TRANSFER, "an upload ran with no compute beside it"
    D2H_COPY = Cause.D2H_TRANSFER, "a download ran with no compute beside it"
    MIGRATION = Cause.UNIFIED_MEMORY, "pages migrated with no compute beside them"
    DEVICE_COPY = Cause.DEVICE_MEMORY, "a device copy or memset ran with no compute beside it"

    START_LATENCY = Cause.LAUNCH_OVERHEAD, "launched work was starting"
    QUEUED = Cause.DEVICE_WAIT, "launched work sat in the queue with nothing running"
    PAGE_FAULT = Cause.UNIFIED_MEMORY, "the driver was serving page faults"

    PROFILER = Cause.PROFILER, "the profiler recorded its own overhead on the launching thread"
    LOADER_NAMED = Cause.DATA_STALL, "the launching thread was in an NVTX range that names data loading"
    HOST_COLLECTIVE = Cause.COMMUNICATION, "the launching thread was in MPI or a range named for a collective"
    INITIALIZATION = Cause.INITIALIZATION, "the launching thread was loading, compiling or setting up"
    ALLOCATION = Cause.ALLOCATION, "the launching thread was allocating or freeing memory"
    H2D_STAGING = Cause.H2D_TRANSFER, "the host was inside the upload call"
    D2H_STAGING = Cause.D2H_TRANSFER, "the host was inside the download call"
    SYNC_RETURN = Cause.SYNC, "the GPU had finished and the blocking call had not yet returned"
    LOST_LEAD = Cause.SYNC, "a blocking call had drained the queue that would have hidden this host time"
    LOADER_PATTERN = Cause.DATA_STALL, "host time ended in the upload of a batch"
    HOST_WORK = Cause.HOST_CODE, "the launching thread issued no GPU work for a long stretch"
    HOST_PAGING = Cause.HOST_CODE, "nothing more was launched, and the host was reading managed memory"
    DISPATCH = Cause.LAUNCH_OVERHEAD, "the host was issuing closely spaced launches"

    NO_LAUNCH = Cause.UNEXPLAINED, "the next operation has no launch record"
    LOST_RECORD = Cause.UNEXPLAINED, "work was launched whose GPU record is missing"
    CLOCK = Cause.UNEXPLAINED, "the host and GPU clocks disagree by more than this gap"

    def __init__(self, cause: Cause, text: str) -> None:
        self.cause = cause
        self.text = text


# In order of precedence: where several kinds of work overlap, the first takes the time.
BUSY_REASONS = (
    Reason.COMPUTE,
    Reason.COLLECTIVE,
    Reason.H2D_COPY,
    Reason.D2H_COPY,
    Reason.MIGRATION,
    Reason.DEVICE_COPY,
)
IDLE_REASONS = tuple(reason for reason in Reason if reason not in BUSY_REASONS)
