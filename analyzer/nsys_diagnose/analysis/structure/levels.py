"""Which of a sequence's nested repeats is the step: the level at which the host hands over. Layers are not steps."""

import math
from collections import Counter

import numpy as np
import polars as pl

from nsys_diagnose.analysis.structure.repeats import FEW, MAX_TRIES, MIN_REPEATS, MIN_SIMILARITY, NEARLY_ALL, Repeat
from nsys_diagnose.analysis.structure.sequence import LaunchSequence, Role, fingerprints, sums_between
from nsys_diagnose.core.arrays import column, groups
from nsys_diagnose.core.intervals import Span
from nsys_diagnose.model import catalogue

MOST = 0.75  # of a loop; an inner repeat that makes up less is one part of the step, not the step


def _hands_over(sequence: LaunchSequence, repeat: Repeat) -> bool:
    """Whether the host copies, waits or launches a graph in nearly every iteration."""
    return bool((sums_between(sequence.hands_over, repeat.firsts, repeat.ends) > 0).mean() >= NEARLY_ALL)


def trains(iteration: LaunchSequence) -> bool:
    return iteration.count(Role.OPTIMIZER) > 0 and iteration.count(Role.MATRIX | Role.GRAPH) > 0


def has_layers(iteration: LaunchSequence) -> bool:
    """Whether it is a whole model: a graph, or several launches around a matrix kernel that repeat back to back."""
    if iteration.count(Role.GRAPH):
        return True
    shapes, matrix = iteration.shapes, np.flatnonzero(iteration.are(Role.MATRIX))
    lags = Counter(lag for _, rows in groups(shapes[matrix]) for lag in np.diff(matrix[rows]).tolist())
    for lag, _ in lags.most_common(MAX_TRIES):
        edges = np.flatnonzero(np.diff(np.concatenate([[False], shapes[lag:] == shapes[:-lag], [False]])))
        first, end = edges.reshape(-1, 2)[np.argmax(np.diff(edges)[::2])]
        layers = iteration[first : end + lag]
        repeats = end - first >= lag and len(layers) >= (1 - MOST) * len(iteration)
        if repeats and layers.count(Role.MATRIX) and len(set(layers.shapes.tolist())) > 1:
            return True
    return False


def _is_step_of(sequence: LaunchSequence, inner: Repeat, outer: Repeat) -> bool:
    """Whether `inner` is the step, and `outer` only a group of steps: an epoch, a request, a timing run."""
    step, group = sequence[inner.typical], sequence[outer.typical]
    count = int(np.diff(np.searchsorted(inner.firsts, [outer.typical.start, outer.typical.stop]))[0])
    share = inner.overlap(outer) / outer.covered

    def besides(role: Role) -> int:
        return group.count(role) - count * step.count(role)

    if trains(group):  # with gradient accumulation, the step is the optimizer's
        return trains(step) and besides(Role.OPTIMIZER) >= 0
    if not _hands_over(sequence, inner):
        if besides(Role.SUBSTANTIAL) or not 0 <= besides(Role.KERNEL) <= FEW or share < MOST:
            return False
        # The group is nothing but this repeat. A benchmark syncs once in many steps, and has few such groups.
        many_steps = len(set(step.shapes.tolist())) > 1 and count > max(len(outer.firsts), FEW)
        return not _hands_over(sequence, outer) or has_layers(step) or many_steps
    fed_from_outside = group.uploaded_bytes > 0 and step.uploaded_bytes == 0
    if step.count(Role.MATRIX | Role.GRAPH) and (besides(Role.SUBSTANTIAL) > 0 or fed_from_outside):
        # A prefill is about as long as the model; a model's head is far shorter than its layers.
        return has_layers(step) and besides(Role.KERNEL) not in range(
            1, math.ceil(MIN_SIMILARITY * step.count(Role.KERNEL))
        )
    return share >= MOST or has_layers(step)


def _same_level(ours: Repeat, theirs: Repeat) -> bool:
    return min(ours.length, theirs.length) >= MIN_SIMILARITY * max(ours.length, theirs.length)


def _nested(inner: Repeat, outer: Repeat) -> bool:
    if inner.length > outer.length or _same_level(inner, outer):
        return False
    return 2 * inner.overlap(outer) >= min(inner.covered, outer.covered)


def choose_step(sequence: LaunchSequence, repeats: list[Repeat]) -> Repeat | None:
    """The step of the loop that explains most launches: a repeat that holds no step, and is no mere part of one."""
    most = max((repeat.covered for repeat in repeats), default=0)
    named = [repeat for repeat in repeats if repeat.named_step and repeat.covered >= (1 - MOST) * most]
    # What an iteration saves in a description of the sequence is all of its launches, once the first is written out.
    ranked = sorted(named or repeats, key=lambda repeat: (repeat.length - repeat.covered, repeat.firsts[0]))
    if not ranked:
        return None
    step = ranked[0]
    while outer := next(
        (other for other in ranked if _nested(step, other) and not _is_step_of(sequence, step, other)), None
    ):
        step = outer
    while inner := next(
        (other for other in ranked if _nested(other, step) and _is_step_of(sequence, other, step)), None
    ):
        step = inner
    # The program's own range says more to a reader than a kernel's name.
    marked = [
        other
        for other in ranked
        if other.label and _same_level(other, step) and other.overlap(step) >= NEARLY_ALL * step.covered
    ]
    return min(marked, key=lambda repeat: (repeat.firsts[0], repeat.label), default=step)


def _marked_as_layers(sequence: LaunchSequence, repeat: Repeat, ranges: pl.DataFrame) -> bool:
    """Whether the iterations lie in one forward or backward range, or each has a range such as `layer 7`."""
    opened_ns = sequence.launch_ns[repeat.firsts]
    passes = catalogue.named(ranges, "label", catalogue.SINGLE_PASS_RANGE)
    inside = np.searchsorted(opened_ns, column(passes, "end_ns")) - np.searchsorted(
        opened_ns, column(passes, "start_ns")
    )
    if inside.max(initial=0) >= MOST * len(opened_ns):
        return True
    layers = catalogue.named(ranges, "label", catalogue.LAYER_RANGE)
    layers = layers.filter(~pl.col("library"), pl.col("end_ns") >= opened_ns[0], pl.col("start_ns") <= opened_ns[-1])
    counts = (
        layers.group_by("label").agg(pl.len(), numbered=pl.col("name").n_unique() >= MIN_REPEATS).filter("numbered")
    )
    return any(MIN_SIMILARITY <= count / len(opened_ns) <= 1 / MIN_SIMILARITY for count in counts["len"])


def unbroken_run(sequence: LaunchSequence, repeat: Repeat) -> Span:
    """The repeat, with the launches before and after it up to the nearest handovers."""
    handovers = np.concatenate([[0], np.flatnonzero(sequence.hands_over), [len(sequence)]])
    first = handovers[np.searchsorted(handovers, repeat.firsts[0], "right") - 1]
    return Span(int(first), int(handovers[np.searchsorted(handovers, repeat.ends[-1])]))


def _inside_a_pass(sequence: LaunchSequence, repeat: Repeat) -> bool:
    """Whether other parts of a model are launched right before or after the repeat, with no handover between."""
    run, shapes = unbroken_run(sequence, repeat), sequence.shapes
    known = np.concatenate([shapes[repeat.typical], shapes[repeat.firsts[-2] : repeat.ends[-2]]])
    sides = (
        (sequence[run.start_ns : repeat.firsts[0]], Role.MATRIX),
        (sequence[repeat.firsts[-1] : run.end_ns], Role.KERNEL),
    )
    return any((part.are(role) & ~np.isin(part.shapes, known)).any() for part, role in sides)


def _keeps_its_shapes(sequence: LaunchSequence, repeat: Repeat) -> bool:
    prints = fingerprints(sequence.shapes, repeat.firsts, repeat.ends)
    return bool(2 * np.count_nonzero(prints[1:] == prints[:-1]) >= len(prints) - 1)


def are_layers(sequence: LaunchSequence, repeat: Repeat, ranges: pl.DataFrame) -> bool:
    """Whether the outermost repeat is the layers of a single pass, so that there are no steps at all."""
    iteration = sequence[repeat.typical]
    if repeat.named_step or trains(iteration):
        return False
    if ranges.height and _marked_as_layers(sequence, repeat, ranges):
        return True
    if not iteration.count(Role.MATRIX) or _hands_over(sequence, repeat):
        return False
    return _inside_a_pass(sequence, repeat) and not (has_layers(iteration) and _keeps_its_shapes(sequence, repeat))
