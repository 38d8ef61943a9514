"""The periods in which GPUs that keep in step must each do their share: steps, or from one exchange to the next."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from nsys_diagnose.core.arrays import Ints, columns, nearest_rows
from nsys_diagnose.core.intervals import Span
from nsys_diagnose.core.once import once
from nsys_diagnose.findings.rule import TraceNeeds
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.contention.clock_throttling import throttled_ns
from nsys_diagnose.topics.parallelism.axes import axes
from nsys_diagnose.topics.parallelism.pipeline import pipeline_bubbles

MIN_UNEVEN_SHARE = 0.05  # of the compute; over periods this short, equal work differs by up to half of that


class Periods(NamedTuple):
    edges_ns: Ints
    own_edges_ns: Ints
    """For each GPU, its own edges that are nearest to those. A rank that starts late has no less to do."""
    compute_ns: Ints
    """For each GPU and period. What a fallen clock added is left out, since that has a remedy of its own."""
    are_inside_steps: bool = False

    @property
    def excess_ns(self) -> float:
        """What the busiest GPU of each period computes beyond the mean."""
        return float((self.compute_ns.max(axis=0) - self.compute_ns.mean(axis=0)).sum())


def _between(gpus: list[GpuWindow], edges_ns: Ints, candidates_ns: list[Ints]) -> Periods:
    own_edges_ns = np.array([own[nearest_rows(own, edges_ns)] for own in candidates_ns])
    rows = [
        np.diff(gpu.ledger.pieces[Reason.COMPUTE].covered_before(own_ns))
        * (1 - throttled_ns(gpu) / max(gpu.by_cause[Cause.COMPUTE], 1))
        for gpu, own_ns in zip(gpus, own_edges_ns, strict=True)
    ]
    # A period that some GPU's window lacks, or has twice, cannot be compared.
    shared = (2 * np.abs(np.diff(own_edges_ns) - np.diff(edges_ns)) < np.diff(edges_ns)).all(axis=0)
    return Periods(edges_ns, own_edges_ns, (np.array(rows) * shared).astype(np.int64))


def _steps(run: TraceNeeds) -> Periods:
    """Without loops, the time that all GPUs' windows cover is one step."""
    gpus, leader = run.window.gpus, run.window.leader
    if leader and all(gpu.step_count for gpu in gpus):
        return _between(gpus, leader.edges_ns, [gpu.edges_ns for gpu in gpus])
    edges_ns = np.array(reduce(Span.__and__, (gpu.span for gpu in gpus)))
    return _between(gpus, edges_ns, [edges_ns] * len(gpus))


def _meetings_ns(run: TraceNeeds, gpu: GpuWindow) -> Ints:
    """The ends of the window, and of the exchanges that stop this GPU's compute."""
    start_ns, end_ns = columns(run.collectives.on_gpu(gpu.index).exchanges.drop_nulls("last_gpu"), "start_ns", "end_ns")
    stops = gpu.pieces(Reason.COMPUTE).covered_between(start_ns, end_ns) == 0
    return np.union1d(end_ns[stops & (end_ns < gpu.span.end_ns)], gpu.span)


@once
def periods(run: TraceNeeds) -> Periods:
    """Steps, unless most of the imbalance evens out over a step, while the GPUs meet several times within it."""
    steps, gpus = _steps(run), run.window.gpus
    kinds = [axis.kind for axis in axes(run)]
    if "pipeline" in kinds or kinds[:1] == ["tensor"] or pipeline_bubbles(run):
        return steps  # stages take turns, and what differs within an evenly split layer is jitter
    meetings_ns = [_meetings_ns(run, gpu) for gpu in gpus]
    if min(map(len, meetings_ns)) <= 2 * len(steps.edges_ns) - 2:
        return steps
    inside = _between(gpus, min(meetings_ns, key=len), meetings_ns)
    least_ns = max(2 * steps.excess_ns, MIN_UNEVEN_SHARE * float(steps.compute_ns.mean(axis=0).sum()), 1)
    return inside._replace(are_inside_steps=True) if inside.excess_ns >= least_ns else steps
