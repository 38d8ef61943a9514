"""Places in the user's own code. Field names are those of the JSON form."""

from dataclasses import dataclass
from typing import Literal

Origin = Literal["python", "directive", "native", "kernel_name", "module", "range"]


@dataclass(frozen=True, kw_only=True)
class CodePlace:
    function: str
    """Or the name of a module or a range, where the trace shows no code of the user's."""
    file: str | None
    """Without its folders. For native code, the binary."""
    line: int | None
    """From the PyTorch profiler, the line at which the function begins."""
    origin: Origin


@dataclass(frozen=True, kw_only=True)
class FindingPlace:
    place: CodePlace
    share: float
    """Of the finding's time."""


@dataclass(frozen=True, kw_only=True)
class Line:
    """Times are summed over GPUs, and estimated from evenly spread moments."""

    place: CodePlace
    gpu_ns: int
    """In which work that it launched was running."""
    idle_ns: int
    """In which the GPU was waiting for it."""
