"""The event-level data that a diagnosis carries for its timeline and its frames. It is not part of the JSON form."""

from dataclasses import dataclass
from typing import NamedTuple

from nsys_diagnose.core.arrays import Ints
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.model.causes import Cause, Reason


class Event(NamedTuple):
    start_ns: int
    end_ns: int
    style: str
    """A cause, or one of call, blocked, os, nvtx and many."""
    text: str


@dataclass(frozen=True)
class Lane:
    name: str
    events: list[Event]
    note: str | None = None
    """How the lane was reduced, if it was."""


@dataclass(frozen=True)
class Excerpt:
    id: str
    title: str
    span: Span
    shift_ns: int
    """Take this from its times to get those of the GPU's own file."""
    marked: Span | None
    edges_ns: list[int]
    shares: dict[str, list[float]]
    """By cause, its share of each bin between `edges_ns`."""
    lanes: list[Lane]
    metrics: dict[str, list[float | None]]
    """Sampled GPU metrics by name: the mean in each bin, or None where it has no sample."""


@dataclass(frozen=True)
class StepLedgers:
    """The steady steps of the GPU that stands for the job. Each array has one value a step."""

    first: int
    """The number of the first of them. The loop's own first step is number 0."""
    start_ns: Ints
    duration_ns: Ints
    times_ns: dict[Cause, Ints]


@dataclass(frozen=True)
class Detail:
    excerpts: list[Excerpt]
    """In order of importance, since a report that grows too large drops them from the end."""
    gaps: list[tuple[str, Reason, Spans]]
    """By device key."""
    steps: StepLedgers | None


def evidence_id(finding_id: str, number: int) -> str:
    return f"{finding_id}-{number}"
