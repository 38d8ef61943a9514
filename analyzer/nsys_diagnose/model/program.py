"""What kind of program a trace shows, and how its main loop is built. Field names are those of the JSON form."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Trait:
    value: str
    evidence: str


@dataclass(frozen=True, kw_only=True)
class ProgramDescription:
    """Null stands for unknown."""

    summary: str
    """All of it in a line."""
    framework: Trait | None
    engine: Trait | None
    """A server that runs the model."""
    mode: Trait | None
    """training or inference."""
    precision: Trait | None
    """That of most matrix work, such as bf16."""
    passes: Trait | None
    optimizer: Trait | None
    batch: Trait | None
    """The samples or sequences in one pass of the model on one GPU, as a number."""
    platform: Trait | None


@dataclass(frozen=True, kw_only=True)
class LoopLevel:
    """One level of the main loop's branch of the loop tree: an epoch, the step, a micro-batch or a layer."""

    range: str | None
    """The range that opens each iteration."""
    launches: int
    """Kernels, graphs and copies in a typical iteration."""
    per_step: float
    """Its iterations in one step: 1 for the step, and less for a level around it."""


@dataclass(frozen=True, kw_only=True)
class LoopTree:
    levels: tuple[LoopLevel, ...]
    """From the outermost in."""
    confidence: float
    """That the step is the right level, against the runner-up. A score of the evidence, and no measured rate."""
    summary: str
    """The levels, the evidence for the step and, near even odds, the other reading."""


@dataclass(frozen=True, kw_only=True)
class Drift:
    """Steps get steadily slower or faster."""

    early_ns: int
    late_ns: int
    """The median step in the first and in the last quarter of the loop."""
    cause: str
    kernel: str | None
    """For compute, the kernel whose time changed most."""
