"""What a rule is, what it reads, and what it hands back."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, Protocol, TypeVar

from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.lost_records import LostRecords
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import Change
from nsys_diagnose.model.options import Job
from nsys_diagnose.model.records import Record
from nsys_diagnose.model.result import Check, Confidence, DiagnosisFields, Fact, HotFrame, Instance, Status
from nsys_diagnose.model.trace import CaptureInfo
from nsys_diagnose.program.collectives import Collectives
from nsys_diagnose.program.description import Program
from nsys_diagnose.program.slow_steps import share_without
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.critical_path import CriticalPath
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.replay.predict import Replay

RuleNeeds = TypeVar("RuleNeeds", contravariant=True)
Section = partial[DiagnosisFields]
"""Some fields of the result, as `partial(DiagnosisFields, field=value)`, so that mypy checks their names and types."""

MIN_FINDING_SHARE = 0.01  # of the window; a smaller cost is within the noise between two runs
MAJORITY_SHARE = 0.5  # where a cost has two explanations, a finding gives that of the larger part
# In a cold pass, these are mostly what a first call costs.
START_UP_CAUSES = (Cause.INITIALIZATION, Cause.ALLOCATION, Cause.HOST_CODE)
MIN_STATED_DOUBT = 0.25  # on a scale from sure to even odds; with more, a report gives both readings
MIN_ACTION_SHARE = 0.15  # of a finding's cost; an action on less of it is a distraction
SUSPECT_HOST_SHARE = 0.05  # of the window; this much unnamed host time could be hiding another cause


class TraceNeeds(Protocol):
    """The values that come from below the topics, which any rule or section may read. Their protocols extend this."""

    window: Window
    timeline: Timeline
    capture: CaptureInfo
    activity: HostActivity
    lost: LostRecords
    job: Job
    program: Program
    collectives: Collectives
    replay: Replay | None
    critical_path: CriticalPath


class Variant(NamedTuple):
    """A smaller or another form of a finding's change, whose gain is given among its facts."""

    label: str
    fixes: tuple[Change, ...]
    basis: Basis = Basis.PREDICTED


@dataclass(frozen=True, kw_only=True)
class Recommendation:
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
    fixes: tuple[Change, ...] = ()
    """The change, as the replay makes it. With none, the finding has no gain."""
    assumption: str | None = None
    """What the gain takes the change to achieve."""
    basis: Basis = Basis.PREDICTED
    is_large: bool = False
    """Whether the change takes a rewrite or a redesign, rather than a setting or a few lines."""
    variants: tuple[Variant, ...] = ()
    counted_under: tuple[Cause, ...] = ()
    """The causes whose fix may deal with this too. If one does, the gain is that finding's."""
    other_reading: str | None = None
    """Where the evidence is nearly even: a sentence for the verdict, on what else this time could be."""
    is_the_limit: bool = False
    """Whether no other fix gains anything until this one is made. It then comes first, even with no gain to state."""
    grows_with_batch: bool = False
    """Whether large batches are what has this problem, so that a larger one is no way round it."""
    only_in: Mapping[int, Spans] | None = None
    """By GPU index: where the fix acts, if that is only in a part of its cause or of its kernels' launches."""
    instances: tuple[Instance, ...] = ()
    """Places to look that the ledger gives to another cause. They come before its own."""
    kernels: tuple[str, ...] = ()
    """The full names of the kernels that its facts list."""


@dataclass(frozen=True)
class Detection:
    """A recommendation with its cost and its worst instances, ready to be ranked."""

    id: str
    cause: Cause
    cost_ns: int
    recommendation: Recommendation
    instances: tuple[Instance, ...]
    explains: dict[Cause, int] = field(default_factory=dict)
    """For a root cause: the time that it takes from each entry of the ledger."""
    explanation: str = ""
    cost: TimeCost | None = None
    """Where the ledger has it."""

    @property
    def seen_speedup(self) -> float:
        """How much faster than the mean those steps are that lack this cost."""
        return 1 / share_without(self.cost.window, self.cost.causes) if self.cost and not self.explains else 1


@dataclass(frozen=True)
class NotCheckable:
    """Why a rule cannot say that all is well, and the `nsys profile` flag that would let it."""

    reason: str
    flag: str | None = None
    is_wanted: bool = True
    """Whether the trace gives cause enough to add the flag to the next capture."""


LOST_RECORDS = NotCheckable("Too many GPU records are missing.")
OPAQUE_GRAPHS = NotCheckable("What happens inside CUDA graphs was not recorded.", Record.GRAPH_NODES)


class RuleOutcome(NamedTuple):
    """How one rule ended, and what it found."""

    check: Check
    detection: Detection | None = None
    next_flag: str | None = None
    """The option that the next capture should add."""


@dataclass(frozen=True)
class Rule(ABC, Generic[RuleNeeds]):
    """`RuleNeeds` is a protocol that lists the run's values which the rule reads."""

    id: str
    name: str

    @abstractmethod
    def check(self, run: RuleNeeds) -> RuleOutcome:
        """Ends with `found`, `clear` or `unchecked`."""

    def _ended(self, status: Status, reason: str, cost_ns: int, flag: str | None = None) -> Check:
        return Check(
            id=self.id, name=self.name, status=status, reason=reason, capture_flag=flag and str(flag), cost_ns=cost_ns
        )

    def found(self, reason: str, detection: Detection) -> RuleOutcome:
        return RuleOutcome(self._ended("found", reason, detection.cost_ns), detection)

    def clear(self, reason: str, cost_ns: int) -> RuleOutcome:
        return RuleOutcome(self._ended("clear", reason, cost_ns))

    def unchecked(self, why: NotCheckable, cost_ns: int) -> RuleOutcome:
        check = self._ended("not_checkable", why.reason, cost_ns, why.flag)
        return RuleOutcome(check, next_flag=why.flag if why.is_wanted else None)
