"""What a projection changes, and what the libraries reach before and after."""

from dataclasses import dataclass
from functools import cache

from nsys_diagnose.hardware.efficiency import Roofs, roofs_of
from nsys_diagnose.model.trace import Gpu

# What work runs in on a GPU that lacks its precision.
_WIDER = {"fp4": "fp8", "int8": "fp8", "fp8": "fp16", "bf16": "fp16", "fp16": "fp32", "tf32": "fp32"}
BITS = {"fp4": 4, "fp8": 8, "int8": 8, "fp16": 16, "bf16": 16, "tf32": 32, "fp32": 32, "fp64": 64}


class Declined(Exception):
    """The trace cannot support a projection. The message says why, and completes "... because"."""


@dataclass(frozen=True)
class Target:
    gpu: Gpu | None = None
    batch: float = 1
    gpus: int | None = None
    precision: str | None = None
    """The one that fixes move the matrix work to, if they do."""


@cache
def usable(gpu: Gpu, precision: str) -> tuple[str, Roofs] | None:
    """The narrowest precision of the GPU that can do this work, and its peaks."""
    own = precision
    while own in BITS:
        if roofs := roofs_of(gpu, own):
            return own, roofs
        own = _WIDER.get(own, "")
    return None
