"""Turn the replay's times into a speed-up with a range."""

import math
from enum import IntEnum, auto

from nsys_diagnose.model.fixes import Change, Fix, Rescale
from nsys_diagnose.model.speedup import Method, Speedup
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.predict import Replay
from nsys_diagnose.replay.scenarios import Scenario

# How far a real rerun is from the prediction, as the logarithm of their ratio over the share of the time that the fix
# was to save. `python -m benchmarks.pairs` fits it to real runs before and after a fix.
FIX_ERROR = 0.4
FACTOR_ERROR = 0.05  # the same for a change whose factor is given, so that only the replay itself can err
RUN_NOISE = 0.01  # two runs of one program differ by about this much, so no range is narrower
MAX_RANGE_RATIO = 2  # a range whose top is further from its bottom says no more than a ceiling does
DIGITS = 4  # decimals kept; finer than any prediction is good to


class Basis(IntEnum):
    """What is known of how well a change will work. Several changes together have the weakest basis of any."""

    PREDICTED = auto()  # the trace shows what goes
    ASSUMED = auto()  # it does not, and the change has a factor for the sake of argument
    BOUNDED = auto()  # it shows only the most that can go


def _rounded(expected: float, low: float, high: float, method: Method) -> Speedup:
    return Speedup(expected=round(expected, DIGITS), low=round(low, DIGITS), high=round(high, DIGITS), method=method)


def ceiling(most: float) -> Speedup:
    return _rounded(most, 1.0, most, "ceiling")


def _widened(expected: float, low: float, high: float, width: float, bound: float) -> tuple[float, float]:
    """The scenarios' range with the errors around it, as far as that leaves it a usable range."""
    bottom, top = min(low, expected / math.exp(width)), min(max(high, expected * math.exp(width)), max(bound, expected))
    if high > MAX_RANGE_RATIO * low or top <= MAX_RANGE_RATIO * bottom:
        return bottom, top
    centred = min(expected / math.sqrt(MAX_RANGE_RATIO), top / MAX_RANGE_RATIO)
    bottom = min(max(centred, bottom, min(high, top) / MAX_RANGE_RATIO), low)
    bottom = math.ceil(bottom * 10**DIGITS) / 10**DIGITS  # so that rounding keeps the ratio
    return bottom, min(top, MAX_RANGE_RATIO * bottom)


def _factor(change: Change) -> float:
    """How many times faster it makes something. A projection may as well make it slower."""
    return change.factor if isinstance(change, Fix) else 0 if isinstance(change, Rescale) else math.inf


def speedup_range(replay: Replay, fixes: tuple[Change, ...], made: tuple[Change, ...] = ()) -> Speedup:
    """However wide it is. It is what `fixes` add to the changes that are `made` already."""
    before = [replay.time_left(made, scenario) if made else 1 for scenario in Scenario]
    gains = [before[scenario.row] / replay.time_left((*made, *fixes), scenario) for scenario in Scenario]
    factors = list(map(_factor, fixes))
    if only_removes := min(factors) >= 1:
        gains = [max(gain, 1) for gain in gains]
    expected, error = gains[1], FACTOR_ERROR if max(factors) < math.inf else FIX_ERROR
    width = (error + abs(replay.error) + max(replay.carried_share, 0) / 2) * min(abs(1 - 1 / expected), 1) + RUN_NOISE
    bound = math.inf if made else 1 / replay.least_left(fixes)
    low, high = _widened(expected, min(gains), max(gains), width, bound)
    low = max(low, 1 - RUN_NOISE) if only_removes else low
    most = fixes[0].most_speedup if len(fixes) == 1 and isinstance(fixes[0], Rescale) else math.inf
    return _rounded(min(expected, most), min(low, most), min(high, most), "replay" if replay.trusted else "estimate")


def speedup_of(replay: Replay, fixes: tuple[Change, ...], basis: Basis, seen: float = 1) -> Speedup:
    """As a report states it. No ceiling is below `seen`, the gain of the run's own steps that lack the problem."""
    if basis == Basis.PREDICTED:
        speedup = speedup_range(replay, fixes)
        # Launches that have no record cost the replay's host nothing, but may have taken their share of its time.
        host_may_limit = speedup.low * replay.window.unlaunched_share > 1
        return ceiling(speedup.high) if host_may_limit or speedup.high > MAX_RANGE_RATIO * speedup.low else speedup
    _, expected, most = (max(1 / replay.time_left(fixes, scenario), 1) for scenario in Scenario)
    most = max(most, expected, seen)
    return ceiling(most) if basis == Basis.BOUNDED else _rounded(expected, 1, most, "what_if")


def step_after_ns(window: Window, speedup: Speedup) -> int | None:
    return round(window.step_ns * window.working_ns / window.total_ns / speedup.expected) if window.step_ns else None
