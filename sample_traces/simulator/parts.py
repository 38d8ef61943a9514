"""The parts that a composed run is made of: what the program will do, before any of it is timed."""

from dataclasses import dataclass
from typing import Literal

from sample_traces.simulator.cuda import Kernel

Handover = Literal["pinned upload", "pageable upload", "readback", "sync", "none"]
RangeStyle = Literal["steps", "steps and phases", "phases", "twice"]


@dataclass(frozen=True)
class Phase:
    """Kernels that a program would put one range around, in groups such as layers."""

    name: str
    groups: tuple[tuple[str | None, tuple[Kernel, ...]], ...]


@dataclass(frozen=True)
class Step:
    phases: tuple[Phase, ...]
    handover: Handover
    dispatch_ns: float
    """The host's time before each launch."""
    host_ns: float = 0.0
    """The host's time after the step."""
    upload_bytes: int = 0
    graph: Literal["nodes", "whole"] | None = None
    """Launched as one graph, and how the graph is traced."""

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for phase in self.phases for _, group in phase.groups for kernel in group]


@dataclass(frozen=True)
class Setup:
    allocation_count: int
    module_count: int
    chunk_count: int
    chunk_bytes: int
    initializers: tuple[Kernel, ...]
    candidates: tuple[Kernel, ...]
    trial_count: int


@dataclass(frozen=True)
class Loop:
    step: Step
    warmup_count: int
    """None of its steps are warm-up when the loop goes on after a pause."""
    warm_count: int
    first_number: int = 0
    cold_ns: float = 0.0
    """The length of each module load and allocation in a warm-up step."""
    swaps: tuple[tuple[int, int], ...] = ()
    """The number of a step, and the position in it of the kernel that gives way to a variant."""
    stall_every: int = 0
    stall_ns: float = 0.0
    stall_call: str | None = None


@dataclass(frozen=True)
class Pass:
    step: Step


@dataclass(frozen=True)
class Request:
    wait_ns: float
    prefill: Step
    decode_count: int


@dataclass(frozen=True)
class Bursts:
    decode: Step
    requests: tuple[Request, ...]


@dataclass(frozen=True)
class Pause:
    time_ns: float
    os_call: str | None


@dataclass(frozen=True)
class Teardown:
    result_bytes: int
    checksum: Kernel | None
    free_count: int


Part = Setup | Loop | Pass | Bursts | Pause | Teardown
