"""Which fixes to make, and in which order. They are replayed together, since one can mask or free another."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations, permutations

from nsys_diagnose.findings.rule import Detection
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.figures import running_gain
from nsys_diagnose.model.fixes import WORTHWHILE, Change
from nsys_diagnose.model.result import PlanStep
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import DIGITS, Basis, ceiling, speedup_of, step_after_ns
from nsys_diagnose.replay.predict import Replay
from nsys_diagnose.replay.scenarios import OPTIMISTIC

PLAN_LENGTH = 3  # after three changes, a new profile says more than a prediction
MAX_CANDIDATES = 6  # every set of these is replayed: 41 runs
# A rewrite goes before a setting only if it earns twice as much, or four times where nothing predicts its gain.
LARGE_CHANGE_WEIGHT = {Basis.PREDICTED: 0.5, Basis.ASSUMED: 0.25, Basis.BOUNDED: 0.25}


def fixes_of(detections: Iterable[Detection]) -> tuple[Change, ...]:
    """In one order for each set, so that no set is replayed twice."""
    return tuple(fix for own in sorted(detections, key=lambda own: own.id) for fix in own.recommendation.fixes)


def added_gain(replay: Replay, made: Sequence[Detection], *more: Detection) -> float:
    return replay.time_left(fixes_of(made)) / replay.time_left(fixes_of([*made, *more]))


def _best_set(replay: Replay, candidates: Sequence[Detection]) -> Sequence[Detection]:
    """The set that gains most, less what each fix has to earn to be worth making."""
    sets = (chosen for size in range(PLAN_LENGTH + 1) for chosen in combinations(candidates, size))
    return max(sets, key=lambda chosen: added_gain(replay, (), *chosen) / WORTHWHILE ** len(chosen))


def _earned(replay: Replay, chosen: Sequence[Detection], own: Detection) -> float:
    """A fix's part of the joint gain: what it adds, over all orders of making them (its Shapley value)."""
    orders = [order[: [other.id for other in order].index(own.id)] for order in permutations(chosen)]
    earned = sum(math.log(added_gain(replay, before, own)) for before in orders) / len(orders)
    return round(earned * (LARGE_CHANGE_WEIGHT[own.recommendation.basis] if own.recommendation.is_large else 1), DIGITS)


def choose_plan(window: Window, replay: Replay, detections: Sequence[Detection]) -> list[Detection]:
    def promise(own: Detection) -> float:
        """A fix that gains nothing alone may be masked, and then its cost says more."""
        return max(1 - replay.time_left(own.recommendation.fixes), own.cost_ns / max(window.working_ns, 1) / 2)

    chosen = _best_set(replay, sorted(detections, key=promise, reverse=True)[:MAX_CANDIDATES])
    order = sorted(chosen, key=lambda own: (_earned(replay, chosen, own), added_gain(replay, (), own)), reverse=True)
    for place in range(1, len(order) - 1):  # faster kernels wait until the host lets them show
        made, (own, later) = order[:place], order[place : place + 2]
        if own.cause == Cause.COMPUTE and added_gain(replay, made, own) < WORTHWHILE <= added_gain(replay, made, later):
            order[place : place + 2] = later, own
    return order


def plan_steps(window: Window, replay: Replay, planned: Sequence[Detection]) -> list[PlanStep]:
    steps: list[PlanStep] = []
    for number, detection in enumerate(planned):
        made = planned[: number + 1]
        basis, seen = max(own.recommendation.basis for own in made), max(own.seen_speedup for own in made)
        speedup = speedup_of(replay, fixes_of(made), basis, seen)
        added = round(added_gain(replay, made[:-1], detection), DIGITS)
        if steps and speedup.method in ("ceiling", "what_if"):  # the fixes before may reach the top of their range
            before, after = (replay.time_left(fixes_of(own), OPTIMISTIC) for own in (made[:-1], made))
            top = min(steps[-1].speedup.high * before / after, 1 / replay.least_left(fixes_of(made)))
            top = round(max(speedup.high, steps[-1].speedup.high, top), DIGITS)
            speedup = ceiling(top) if speedup.method == "ceiling" else replace(speedup, high=top)
        step_ns = step_after_ns(window, speedup)
        so_far, expected_step_ns = running_gain([*(step.added for step in steps), added], speedup, step_ns)
        steps.append(
            PlanStep(
                finding=detection.id,
                speedup=speedup,
                added=added,
                expected_so_far=so_far,
                step_ns=step_ns,
                expected_step_ns=expected_step_ns,
                next_bottleneck=replay.bottleneck_after(fixes_of(made)).value,
                next_path=replay.path_after(fixes_of(made)),
            )
        )
    return steps
