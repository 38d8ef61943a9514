"""Find every loop of a run: the steps of each branch of its loop tree, cut where they pause or their work changes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Ints, columns, run_starts
from nsys_diagnose.core.intervals import FOREVER_NS, Span, Spans
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.program.boundaries import whole_steps
from nsys_diagnose.program.cuts import are_like_steps, cold_steps, interruptions, same_pace, shape_changes
from nsys_diagnose.program.repeats import (
    MAX_MISMATCH,
    MAX_TRIES,
    MIN_REPEATS,
    Repeat,
    find_repeats,
    range_anchor,
    repeat_at,
)
from nsys_diagnose.program.sequence import LaunchSequence, Role, similarity, sums_between
from nsys_diagnose.program.tokens import Tokens, find_tokens
from nsys_diagnose.program.tree import Branch, main_branch

SAMPLE_LAUNCHES = 200_000  # enough for three of the longest real steps; a loop is recognised on this many


@dataclass(frozen=True)
class Loop:
    label: str | None
    """Of the NVTX range that opens each step."""
    kernel: str
    """The name of a step's first kernel."""
    firsts: Ints
    ends: Ints
    """The positions of each step's launches."""
    starts_ns: Ints
    """When the first kernel of each step began to run."""
    warm_up_count: int
    """Leading steps that are not steady."""
    tokens: Tokens | None = None
    cut_off: bool = False
    """Whether it goes on, and CUDA was no longer traced."""
    first_number: int = 0
    """Of its first step. A later run of the same work numbers on."""
    resumes: bool = False
    """Whether it is the loop before it, going on. It is not if the program set up another run between."""
    branch: Branch | None = None
    """The levels among which its step was chosen. None if the user chose it."""

    @cached_property
    def edges_ns(self) -> Ints:
        """The start of each steady step. The last one only ends the step before it."""
        return self.starts_ns[self.warm_up_count :][run_starts(self.starts_ns[self.warm_up_count :])]

    @property
    def timed(self) -> Span:
        """Its steady steps. The last step has no end to be timed by."""
        return Span(*self.edges_ns[[0, -1]].tolist())

    @property
    def first_timed(self) -> int:
        """The number of its first steady step."""
        return self.first_number + int(np.searchsorted(self.starts_ns, self.edges_ns[0]))

    @property
    def step_ns(self) -> float:
        return float(np.diff(self.edges_ns).mean())

    def does_as(self, other: "Loop", sequence: LaunchSequence) -> bool:
        """Whether the two are runs of the same work."""
        steps = (sequence[loop.firsts[-2] : loop.ends[-2]].shapes for loop in (self, other))
        return similarity(*steps) >= 1 - MAX_MISMATCH

    def keeps_pace_with(self, other: "Loop") -> bool:
        return are_like_steps(*(float(np.median(np.diff(loop.edges_ns))) for loop in (self, other)))

    @property
    def first(self) -> int:
        """Its first position, which for tokens is that of the first prefill."""
        prefills = self.tokens.prefills if self.tokens else Spans.of()
        return int(min([self.firsts[0], *prefills.start_ns[:1]]))

    @property
    def end(self) -> int:
        return int(self.ends[-1])


def _starts_ns(sequence: LaunchSequence, repeat: Repeat) -> Ints:
    launches = sequence[: repeat.ends[-1]]
    first_ns = np.full(len(repeat.firsts), FOREVER_NS)
    for rows in blocks.slices(len(launches)):
        begun, later = repeat.firsts.searchsorted([rows.start + 1, rows.stop])
        if len(steps := np.arange(max(begun - 1, 0), later)):
            start_ns = np.where(launches[rows].are(Role.KERNEL), launches[rows].start_ns, FOREVER_NS)
            own_ns = np.minimum.reduceat(start_ns, np.maximum(repeat.firsts[steps] - rows.start, 0))
            first_ns[steps] = np.minimum(first_ns[steps], own_ns)
    return np.sort(first_ns)  # on several streams, steps can overtake


class LoopFinder:
    """`ranges` are those of the sequence's process. With `cold_start`, the sequence begins where the program does."""

    def __init__(
        self, sequence: LaunchSequence, ranges: pl.DataFrame, ledger: Ledger, faults: Spans, cold_start: bool
    ) -> None:
        self._faults = faults
        self._sequence, self._ranges, self._ledger, self._cold_start = sequence, ranges, ledger, cold_start
        self.warm_up = sequence.launched_in(catalogue.named(ranges, "label", catalogue.WARM_UP_RANGE))
        """The positions that the program itself calls warm-up."""

    def _loop(
        self, repeat: Repeat, starts_ns: Ints, rows: slice, cold_count: int, tokens: Tokens | None
    ) -> Loop | None:
        firsts, ends = repeat.firsts[rows], repeat.ends[rows]
        marked = int(np.argmin(np.append(self.warm_up.contains((firsts + ends) // 2), False)))
        # A first step may be followed by work that is done once, as when the optimizer creates its state.
        apart = int(np.argmax(ends[:-1] == firsts[1:])) if cold_count else 0
        cold_count = max(count for count in (0, cold_count, marked, apart) if count <= max(len(firsts) - 2, 0))
        step = self._sequence[repeat.typical]
        kernel = step.texts[step.names[np.argmax(step.are(Role.KERNEL))]]
        loop = Loop(repeat.label, kernel, firsts, ends, starts_ns[rows], cold_count, tokens)
        return loop if len(loop.edges_ns) > 1 else None

    def _parts(self, repeat: Repeat, earliest: int) -> Iterator[Loop | None]:
        """The loops that a repeat of like steps makes. `earliest` is the first position that they may claim."""
        # Copies alone make no step: the last weights can resemble a step's inputs, and a capture can end after those.
        computes = sums_between(self._sequence.are(Role.KERNEL), repeat.firsts, repeat.ends) > 0
        if (count := int(computes.sum())) < 2:
            return
        repeat = replace(repeat, firsts=repeat.firsts[computes], ends=repeat.ends[computes])
        starts_ns = _starts_ns(self._sequence, repeat)
        tokens = find_tokens(self._sequence, repeat, self._ranges, earliest)
        if tokens and len(tokens.prefills) > 1:
            yield self._loop(repeat, starts_ns, slice(count), 0, tokens)
            return
        cold_count = cold_steps(self._ledger, self._faults, starts_ns) if self._cold_start or earliest else 0
        steady = replace(repeat, firsts=repeat.firsts[cold_count:], ends=repeat.ends[cold_count:])
        cuts = [cold_count + row for row in interruptions(self._sequence, steady, starts_ns[cold_count:], self._ledger)]
        if cold_count and (early := [row for row in cuts if row <= MIN_REPEATS]):
            cold_count, cuts = early[-1], cuts[len(early) :]  # a gap among the first steps ends the warm-up
        untraced = self._ledger.pieces[Reason.NOT_TRACED].covered_between(starts_ns[:-1], starts_ns[1:])
        resumed = (np.flatnonzero(untraced) + 1).tolist()
        for begin, end in pairwise(sorted({0, *cuts, *resumed, count})):
            if end - begin >= min(MIN_REPEATS, count):
                loop = self._loop(repeat, starts_ns, slice(begin, end), cold_count, tokens)
                between = self._sequence[repeat.ends[begin - 1] : repeat.firsts[begin]]
                is_rerun = between.count(Role.FILLING) or (len(between) and not same_pace(starts_ns[:end], begin))
                resumes = begin in cuts and begin not in resumed and not is_rerun
                yield loop and replace(loop, cut_off=end in resumed, resumes=resumes)
            cold_count, tokens = 0, tokens and replace(tokens, prefills=Spans.of())

    def _split(self, repeat: Repeat, earliest: int) -> list[Loop]:
        loops: list[Loop | None] = []
        for begin, end in pairwise([0, *shape_changes(self._sequence, repeat.firsts, repeat.ends), len(repeat.firsts)]):
            firsts, ends = repeat.firsts[begin:end], repeat.ends[begin:end]
            middle = len(firsts) // 2
            has_typical = firsts[0] <= repeat.typical.start <= firsts[-1]
            typical = repeat.typical if has_typical else slice(firsts[middle], ends[middle])
            loops += self._parts(replace(repeat, firsts=firsts, ends=ends, typical=typical), earliest)
            earliest = int(ends[-1])
        return list(filter(None, loops))

    def _search(self, first: int, end: int) -> tuple[list[Loop], Span]:
        """The loops of the repeat that explains most of these launches, and the positions that are now settled."""
        part = self._sequence[first:end]
        skipped = max(0, (len(part) - SAMPLE_LAUNCHES) // 2)
        sample = part[skipped : skipped + SAMPLE_LAUNCHES] if len(part) > SAMPLE_LAUNCHES else part
        if (branch := main_branch(sample, find_repeats(sample, self._ranges))) is None:
            return [], Span(first + skipped, first + skipped + len(sample))
        step: Repeat | None = branch.levels[branch.ranking[0]].repeat
        if step and len(step.firsts) == 1:
            return [], Span(first + skipped + step.typical.start, first + skipped + step.typical.stop)
        if step and sample is not part:
            step = repeat_at(part, step.anchor, step.label, step.named_step, step.length)
        if step is None:
            return [], Span(first + skipped, first + skipped + len(sample))
        step = whole_steps(part, step)
        settled = Span(first + int(step.firsts[0]), first + int(step.ends[-1]))
        typical = slice(step.typical.start + first, step.typical.stop + first)
        step = replace(step, firsts=step.firsts + first, ends=step.ends + first, typical=typical)
        return [replace(loop, branch=branch) for loop in self._split(step, first)], settled

    def find(self) -> list[Loop]:
        """In order. The largest part of the run that is still unexplained is searched next."""
        loops: list[Loop] = []
        unexplained = [Span(0, len(self._sequence))]
        for _ in range(MAX_TRIES):
            if not unexplained:
                break
            part = unexplained.pop()
            new, settled = self._search(*part)
            loops += new
            claimed = [Span(loop.first, loop.end) for loop in new] or [settled]
            rest = Spans.of(*np.array(claimed).T).complement(part)
            rest = rest[rest.length_ns >= MIN_REPEATS]
            unexplained += map(Span, rest.start_ns.tolist(), rest.end_ns.tolist())
            unexplained.sort(key=lambda span: span.length_ns)
        return sorted(loops, key=lambda loop: loop.first)

    def marked_by(self, markers: pl.DataFrame) -> list[Loop]:
        """The loops whose steps these ranges open, regular or not."""
        if not len(self._sequence) or markers.is_empty():
            return []
        repeat = repeat_at(self._sequence, range_anchor(markers), markers["label"][0], named_step=True)
        return self._split(repeat, 0) if repeat else []

    def of_engine(self, steps: pl.DataFrame) -> list[Loop]:
        """An engine's steps are one loop however they differ, unless all its prefills come before or after the rest.

        `steps` has the `first` and `end` position of each, its `kind` and its `label`.
        """
        firsts, ends = columns(steps, "first", "end")
        changes = np.flatnonzero(run_starts((steps["kind"] == "decode").to_numpy())).tolist()
        edges = [*changes, steps.height]
        if len(changes) > 2 or min(np.diff(edges), default=0) < MIN_REPEATS:
            edges = [0, steps.height]
        loops = []
        for begin, end in pairwise(edges if steps.height > 1 else ()):
            labels, middle = steps["label"][begin:end], (begin + end) // 2
            label = labels.value_counts().sort("count", "label")["label"][-1]
            typical = slice(int(firsts[middle]), int(ends[middle]))
            repeat = Repeat(
                firsts=firsts[begin:end],
                ends=ends[begin:end],
                typical=typical,
                label=label,
                named_step=True,
                anchor=lambda _: firsts,
            )
            starts_ns = _starts_ns(self._sequence, repeat)
            cold_count = cold_steps(self._ledger, self._faults, starts_ns) if self._cold_start else 0
            loops.append(self._loop(repeat, starts_ns, slice(None), cold_count, None))
        return list(filter(None, loops))
