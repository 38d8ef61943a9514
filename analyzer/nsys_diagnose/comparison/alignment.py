"""Set two runs' loop trees side by side: which loop is which, and which level of one is which of the other."""

import math
from typing import NamedTuple

from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.model.program import LoopLevel
from nsys_diagnose.model.result import DiagnosisFields, Segment, Steps

TRIMMED_STEPS = 3  # the window leaves out up to this many, as warm-up and as the unfinished last
MIN_LEVEL_SHARE = 0.75  # of a step's launches; a level with fewer is only one part of the step's work
MAX_LAUNCH_RATIO = 2.5  # of like iterations; a rewrite may fuse or split kernels
AGREEMENT = 1.1  # a window's edges and a last, short batch move a count by up to this factor


class LoopTime(NamedTuple):
    """The timed steps of all of one loop's runs."""

    is_main: bool
    steps: int
    time_ns: int


def _analysed(run: DiagnosisFields) -> list[Segment]:
    """On the GPU that stands for the job. Empty unless the window is the whole workload."""
    if not run.steps or not run.program or run.options.get("window", "auto") != "auto":
        return []
    return [own for own in run.segments if own.device == run.steps.device and own.judged]


def loop_times(run: DiagnosisFields) -> list[LoopTime]:
    """Of the loops in the window, in order."""
    steps = run.steps
    if steps is None:
        return []
    first_ns = steps.series[0].start_ns if steps.series else None
    loops = [
        LoopTime(
            is_main=first_ns is not None and any(own.start_ns <= first_ns < own.end_ns for own in runs),
            steps=sum(own.step_count or 0 for own in runs),
            time_ns=sum((own.step_count or 0) * (own.step_ns or 0) for own in runs),
        )
        for runs in grouped((own.loop, own) for own in _analysed(run) if own.loop).values()
    ]
    is_plain = len(loops) == 1 and loops[0].steps == steps.count
    whole = [LoopTime(True, steps.count, steps.count * steps.mean_ns)]
    return loops if sum(loop.is_main for loop in loops) == 1 and not is_plain else whole


def step_count(run: DiagnosisFields) -> int:
    """The main loop's steps in the window. With no steps, the window is the step."""
    return next((loop.steps for loop in loop_times(run) if loop.is_main), 1)


def once_ns(run: DiagnosisFields) -> int:
    """The window's time in passes and pauses."""
    if not run.steps or all(own.loop for own in _analysed(run)):
        return 0
    window_ns = next(device.window_ns for device in run.devices if device.key == run.steps.device)
    return max(window_ns - sum(loop.time_ns for loop in loop_times(run)), 0)


def is_one_loop(run: DiagnosisFields) -> bool:
    return len(loop_times(run)) == 1 and not once_ns(run)


def loops_keep_pace(before: DiagnosisFields, after: DiagnosisFields) -> bool:
    """Whether the other loops make as many steps for each of the main loop's in both runs."""
    ours, theirs = ([loop.steps / step_count(run) for loop in loop_times(run)] for run in (before, after))
    return len(ours) == len(theirs) and all(
        _apart(*pair) <= math.log(AGREEMENT) for pair in zip(ours, theirs, strict=True)
    )


def time_for_a_step_ns(run: DiagnosisFields, like: DiagnosisFields, scale: float = 1) -> float:
    """The time that `run` takes for the workload of `like`, for each of that one's main steps.

    Each of its loops runs as many steps as its partner in `like` did. What has no partner is taken to happen once.
    `scale` of its main steps do the work of one of `like`'s.
    """
    ours, theirs, count = loop_times(run), loop_times(like), step_count(like)
    are_partners = [loop.is_main for loop in ours] == [loop.is_main for loop in theirs]
    total_ns: float = once_ns(run)
    for row, loop in enumerate(ours):
        steps = count * scale if loop.is_main else theirs[row].steps * scale if are_partners else loop.steps
        total_ns += loop.time_ns / loop.steps * steps
    return total_ns / count


def _whole_levels(steps: Steps) -> list[LoopLevel]:
    """The levels of which a step is simply a multiple, or a part."""
    levels = steps.tree.levels if steps.tree else ()
    launches = next((level.launches for level in levels if level.per_step == 1), 0)
    return [level for level in levels if level.launches * level.per_step >= MIN_LEVEL_SHARE * launches]


def _apart(one: float, other: float) -> float:
    return abs(math.log(one / other))


def level_ratio(before: DiagnosisFields, after: DiagnosisFields) -> float | None:
    """The work in a later step over an earlier one's, if both runs make as many like iterations of some level."""
    if not before.steps or not after.steps:
        return None
    counts, fits = (step_count(before), step_count(after)), []
    for ours in _whole_levels(before.steps):
        for theirs in _whole_levels(after.steps):
            (low, high), (least, most) = (
                (count * level.per_step, (count + TRIMMED_STEPS) * level.per_step)
                for count, level in zip(counts, (ours, theirs), strict=True)
            )
            unlike = _apart(ours.launches, theirs.launches)
            if low <= most * AGREEMENT and least <= high * AGREEMENT and unlike <= math.log(MAX_LAUNCH_RATIO):
                fits.append((ours.per_step != 1 or theirs.per_step != 1, unlike, theirs.per_step / ours.per_step))
    return min(fits)[2] if fits else None


def same_step_count(before: DiagnosisFields, after: DiagnosisFields) -> bool:
    return abs(step_count(before) - step_count(after)) <= TRIMMED_STEPS


def agree(one: float, other: float) -> bool:
    return max(one / other, other / one) <= AGREEMENT
