"""A sample of a run that does not fit in memory: what was chosen, and how its joined time maps to the trace's."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Ints
from nsys_diagnose.core.intervals import Span, Spans


class GpuSurvey(NamedTuple):
    """All the work of one GPU, from a pass over every row."""

    key: str
    extent: Span
    busy_before_ns: Ints
    """At each of the survey's `edges_ns`."""
    totals: pl.DataFrame
    """For each name of an operation: name, kind (an OpKind), count, total_ns and size_bytes."""


@dataclass(frozen=True)
class Survey:
    gpus: tuple[GpuSurvey, ...]
    edges_ns: Ints
    """Of cells with equally many operations, over all GPUs."""
    gaps: Spans
    """The longest in which no GPU works, each tagged with its cell."""

    def busy_ns(self, gpu: GpuSurvey, span: Span) -> float:
        """Exact, but for the cell at each end."""
        origin_ns = int(self.edges_ns[0])  # times since 1970 are too long for a float
        before_ns = np.interp([time_ns - origin_ns for time_ns in span], self.edges_ns - origin_ns, gpu.busy_before_ns)
        return float(before_ns[1] - before_ns[0])


class Cut(NamedTuple):
    """A launch: when the host makes it, and when the GPU begins it."""

    host_ns: int
    gpu_ns: int


class Edge(NamedTuple):
    """Where a stretch should end or begin, and the host time within which that may move to fit the next one."""

    cut: Cut
    slack: Span


@dataclass(frozen=True)
class SamplePlan:
    survey: Survey
    on_host: Spans
    on_gpu: Spans
    """The times that are read: when the stretches' work is launched, and when it runs."""
    seams: tuple[tuple[Edge, Edge], ...]
    """The end of each stretch but the last, and the beginning of the next."""
    cut_idle: Spans
    """The middles of long and rare idle gaps, which are left out so that each counts no more than in the whole run."""


class Axis(NamedTuple):
    """Takes joined times back to the trace's."""

    from_ns: Ints
    """The joined time at which each part begins."""
    shifts_ns: Ints
    """What was added to its times."""

    def parts(self, times_ns: Ints) -> Ints:
        return np.maximum(np.searchsorted(self.from_ns, times_ns, "right") - 1, 0)

    def recorded(self, times_ns: Ints) -> Ints:
        recorded_ns: Ints = times_ns - self.shifts_ns[self.parts(times_ns)]
        return recorded_ns

    def at(self, time_ns: int) -> int:
        return int(self.recorded(np.array([time_ns]))[0])

    def span(self, span: Span) -> Span:
        return Span(self.at(span.start_ns), self.at(span.end_ns))


@dataclass(frozen=True)
class JoinedSample:
    plan: SamplePlan
    kept: Spans
    """The parts of the GPUs' time that were joined. Each is tagged with its stretch."""
    host: Axis
    device: Axis
    """At a seam the GPU still works on what was launched before it, so its parts begin later than the host's."""
    seams_ns: Ints
    """In joined time, the host's and the GPU's."""

    def meets_a_seam(self, span: Span) -> bool:
        """Whether a joined span is made of two stretches, and so never happened."""
        return bool(((self.seams_ns > span.start_ns) & (self.seams_ns <= span.end_ns)).any())

    def joined_ns(self, time_ns: int) -> int:
        """A time between two parts goes to their seam."""
        time_ns = min(max(time_ns, int(self.kept.start_ns[0])), int(self.kept.end_ns[-1]))
        part = int(np.searchsorted(self.kept.end_ns, time_ns))
        return max(time_ns, int(self.kept.start_ns[part])) + int(self.device.shifts_ns[part])
