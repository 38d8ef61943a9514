"""A comparison, as frozen values. Times are for one step of one GPU or, with no steps, for the window."""

from dataclasses import dataclass
from typing import Literal

from nsys_diagnose.model.result import SCHEMA_VERSION, Input, Speedup

Outcome = Literal["faster", "slower", "unchanged", "inconclusive", "not_comparable"]


@dataclass(frozen=True, kw_only=True)
class RunSummary:
    inputs: tuple[Input, ...]
    options: dict[str, str]
    gpus: tuple[str, ...]
    bottleneck: str
    step_count: int | None
    time_ns: int
    items_per_step: float | None
    ledger_ns: dict[str, int]
    """Given the items in a step, the later run's times are scaled to the earlier run's items."""


@dataclass(frozen=True, kw_only=True)
class Change:
    name: str
    before_ns: int
    after_ns: int


@dataclass(frozen=True, kw_only=True)
class FindingChange:
    id: str
    title: str
    status: Literal["resolved", "remaining", "new", "not_checkable"]
    before_ns: int | None
    after_ns: int | None


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What the earlier run's report promised for the findings that have since shrunk."""

    findings: tuple[str, ...]
    speedup: Speedup
    removed_share: float
    """Of those findings' cost. The prediction was for the whole fix."""


@dataclass(frozen=True, kw_only=True, repr=False)
class ComparisonFields:
    """All that the JSON form holds. The public `Comparison` adds the views."""

    schema_version: int = SCHEMA_VERSION
    tool_version: str
    title: str | None
    ticket: str | None
    outcome: Outcome
    summary: str
    speedup: Speedup | None
    """With a 95% interval for step-to-step noise. Null when the runs are not comparable."""
    basis: Literal["step", "item", "window"]
    before: RunSummary
    after: RunSummary
    causes: tuple[Change, ...]
    kernels: tuple[Change, ...]
    findings: tuple[FindingChange, ...]
    prediction: Prediction | None
    caveats: tuple[str, ...]
