"""The event-level data that a diagnosis carries for its timeline and its frames. It is not part of the JSON form."""

from dataclasses import dataclass
from typing import NamedTuple

from nsys_diagnose.arrays import Ints
from nsys_diagnose.causes import Reason
from nsys_diagnose.timeline.intervals import Span, Spans
from nsys_diagnose.timeline.ledger import Ledger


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
class Detail:
    excerpts: list[Excerpt]
    gaps: list[tuple[str, Reason, Spans]]
    """By device key."""
    leader: tuple[Ledger, Ints] | None
    """The ledger of the GPU whose steps stand for the job's, and those steps' edges."""


def evidence_id(finding_id: str, number: int) -> str:
    return f"{finding_id}-{number}"
