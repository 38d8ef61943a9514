"""The true segments of a composed run, from what the program meant by each GPU operation."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Literal

from sample_traces.simulator.recording import GRAPH, KERNEL, MEMCPY, Recording

Kind = Literal["setup", "warmup", "loop", "pass", "pause", "teardown"]


@dataclass(frozen=True)
class TrueSegment:
    """From its first GPU operation's start to its last one's end. A pause is the whole gap between its neighbours."""

    kind: Kind
    start_ns: int
    end_ns: int
    step_ns: float | None = None
    """A loop's mean time from one step's start to the next, stalls included. Bursts have `token_ns` instead."""
    step_count: int = 0
    """For bursts, the decode steps of all requests."""
    token_ns: float | None = None
    """The mean time from one decode step's start to the next, within a request."""
    request_count: int = 0


@dataclass(frozen=True)
class Mark:
    """A segment as the host knows it: by the numbers of its operations, in the order of launch."""

    kind: Kind
    first: int
    stop: int
    steps: tuple[int, ...] = ()
    """Each step's first operation."""
    requests: tuple[tuple[int, ...], ...] = ()
    """For each request, each decode step's first operation."""


def operation_times_ns(recording: Recording) -> list[tuple[int, int]]:
    """With one stream, the order in time is the order of launch."""
    rows = (row for table in (KERNEL, MEMCPY, GRAPH) for row in recording.rows.get(table, ()))
    return sorted((int(row["start"] or 0), int(row["end"] or 0)) for row in rows)


def true_segments(marks: list[Mark], recording: Recording) -> list[TrueSegment]:
    starts_ns, ends_ns = zip(*operation_times_ns(recording), strict=True)

    def mean_ns(*runs: tuple[int, ...]) -> float:
        return fmean(starts_ns[later] - starts_ns[earlier] for run in runs for earlier, later in pairwise(run))

    def segment(mark: Mark) -> TrueSegment:
        if mark.kind == "pause":
            return TrueSegment("pause", ends_ns[mark.first - 1], starts_ns[mark.first])
        start_ns, end_ns = starts_ns[mark.first], ends_ns[mark.stop - 1]
        if mark.requests:
            count = sum(map(len, mark.requests))
            return TrueSegment("loop", start_ns, end_ns, None, count, mean_ns(*mark.requests), len(mark.requests))
        step_ns = mean_ns(mark.steps) if mark.kind == "loop" else None
        return TrueSegment(mark.kind, start_ns, end_ns, step_ns, len(mark.steps))

    return [segment(mark) for mark in marks]
