"""What a capture can lack, and the form of a profiler's advice on it."""

from enum import Enum, auto
from typing import NamedTuple


class Need(Enum):
    WARM_STEPS = auto()
    ALL_RECORDS = auto()
    GPU_WORK = auto()
    GRAPH_NODES = auto()
    WHOLE_GRAPHS = auto()
    LESS_OVERHEAD = auto()
    CUDA_CALLS = auto()
    RANGES = auto()
    OS_CALLS = auto()
    PYTHON_STACKS = auto()
    NATIVE_STACKS = auto()
    CALL_CHAINS = auto()
    SHAPES = auto()
    MEMORY = auto()
    STREAM_WAITS = auto()
    PLAIN_HOST = auto()


class Remedy(NamedTuple):
    text: str = ""
    options: tuple[str, ...] = ()
    """The profiler's own, for the next capture."""
    label: str = ""
    """Where the profiler has its own name for what is missing."""
