"""Estimate how far a GPU's clock is from the host's, from what must happen in order."""

from dataclasses import dataclass

import numpy as np

from nsys_diagnose.core.arrays import Ints
from nsys_diagnose.core.units import US

NOTABLE_OFFSET_NS = 100 * US  # below this, an offset moves no gap from one cause to another that matters
OUTLIER_SHARE = 0.001  # a few rows with stray times must not move a whole device's clock
FASTEST_START_NS = 3 * US  # from the start of a launch call to the start of its kernel, at best


@dataclass(frozen=True)
class ClockFit:
    offset_ns: int = 0
    """How far the GPU's clock is ahead of the host's."""
    misfit_ns: int = 0
    """The disagreement that no constant offset removes."""


def _lowest(values_ns: Ints) -> int:
    rank = int(len(values_ns) * OUTLIER_SHARE)
    return int(np.partition(values_ns, rank)[rank])


def fit_clock(start_lags_ns: Ints, return_lags_ns: Ints) -> ClockFit:
    """On one clock, neither kind of lag is negative.

    `start_lags_ns` run from launch calls to their operations' starts, and bound the offset from above.
    `return_lags_ns` run from operations' ends to the return of calls that waited, and bound it from below.
    """
    if not len(start_lags_ns):
        return ClockFit()
    most_ns = _lowest(start_lags_ns)
    least_ns = -_lowest(return_lags_ns) if len(return_lags_ns) else None
    if least_ns is not None and least_ns > most_ns:
        return ClockFit(most_ns, least_ns - most_ns)
    if most_ns < 0:
        offset_ns = most_ns - FASTEST_START_NS
        return ClockFit(offset_ns if least_ns is None else max(offset_ns, least_ns))
    if least_ns is not None and least_ns > 0:
        return ClockFit(min(least_ns + FASTEST_START_NS, most_ns))
    return ClockFit()
