"""What more loader workers cannot get past: the job's cores, and a thread that every batch goes through."""

from dataclasses import dataclass

from nsys_diagnose.analysis.idle.scheduling import CpuUse
from nsys_diagnose.model.fixes import Floor
from nsys_diagnose.model.trace import THREADS_PER_PID

# What a logical CPU does on a busy machine, over what it does on a quiet one. Two hyperthreads of a core give about 1.2
# times one, and threads that copy compete for memory. With a core each and little traffic, nothing is lost.
BUSY_SPEED = Floor(cautious=0.6, expected=0.8, hopeful=1.0)
LONE_RATIO = 3  # a thread this much busier than any other helper is a stage of its own, not one of a pool


@dataclass(frozen=True)
class LoaderLimits:
    cores: float | None
    """Logical CPUs open to the job or, if its use of them is not recorded, to one GPU."""
    confined: bool
    load: float | None
    """How many of them are in use."""
    serial_share: float
    """The share of the time in which one helper thread of the launching process runs."""

    @property
    def core_share(self) -> float:
        return self.load / self.cores if self.load and self.cores else 0

    def floor(self, more_cores: bool = False) -> Floor:
        """The work of a step stays, so a resource that is in use for some share of the time bounds the gain."""
        share = max(self.serial_share, 0 if more_cores else self.core_share)
        return Floor(*(min(share / speed, 1) for speed in BUSY_SPEED))


def serial_share(use: CpuUse, thread: int, launchers: list[int]) -> float:
    """In PyTorch, it is the thread that copies each batch into pinned memory."""
    pid = thread // THREADS_PER_PID
    helpers = (busy for other, busy in use.busy.items() if other // THREADS_PER_PID == pid and other not in launchers)
    *_, second, first = sorted([0.0, 0.0, *helpers])
    return first if first >= LONE_RATIO * second else 0
