"""A comparison, as frozen values. Times are for one step of one GPU or, with no steps, for the window."""

from dataclasses import dataclass
from typing import Literal

from nsys_diagnose.model.result import SCHEMA_VERSION, GateResult, Input
from nsys_diagnose.model.speedup import Speedup

Outcome = Literal["faster", "slower", "unchanged", "inconclusive", "not_comparable"]
Trend = Literal["gone", "mostly_gone", "reduced", "unchanged", "grown"]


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
    """Given the items in a step, or with matched work, the later run's are scaled to the earlier run's step."""


@dataclass(frozen=True, kw_only=True)
class Change:
    name: str
    before_ns: int
    after_ns: int
    is_noise: bool
    """Whether the difference is too small to tell from noise. The views leave such rows out."""


@dataclass(frozen=True, kw_only=True)
class FindingChange:
    id: str
    title: str
    status: Literal["resolved", "remaining", "new", "not_checkable"]
    """Resolved: no longer reported, and most of its cost has gone. One that only fell under the threshold remains."""
    before_ns: int | None
    after_ns: int | None
    """Null in a run that does not report it."""
    trend: Trend | None
    """What became of its cost. Null if that is not known."""
    unreported_ns: int | None
    """Its cost in the run that does not report it, if known."""
    removed_share: float | None
    """Of its earlier cost. Negative if that grew."""
    same_grids: bool
    """Whether it is about launch shapes that have not changed. Its trend is then never for the better."""
    later_title: str | None
    """The later run's advice, if it differs: once copies are pinned, what is left is to overlap them."""


@dataclass(frozen=True, kw_only=True)
class Measure:
    name: str
    ratio: float


@dataclass(frozen=True, kw_only=True)
class Work:
    """The amount of work in a later step, over that in an earlier one."""

    status: Literal["same", "doubtful", "matched", "different"]
    """Same: nothing says otherwise. Doubtful: something does, and steps were compared as they are. Matched: the later
    run's times were divided by `ratio`. Different: the runs were not compared."""
    ratio: float
    measures: tuple[Measure, ...]
    """The evidence for `ratio`."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One way in which the runs were set up differently."""

    name: str
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """What the earlier run's report promised for the findings that have since shrunk."""

    findings: tuple[str, ...]
    speedup: Speedup
    removed_share: float
    """Of those findings' cost. The prediction was for the whole fix."""


@dataclass(frozen=True, kw_only=True)
class CostChange:
    """What the same work costs in each run, at each one's own price."""

    currency: str
    unit: Literal["step", "window", "million_items", "million_tokens", "million_samples", "run"]
    """A step or a window is the earlier run's."""
    before: float
    after: float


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
    work: Work | None
    """Null if the items in a step were given, or if the steps could not be set against each other."""
    differences: tuple[Difference, ...]
    costs: tuple[CostChange, ...]
    """Empty unless both runs have a price, in one currency."""
    gate: GateResult | None = None
    """Null unless a limit on the regression was given."""
