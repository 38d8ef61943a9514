"""The loop tree: repeats, one inside another. Layers, micro-batches, steps and epochs are its levels.

Each search finds one branch, from the repeat that shortens the description of its launches most.
"""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from nsys_diagnose.core import blocks
from nsys_diagnose.program.repeats import MAX_MISMATCH, TOLERANCE, Repeat
from nsys_diagnose.program.sequence import LaunchSequence
from nsys_diagnose.program.step_evidence import Nesting

MIN_TRUNK_SHARE = 0.25  # of the best repeat's launches; a step that holds fewer is another loop's


@dataclass(frozen=True)
class Level:
    repeat: Repeat
    count: int
    """Its iterations in one of the level around it."""
    score: float
    """The log-odds that it is the step."""
    odds: dict[str, float]
    """What `score` adds to that of the level around it, by the kind of evidence."""


@dataclass(frozen=True)
class Branch:
    levels: list[Level]
    """From the outermost in. The first is no loop: it is the one pass, between two sync points, that holds the rest."""

    @property
    def ranking(self) -> list[int]:
        """The levels, the likeliest step first. If that is level 0, the program has no steps here."""
        return sorted(range(len(self.levels)), key=lambda level: -self.levels[level].score)

    @property
    def confidence(self) -> float:
        """The probability of the likeliest level, against the runner-up."""
        best, runner_up = (self.levels[level].score for level in self.ranking[:2])
        return 1 / (1 + math.exp(runner_up - best))


def _same_level(ours: Repeat, theirs: Repeat) -> bool:
    return min(ours.length, theirs.length) >= (1 - MAX_MISMATCH) * max(ours.length, theirs.length)


def _nested(inner: Repeat, outer: Repeat) -> bool:
    if inner.length > outer.length or _same_level(inner, outer):
        return False
    return 2 * inner.overlap(outer) >= min(inner.covered, outer.covered)


def _best_reading(level: Repeat, ranked: list[Repeat]) -> Repeat:
    """Among the repeats that are the same loop, cut at other anchors."""

    def readings(of: Repeat) -> list[Repeat]:
        return [own for own in ranked if _same_level(own, of) and own.overlap(of) >= (1 - TOLERANCE) * of.covered]

    # An anchor that another thread's launches disturb misses iterations, and the best ranked one misses fewest.
    level = readings(level)[0]
    # The program's own range says more to a reader than a kernel's name.
    marked = [own for own in readings(level) if own.label]
    return min(marked, key=lambda own: (not own.named_step, own.firsts[0], own.label), default=level)


def _trunk(sequence: LaunchSequence, ranked: list[Repeat]) -> Repeat:
    """A range that is called a step; or training, whose validation may have more launches; or the best repeat."""
    large = [own for own in ranked if own.covered >= MIN_TRUNK_SHARE * ranked[0].covered]
    named = next((own for own in large if own.named_step), None)
    training = [own for own in large if sequence[own.typical].updates_weights]
    least = min((own.length for own in training), default=0)
    shortest = next((own for own in training if (1 - MAX_MISMATCH) * own.length <= least), None)
    # Where that is a loop of its own, before or after the best, the search comes to it in turn.
    is_among = shortest and ((ranked[0].firsts > shortest.firsts[0]) & (ranked[0].firsts < shortest.firsts[-1])).any()
    return named or (shortest if shortest and is_among else ranked[0])


def _pass_around(sequence: LaunchSequence, repeat: Repeat) -> Repeat:
    """The repeat, with the launches before and after it up to the nearest sync points, as one iteration."""
    syncs = sequence.at_copy_or_sync
    first = max(blocks.last_true(syncs[: repeat.firsts[0] + 1]), 0)
    later = syncs[repeat.ends[-1] :]
    end = int(repeat.ends[-1] + np.argmax(later)) if later.any() else len(sequence)
    return Repeat(repeat.anchor, None, False, np.array([first]), np.array([end]), slice(first, end))


def main_branch(sequence: LaunchSequence, repeats: list[Repeat]) -> Branch | None:
    if not repeats:
        return None
    # What a repeat saves in a description of the sequence is all of its launches, once one iteration is written out.
    ranked = sorted(repeats, key=lambda repeat: (repeat.length - repeat.covered, repeat.firsts[0]))
    levels = [_best_reading(_trunk(sequence, ranked), ranked)]
    while around := [own for own in ranked if _nested(levels[0], own)]:
        levels.insert(0, _best_reading(around[0], around))
    while inside := [own for own in ranked if _nested(own, levels[-1])]:
        levels.append(_best_reading(inside[0], inside))
    found, levels = levels, [levels.pop()]
    for outer in reversed(found):
        if not Nesting(sequence, levels[0], outer).is_chance:
            levels.insert(0, outer)
    levels.insert(0, _pass_around(sequence, levels[0]))
    pairs = [Nesting(sequence, inner, outer) for outer, inner in pairwise(levels)]
    odds = [{}, *({name: -own for name, own in pair.odds().items()} for pair in pairs)]
    scores = accumulate(sum(own.values()) for own in odds)
    return Branch(list(map(Level, levels, [1, *(pair.count for pair in pairs)], scores, odds)))
