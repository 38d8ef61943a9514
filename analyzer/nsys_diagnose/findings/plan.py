"""The order in which to make the fixes. They are replayed together, since one can mask another or make it pointless."""

import math
from collections.abc import Iterable
from itertools import combinations

from nsys_diagnose.analysis.replay.predict import Replay
from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.findings.rules.base import Detection
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import WORTHWHILE, Fix
from nsys_diagnose.model.result import PlanStep, Speedup

PLAN_LENGTH = 3  # after three changes, a new profile says more than a prediction
PAIRED = 3  # the costliest findings, which are also tried two at a time
SMALL_GAIN = 1.1  # with no single fix better than this, two may be hiding each other
DIGITS = 4  # decimals kept; finer than any prediction is good to


def replayed_speedup(replay: Replay, fixes: tuple[Fix, ...]) -> Speedup:
    prediction = replay.predict(fixes)
    expected, low, high = (round(value, DIGITS) for value in (prediction.expected, prediction.low, prediction.high))
    return Speedup(expected=expected, low=low, high=high, method="replay")


def step_after_ns(window: Window, speedup: Speedup) -> int | None:
    return round(window.step_ns * window.working_ns / window.total_ns / speedup.expected) if window.step_ns else None


def fixes_of(detections: Iterable[Detection]) -> tuple[Fix, ...]:
    return tuple(fix for detection in detections for fix in detection.draft.fixes)


def _next_changes(window: Window, replay: Replay, made: list[Detection], others: list[Detection]) -> list[Detection]:
    """The fix that shortens the critical path most, or two that do so only together. `others` are by cost."""
    before = replay.time_left(fixes_of(made))

    def added(*detections: Detection) -> float:
        return before / replay.time_left(fixes_of([*made, *detections]))

    best, best_gain = [], WORTHWHILE
    for detection in others:
        # Faster kernels save no more than their own time, so most need no replay.
        hopeless = detection.cause == Cause.COMPUTE and detection.cost_ns / window.working_ns < before * (
            1 - 1 / best_gain
        )
        if not hopeless and (gain := added(detection)) >= best_gain:
            best, best_gain = [detection], gain
    if best_gain < SMALL_GAIN and len(made) + 2 <= PLAN_LENGTH:
        idle = [detection for detection in others if detection.cause != Cause.COMPUTE]
        for pair in combinations(idle[:PAIRED], 2):
            if (gain := math.sqrt(added(*pair))) > best_gain:
                best, best_gain = sorted(pair, key=lambda detection: added(detection) < WORTHWHILE), gain
    return best


def make_plan(window: Window, replay: Replay, detections: list[Detection]) -> tuple[list[PlanStep], tuple[Fix, ...]]:
    made: list[Detection] = []
    others = sorted(detections, key=lambda detection: -detection.cost_ns)
    while len(made) < PLAN_LENGTH and (changes := _next_changes(window, replay, made, others)):
        made += changes
        others = [detection for detection in others if all(detection is not change for change in changes)]
    steps = []
    for number, detection in enumerate(made):
        before, fixes = fixes_of(made[:number]), fixes_of(made[: number + 1])
        speedup = replayed_speedup(replay, fixes)
        steps.append(
            PlanStep(
                finding=detection.id,
                speedup=speedup,
                added=round(replay.time_left(before) / replay.time_left(fixes), DIGITS),
                step_ns=step_after_ns(window, speedup),
                next_bottleneck=replay.bottleneck_after(fixes).value,
            )
        )
    return steps, fixes_of(made)
