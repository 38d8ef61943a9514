"""The lasting changes in a series of times.

It is optimal partitioning (Jackson et al., 2005). Libraries have it too, but bring SciPy for these few lines, and
leave the noise, the outliers and the penalty to their caller.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nsys_diagnose.core.arrays import Floats

MIN_LASTING_RUNS = 3  # on each side; one or two odd runs are a bad night
MIN_CHANGE = 0.04  # as a logarithm; a smaller one is not worth a search, however steady the runs
MIN_NOISE = 0.01  # two runs of one program differ by about this much
PENALTY = 9  # for each change, in variances. `python -m benchmarks.trends` gives the hits and the false alarms
OUTLIER_SIGMAS = 3.5
_MEDIAN_TO_SIGMA = 1 / 0.6745  # of a normal distribution's absolute values


class Shift(NamedTuple):
    before: slice
    after: slice
    """The runs at each level."""
    ratio: float


def _noise(values: Floats) -> float:
    """From neighbours' differences, without the few that are changes or outliers."""
    steps = np.abs(np.diff(values)) / np.sqrt(2)
    rough = max(float(np.median(steps)) * _MEDIAN_TO_SIGMA, MIN_NOISE)
    return max(float(np.sqrt(np.mean(steps[steps <= OUTLIER_SIGMAS * rough] ** 2))), MIN_NOISE)


def _without_outliers(values: Floats, noise: float) -> Floats:
    """A median keeps the edge of a lasting change, and passes over shorter ones."""
    width = 2 * MIN_LASTING_RUNS - 1
    medians = np.median(np.lib.stride_tricks.sliding_window_view(values, width), axis=1)
    usual = np.pad(medians, width // 2, mode="edge")
    return np.where(np.abs(values - usual) > OUTLIER_SIGMAS * noise, usual, values)


def _edges(values: Floats, penalty: float) -> list[int]:
    count, (sums, squares) = len(values), (np.append(0, np.cumsum(own)) for own in (values, values**2))
    best, starts = np.append(0.0, np.full(count, np.inf)), np.zeros(count + 1, dtype=np.int64)
    for end in range(MIN_LASTING_RUNS, count + 1):
        start = np.arange(end - MIN_LASTING_RUNS + 1)
        costs = best[start] + squares[end] - squares[start] - (sums[end] - sums[start]) ** 2 / (end - start) + penalty
        best[end], starts[end] = costs.min(), costs.argmin()
    edges = [count]
    while edges[-1]:
        edges.append(int(starts[edges[-1]]))
    return edges[::-1]


def lasting_changes(times_ns: Sequence[float]) -> list[Shift]:
    if len(times_ns) < 2 * MIN_LASTING_RUNS:
        return []
    values = np.log(np.array(times_ns) / times_ns[0])
    noise = _noise(values)
    values = _without_outliers(values, noise)
    levels = [slice(*pair) for pair in pairwise(_edges(values, PENALTY * noise**2))]
    sizes = ((one, other, float(values[other].mean() - values[one].mean())) for one, other in pairwise(levels))
    return [Shift(one, other, float(np.exp(size))) for one, other, size in sizes if abs(size) >= MIN_CHANGE]
