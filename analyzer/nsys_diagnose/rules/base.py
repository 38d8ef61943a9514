"""What a rule is, and what it hands back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from nsys_diagnose.causes import Cause
from nsys_diagnose.fixes import Fix
from nsys_diagnose.result import Confidence, Fact, HotFrame, Instance
from nsys_diagnose.study import PLAIN_CUDA, Study

MIN_FINDING_SHARE = 0.01  # of the window; a smaller cost is within the noise between two runs
MOSTLY = 0.5  # where a cost has two stories, a finding tells that of the larger part

Advice = Mapping[str, tuple[str, ...]]
"""Actions by framework. Plain CUDA's serve for a framework that has none of its own."""


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A finding before its gain is predicted and its instances are looked up."""

    title: str
    seen: str
    why: str
    actions: tuple[str, ...]
    """Code goes in backticks. Names from the trace never go here, since they must stay plain text."""
    confirm: str
    confidence: Confidence = "measured"
    facts: tuple[Fact | None, ...] = ()
    """None stands for a fact that this trace does not show."""
    frames: tuple[HotFrame, ...] = ()
    fixes: tuple[Fix, ...] = ()
    removable: float = 1.0
    """With no `fixes`, the share of the cost that the change could take away."""
    assumption: str | None = None
    """What the gain assumes. With no `fixes` the gain is a ceiling; with no assumption there is none."""


@dataclass(frozen=True)
class Found:
    id: str
    cause: Cause
    cost_ns: int
    draft: Draft
    instances: tuple[Instance, ...]


@dataclass(frozen=True)
class Blind:
    """Why a rule cannot say that all is well, and the `nsys profile` flag that would let it."""

    reason: str
    flag: str


@dataclass(frozen=True)
class Rule:
    id: str
    name: str
    cause: Cause
    draft: Callable[[Study], Draft]
    """Called when the cause takes at least MIN_FINDING_SHARE of the window, or holds up one rank."""
    blind: Callable[[Study], Blind | None] = lambda study: None
    """Called otherwise."""
    remark: Callable[[Study], str | None] = lambda study: None
    """For a clear result: what looks like this problem in the trace, and is not."""
    inside_kernels_ns: Callable[[Study], int] = lambda study: 0
    """A further cost, which the ledger counts as compute."""


def needs_calls(study: Study) -> Blind | None:
    return Blind("The trace has no CUDA API calls.", "--trace=cuda") if study.trace.calls.is_empty() else None


def in_framework(study: Study, advice: Advice) -> tuple[str, ...]:
    return advice.get(study.framework, advice[PLAIN_CUDA])


def fact(label: str, value: str | None) -> Fact | None:
    return Fact(label=label, value=value) if value else None
