"""The steps that are slower than the rest: one by one, or at a regular interval, or more and more."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from nsys_diagnose.core.arrays import Ints, groups
from nsys_diagnose.core.once import once
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.detail import StepLedgers
from nsys_diagnose.program.window import Window

SLOW_RATIO = 1.3  # a step this much over the usual one has met something
USUAL_QUANTILE = 0.25  # with two loader workers every other step is slow, so the median would be no baseline
OUTLIER_RATIO = 2  # over the median, for a slow step that stands alone
MIN_EXCESS_SHARE = 0.005  # of all steps' time; smaller excesses are jitter
MIN_RECURRENCES = 3  # any two slow steps are some interval apart
PERIODIC_SHARE = 0.65  # of the excess must recur at the interval, and of the steps at it must be slow
MIN_LIKE_EXCESS = 0.1  # of the others at that interval; a step with less is on the beat by chance
MAX_STRAY_RATIO = 1.25  # of all slow steps to those on the beat, if the others are there by chance
MAX_PERIODS = 65  # intervals tried, besides the commonest distances; loaders rarely have more workers
MIN_NAMED_EXCESS = 0.02  # of the median step; the slowest of steps that are closer than this has no one cause
MIN_DRIFT, MIN_DRIFT_STEPS = 0.05, 12  # of a step, from the first quarter to the last; and three steps for each
MAX_CLEAN_SHARE, SAME_WORK_SHARE = 0.1, 0.95  # of the mean step's loss, and of its compute
MAX_KNOCK_ON = 2
MAX_OUTLIERS = 5  # named one by one; the chart shows the rest


class SlowGroup(NamedTuple):
    rows: Ints
    cause: Cause
    """The one that grew most."""
    every: int | None
    excess_ns: int
    """Over as many usual steps."""


def _recurring(steps: Ints, excess_ns: Ints, step_count: int) -> tuple[int, Ints] | None:
    """The longest interval at which slow steps recur, and the steps that keep to it."""
    distances, counts = np.unique(np.diff(steps), return_counts=True)
    candidates = {*distances[np.argsort(-counts, kind="stable")[:MAX_PERIODS]].tolist(), *range(2, MAX_PERIODS)} - {1}
    for every in sorted(candidates, reverse=True):
        sums_ns = np.bincount(steps % every, excess_ns)
        in_time = steps % every == np.argmax(sums_ns)
        on_beat = steps[in_time & (excess_ns >= MIN_LIKE_EXCESS * np.median(excess_ns[in_time]))]
        recurs = len(on_beat) >= max(MIN_RECURRENCES, PERIODIC_SHARE * (step_count // every))
        if recurs and sums_ns.max() >= PERIODIC_SHARE * sums_ns.sum():
            # A rhythm that slips leaves many like steps off its beat, and they belong to it.
            alike = steps[excess_ns >= MIN_LIKE_EXCESS * np.median(excess_ns[in_time])]
            return every, alike if len(alike) > MAX_STRAY_RATIO * len(on_beat) else on_beat
    return None


def find_slow_steps(steps: StepLedgers) -> list[SlowGroup]:
    length_ns, causes = steps.duration_ns, list(steps.times_ns)
    usual_ns = np.quantile(length_ns, USUAL_QUANTILE)
    is_slow = length_ns > SLOW_RATIO * usual_ns
    table_ns = np.array(list(steps.times_ns.values()))
    extra_ns = table_ns[:, is_slow] - np.median(table_ns[:, ~is_slow], axis=1, keepdims=True)
    slow, periodic, alone = np.flatnonzero(is_slow), [], []
    for index, rows in groups(np.argmax(extra_ns, axis=0)):
        if recurring := _recurring(slow[rows], (length_ns[slow[rows]] - usual_ns).astype(np.int64), len(length_ns)):
            periodic.append((recurring[1], causes[index], recurring[0]))
        else:
            outliers = slow[rows][length_ns[slow[rows]] > OUTLIER_RATIO * np.median(length_ns)]
            alone += [(step, causes[index]) for step in outliers]
    alone.sort(key=lambda item: (-length_ns[item[0]], item[0]))
    typical_ns = np.median(length_ns[~is_slow])
    found = [*periodic, *((np.array([step]), cause, None) for step, cause in alone[:MAX_OUTLIERS])]
    candidates = [
        SlowGroup(own, cause, every, int(length_ns[own].sum() - typical_ns * len(own))) for own, cause, every in found
    ]
    return [group for group in candidates if group.excess_ns >= MIN_EXCESS_SHARE * length_ns.sum()]


def _grown_most(steps: StepLedgers, rows: Ints, others: Ints) -> Cause:
    return max(
        steps.times_ns, key=lambda own: np.median(steps.times_ns[own][rows]) - np.median(steps.times_ns[own][others])
    )


def slowest_step(steps: StepLedgers) -> SlowGroup | None:
    """With its excess over the median step. None if the steps are too few, or too alike, for one to stand out."""
    length_ns, row = steps.duration_ns, np.argmax(steps.duration_ns, keepdims=True)
    excess_ns = round(length_ns[row[0]] - np.median(length_ns))
    if len(length_ns) < MIN_RECURRENCES or excess_ns < MIN_NAMED_EXCESS * np.median(length_ns):
        return None
    return SlowGroup(row, _grown_most(steps, row, np.arange(len(length_ns))), None, excess_ns)


def find_drift(steps: StepLedgers) -> tuple[Ints, Ints, Cause] | None:
    """The first and the last quarter of the steps, and the cause that changed most, if they go one way throughout."""
    if len(steps.duration_ns) < MIN_DRIFT_STEPS:
        return None
    quarters = np.array_split(np.arange(len(steps.duration_ns)), 4)
    low, middle, high = np.array([np.quantile(steps.duration_ns[rows], [0.25, 0.5, 0.75]) for rows in quarters]).T
    change, rises = middle[-1] - middle[0], np.diff(middle) * np.sign(middle[-1] - middle[0])
    is_apart = low[-1] > high[0] or high[-1] < low[0]
    if not is_apart or abs(change) < MIN_DRIFT * middle[0] or rises.min() < -abs(change) / len(quarters):
        return None
    early, late = quarters[0], quarters[-1]
    return early, late, _grown_most(steps, late, early) if change > 0 else _grown_most(steps, early, late)


def share_without(window: Window, causes: Collection[Cause]) -> float:
    """The time of the steps that have next to none of these causes, and as much compute, over that of all."""
    if window.stretches or len(window.gpus) > 1 or (steps := step_ledgers(window)) is None:
        return 1
    lost_ns, compute_ns = np.sum([steps.times_ns[own] for own in causes], axis=0), steps.times_ns[Cause.COMPUTE]
    clean = (lost_ns < MAX_CLEAN_SHARE * lost_ns.mean()) & (compute_ns >= SAME_WORK_SHARE * compute_ns.mean())
    if clean.sum() < MIN_RECURRENCES:
        return 1
    mean_ns = steps.duration_ns.mean()
    saved_ns = mean_ns - np.quantile(steps.duration_ns[clean], USUAL_QUANTILE)
    # Steps that are faster by far more than these causes lack another problem too.
    return 1 - float(saved_ns / mean_ns) if 0 < saved_ns <= MAX_KNOCK_ON * lost_ns.mean() else 1


@once
def step_ledgers(window: Window) -> StepLedgers | None:
    if (gpu := window.leader) is None or gpu.loop is None:
        return None
    return StepLedgers(gpu.first_step, gpu.edges_ns[:-1], np.diff(gpu.edges_ns), gpu.ledger.between(gpu.edges_ns))
