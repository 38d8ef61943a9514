"""Where the steps of a chosen repeat begin, and which iterations are steps though they differ from the typical one."""

from dataclasses import replace

import numpy as np

from nsys_diagnose.core.arrays import Ints
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.repeats import (
    MAX_CHANCE_ITERATIONS,
    MAX_MISMATCH,
    MIN_REPEATS,
    TOLERANCE,
    Repeat,
    in_another_loop,
    repeat_at,
)
from nsys_diagnose.program.sequence import LaunchSequence, Role, fingerprints, similarity


def _matching(ours: Ints, theirs: Ints) -> int:
    """For how many symbols the two agree."""
    count = min(len(ours), len(theirs))
    return int(np.argmin(np.append(ours[:count] == theirs[:count], False)))


def _offset(sequence: LaunchSequence, repeat: Repeat) -> int:
    """How many launches before its anchor an iteration begins.

    The start of the first iteration tells, and so does the end of the last. If they disagree, a sync point decides.
    """
    adjacent = np.flatnonzero(repeat.ends[:-1] == repeat.firsts[1:])
    first, second, before, last = repeat.firsts[[adjacent[0], adjacent[0] + 1, adjacent[-1], adjacent[-1] + 1]].tolist()
    steady = np.array_equal(sequence.shapes[first:second], sequence.shapes[before:last])
    symbols, back = sequence.shapes if steady else sequence.names, min(first, second - first)
    reach_back = _matching(symbols[first - back : first][::-1], symbols[second - back : second][::-1])
    reach_on = _matching(symbols[last : last + 2 * (last - before)], symbols[before:])
    offsets = [reach_back % (second - first), (last - before - reach_on) % (last - before)]
    if offsets[0] == offsets[1]:
        return int(offsets[0])

    # Backwards from the last anchor. A step begins after a sync, or with the uploads that lead up to one.
    iteration = sequence[before + 1 : last + 1]
    kinds, after_sync = iteration.kinds[::-1], iteration.after_sync[::-1]
    after_upload = np.append(kinds[1:], kinds[0]) == OpKind.H2D
    opens = np.flatnonzero(~after_upload & (after_sync | (kinds == OpKind.H2D))).tolist()
    return next((offset for offset in offsets if offset in opens), opens[0] if len(opens) == 1 else offsets[0])


def _aligned(sequence: LaunchSequence, repeat: Repeat) -> Repeat:
    """The repeat with its iterations starting where the program's do: an anchor can lie anywhere in one."""
    if repeat.named_step:
        return repeat
    offset = _offset(sequence, repeat)

    def shifted(part: LaunchSequence) -> Ints:
        positions = repeat.anchor(part)
        # An anchor that depends on the launches before it misses the first iteration.
        first = int(repeat.firsts[0]) - repeat.length
        names = part.names[max(first - offset, 0) : max(first - offset + repeat.length, 0)]
        if similarity(names, part.names[repeat.typical]) >= 1 - MAX_MISMATCH:
            positions = np.append(positions, first)
        # The last iteration can end before it reaches the anchor.
        if repeat.firsts[-1] + repeat.length >= len(part):
            positions = np.append(positions, repeat.firsts[-1] + repeat.length)
        positions = np.unique(positions) - offset
        return positions[(positions >= 0) & (positions < len(part))]

    return repeat_at(sequence, shifted, repeat.label, length=repeat.length) or repeat


def _with_uneven_steps(sequence: LaunchSequence, repeat: Repeat) -> Repeat:
    """Adds the steps that run the same kernels more or less often: a longer sentence, a solver that converged late."""
    if (repeat.ends[:-1] == repeat.firsts[1:]).all():
        return repeat
    usual, positions = np.unique(sequence.names[repeat.typical]), repeat.anchor(sequence)
    positions = positions[(positions >= repeat.firsts[0]) & (positions <= repeat.firsts[-1])]
    left_out = ~np.isin(positions, repeat.firsts)
    if not left_out.any() or len(usual) in (1, repeat.length):
        return repeat
    nexts = np.append(positions[1:], repeat.ends[-1])
    prints = fingerprints(sequence.names, positions, nexts)
    rows = np.flatnonzero(left_out & ~in_another_loop(~left_out, prints, least=MAX_CHANCE_ITERATIONS))
    lengths = (nexts - positions)[rows]
    owners = np.repeat(np.arange(len(rows)), lengths)
    members = np.arange(len(owners)) + (positions[rows] - np.cumsum(lengths) + lengths)[owners]
    owners, names = np.divmod(np.unique(owners * len(sequence.texts) + sequence.names[members]), len(sequence.texts))
    distinct, shared = (np.bincount(owners, weights, len(rows)) for weights in (None, np.isin(names, usual)))
    rows = rows[shared >= (1 - TOLERANCE) * np.maximum(distinct, len(usual))]
    if not len(rows):
        return repeat
    # In a loop that varies this much, a long step is no interrupted one.
    firsts = np.union1d(repeat.firsts, positions[rows])
    return replace(repeat, firsts=firsts, ends=nexts[np.searchsorted(positions, firsts)])


def _at_launches(sequence: LaunchSequence, repeat: Repeat) -> Repeat:
    """A graph's first nodes race, so a step that opens with one of them in some launches opens with all of its own."""
    firsts, ends = (
        np.where(own < len(sequence), sequence.launch_ns.searchsorted(sequence.launch_ns.take(own, mode="clip")), own)
        for own in (repeat.firsts, repeat.ends)
    )
    early = repeat.firsts - firsts
    races = early.min() == 0 < early.max() and 2 * max(early.max(), (repeat.ends - ends).max()) < repeat.length
    return replace(repeat, firsts=firsts, ends=ends) if races else repeat


def _without_earlier_step(sequence: LaunchSequence, repeat: Repeat) -> Repeat:
    """A first step that opens in a shape that ran just before it, and never again, is an earlier loop's last."""
    first, shapes = int(repeat.firsts[0]), sequence.shapes
    is_earlier = shapes[first] in shapes[max(first - repeat.length, 0) : first]
    is_earlier = is_earlier and len(repeat.firsts) > MIN_REPEATS and shapes[first] not in shapes[repeat.firsts[1:]]
    if is_earlier and not repeat.named_step and sequence.roles[first] & Role.KERNEL and first != repeat.typical.start:
        return replace(repeat, firsts=repeat.firsts[1:], ends=repeat.ends[1:])
    return repeat


def whole_steps(sequence: LaunchSequence, repeat: Repeat) -> Repeat:
    aligned = _at_launches(sequence, _with_uneven_steps(sequence, _aligned(sequence, repeat)))
    # Steps of uneven length may have no one offset from their anchor, and a wrong one loses some of them.
    unaligned = _with_uneven_steps(sequence, repeat)
    is_whole = len(unaligned.firsts) <= max(len(aligned.firsts), len(repeat.firsts))
    return _without_earlier_step(sequence, aligned if is_whole else unaligned)
