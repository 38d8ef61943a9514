"""Gains that follow from the time that a change saves, for changes that the replay cannot make."""

from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.result import Speedup

MAX_RANGE_RATIO = 2  # a range whose top is further from its bottom says no more than a ceiling does
NOISE = 0.004  # two runs of one program differ by about this much
MAX_SAVED_SHARE = 0.999  # keeps a speed-up finite
DIGITS = 4


def estimated_speedup(window: Window, savings_ns: tuple[float, float, float], same_compute: bool = True) -> Speedup:
    """From the cautious, expected and hopeful saving, each summed over GPUs.

    With the `same_compute`, the busiest GPU's kernels still take their time.
    """
    busiest = window.worst_share(Cause.COMPUTE) * window.total_ns / max(window.working_ns, 1) if same_compute else 0
    most = min(max(1 - busiest, 0), MAX_SAVED_SHARE)
    low, expected, high = (
        1 / (1 - min(max(float(time_ns) / max(window.working_ns, 1), 0), most)) for time_ns in savings_ns
    )
    low, high = max(low * (1 - NOISE), 1), high * (1 + NOISE)
    if high > MAX_RANGE_RATIO * low:
        return Speedup(expected=round(high, DIGITS), low=1.0, high=round(high, DIGITS), method="ceiling")
    return Speedup(
        expected=round(expected, DIGITS), low=round(low, DIGITS), high=round(high, DIGITS), method="estimate"
    )
