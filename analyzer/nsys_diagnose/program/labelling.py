"""Say what each part of a sequence of launches is: set-up, warm-up, a loop, a single pass, a pause or teardown."""

from collections.abc import Iterator
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Ints, run_starts
from nsys_diagnose.core.intervals import Span, Spans, first_after
from nsys_diagnose.program.cuts import MIN_SHARE, PAUSE_STEPS
from nsys_diagnose.program.loops import Loop
from nsys_diagnose.program.repeats import MAX_CHANCE_ITERATIONS, MAX_MISMATCH, MAX_STRAY_LAUNCHES, MIN_REPEATS
from nsys_diagnose.program.sequence import LaunchSequence, Role

MAX_TRIAL_LAUNCHES = 8  # an autotuner times each kernel only a few times
MIN_TRIALS = 8  # fewer kernels that run a few times before a sync are ordinary set-up


class Kind(StrEnum):
    LEFT_OVER = "left_over"
    SETUP = "setup"
    WARMUP = "warmup"
    LOOP = "loop"
    PASS = "pass"
    PAUSE = "pause"
    TEARDOWN = "teardown"


class Piece(NamedTuple):
    """A segment, by its positions in the sequence."""

    kind: Kind
    first: int
    end: int
    loop: Loop | None = None


def _tuning_end(part: LaunchSequence) -> int:
    """Where an autotuner's trials end, or 0. It runs many different kernels, each a few times and then a sync."""
    named_end = blocks.last_true(part.are(Role.AUTOTUNER)) + 1
    work, syncs = part.positions(Role.SUBSTANTIAL), blocks.true_rows(part.after_sync)
    firsts = blocks.true_rows(run_starts(blocks.taken(part.shapes, work)))

    def lasts_of_trials(first: Ints, end: Ints) -> Ints:
        lasts, nexts = work[end - 1], np.where(end < len(work), work.take(end, mode="clip"), len(part) - 1)
        return lasts[(end - first > 1) & (end - first <= MAX_TRIAL_LAUNCHES) & (first_after(syncs, lasts + 1) <= nexts)]

    trials = blocks.mapped(lasts_of_trials, firsts, blocks.concatenated(firsts, np.array([len(work)]))[1:])
    # A loop's kernels come back; a trial's are timed once and for all.
    _, kinds, uses = np.unique(part.shapes[trials], return_inverse=True, return_counts=True)
    trials = trials[uses[kinds] == 1]
    return max(int(trials[-1]) + 1, named_end) if len(trials) >= MIN_TRIALS else named_end


def _is_model(launches: LaunchSequence) -> bool:
    return launches.count(Role.MATRIX) >= MIN_REPEATS


def _steady_first(loop: Loop) -> int:
    return int(loop.firsts[loop.warm_up_count]) if loop.warm_up_count else loop.first


class Labeller:
    """`warm_up` has the positions that the program calls warm-up. With `marked`, the user has chosen the loops."""

    def __init__(self, sequence: LaunchSequence, loops: list[Loop], warm_up: Spans, marked: bool) -> None:
        self._sequence, self._warm_up = sequence, warm_up
        self._work = sequence.positions(Role.SUBSTANTIAL)
        self._loops = loops if marked else self._workload_loops(loops)

    def busy_ns(self, first: int, end: int) -> int:
        return self._sequence[first:end].busy_ns

    def _work_in(self, first: int, end: int) -> Ints:
        return self._work[np.searchsorted(self._work, first) : np.searchsorted(self._work, end)]

    def _works(self, loop: Loop) -> bool:
        return len(self._work_in(loop.first, loop.end)) > 0

    def _from_first_work(self, loops: list[Loop]) -> list[Loop]:
        """Without the unnamed loops that only fill and cast, before any loop does more."""
        if not len(self._work):
            return loops
        working = (loop.first for loop in loops if self._works(loop))
        begins = min(working, default=self._work[-1])
        return [loop for loop in loops if loop.first >= begins or loop.label]

    def _workload_loops(self, loops: list[Loop]) -> list[Loop]:
        """Set-up has loops of its own: it fills one tensor after another, and tries one kernel after another."""
        long = [loop for loop in loops if len(loop.firsts) > MAX_CHANCE_ITERATIONS and self._works(loop)]
        long = [loop for loop in long if not self._sequence[loop.firsts[-2] : loop.ends[-2]].count(Role.AUTOTUNER)]
        main = max(long, key=lambda loop: self.busy_ns(loop.first, loop.end), default=None)
        tuned = _tuning_end(self._sequence[: main.first + 1] if main else self._sequence)
        if len(self._work_in(tuned, len(self._sequence))):
            loops = [loop for loop in loops if loop.firsts[-1] >= tuned]
        loops = self._from_first_work(loops)
        busy_ns = [self.busy_ns(loop.first, loop.end) for loop in loops]
        if not loops:
            return []
        most_ns, main = max(busy_ns), loops[int(np.argmax(busy_ns))]
        longest = int(np.argmax(main.ends - main.firsts))
        main_step = self._sequence.shapes[main.firsts[longest] : main.ends[longest]]

        def notable(loop: Loop, loop_ns: int) -> bool:
            """Beside the main loop, a few iterations can be chance, and a trifling loop may be a detail of a pass."""
            shapes = self._sequence.shapes[loop.first : loop.end]
            if len(shapes) < len(main_step) and np.isin(shapes, main_step).all():
                return False  # an inner loop of a step that was not found whole
            works = self._works(loop)
            stands_alone = (works or not len(self._work)) and (loop.first == 0 or self._sequence.after_sync[loop.first])
            least = MIN_REPEATS + 1 if works else MAX_CHANCE_ITERATIONS
            return len(loop.firsts) > least and (stands_alone or loop_ns >= MIN_SHARE * most_ns)

        timed = zip(loops, busy_ns, strict=True)
        kept = [loop for loop, loop_ns in timed if loop_ns == most_ns or loop.cut_off or notable(loop, loop_ns)]
        return self._from_first_work(kept)

    def _set_up_end(self, first: int, end: int) -> int:
        """Where the work among these launches begins: at the last sync point before its first real kernel."""
        start = first + _tuning_end(self._sequence[first : end + 1])
        if not len(work := self._work_in(start, end)):
            return end
        lead_in = self._sequence[start : work[0] + 1]
        after_copy = blocks.last_true(~lead_in[:-1].are(Role.KERNEL)) + 1
        return start + max(blocks.last_true(lead_in.after_sync), after_copy)

    def _teardown_start(self, first: int, end: int) -> int:
        """After a model's pass, the first launch that follows a sync."""
        part = self._sequence[first:end]
        done = max(blocks.last_true(part.are(Role.MATRIX)), 0) + 1
        return first + done + int(np.argmax(np.append(part.after_sync[done:], True))) if _is_model(part) else end

    def _sets_up(self, first: int, end: int) -> bool:
        """Whether the launches before a pass are more than its inputs. A lone kernel's uploads are its workload."""
        return end - first > MAX_STRAY_LAUNCHES or (end - first >= MIN_REPEATS and _is_model(self._sequence[end:]))

    def _pass(self, first: int, start: int, end: int, last: bool) -> Iterator[Piece]:
        done = self._teardown_start(start, end) if last else end
        yield from (Piece(Kind.SETUP, first, start), Piece(Kind.PASS, start, done), Piece(Kind.TEARDOWN, done, end))

    def _is_cold_step(self, work: Ints, loop: Loop, symbols: Ints) -> bool:
        """Whether the launches at `work` include the loop's kernels, among others that libraries try out."""
        step = slice(loop.firsts[-2], loop.ends[-2])
        wanted = np.unique(symbols[step][self._sequence[step].are(Role.SUBSTANTIAL)])
        seen = blocks.distinct(blocks.taken(symbols, work))
        return bool(np.isin(wanted, seen).sum() >= (1 - MAX_MISMATCH) * max(len(wanted), 1))

    def _between(self, first: int, end: int, before: Loop | None, after: Loop | None) -> Iterator[Piece]:
        """The launches that lie between two loops, or before the first, or after the last."""
        sequence, neighbour, warm = self._sequence, after or before, self._warm_up.clip(Span(first, end)).hull
        if len(self._work_in(*warm)) and (after or len(self._work_in(warm.end_ns, end))):
            yield from (Piece(Kind.SETUP, first, warm.start_ns), Piece(Kind.WARMUP, *warm))
            first = warm.end_ns
        start = self._set_up_end(first, end)
        if neighbour is None:
            start = start if start < end and self._sets_up(first, start) else first
            yield from self._pass(first, start, end, last=True)
            return
        start = first if before and start < end and start - first <= MAX_STRAY_LAUNCHES else start
        work = self._work_in(start, end)
        # After another loop, names alone are no evidence: it may be the same model at another size.
        if after and self._is_cold_step(work, after, sequence.shapes if before else sequence.names):
            yield from (Piece(Kind.SETUP, first, start), Piece(Kind.WARMUP, start, end))
        elif not before and after and self.busy_ns(start, end) < self.busy_ns(end, len(sequence)):
            # What runs once before the first loop prepares it, unless it outweighs all that follows.
            yield Piece(Kind.SETUP, first, start)
            yield Piece(Kind.WARMUP if _is_model(sequence[start:end]) else Kind.SETUP, start, end)
        elif _is_model(sequence[start:end]) or self._time_of_ns(work) >= self.busy_ns(neighbour.first, neighbour.end):
            yield from self._pass(first, start, end, last=after is None)
        elif after is None and before and self._is_late_step(first, end, before):
            yield Piece(Kind.PASS, first, end)
        elif after is None:
            yield Piece(Kind.TEARDOWN, first, end)
        else:
            yield Piece(Kind.PAUSE if before and self._mostly_idle(first, end, before) else Kind.SETUP, first, end)

    def _is_late_step(self, first: int, end: int, loop: Loop) -> bool:
        """Whether these launches hold a whole step of the loop, which a pause has parted from the others."""
        step = self._sequence[loop.firsts[-2] : loop.ends[-2]]
        rest = self._sequence[first:end]
        return len(rest) >= len(step) and bool(np.isin(step.shapes, blocks.distinct(rest.shapes)).all())

    def _time_of_ns(self, positions: Ints) -> int:
        return blocks.summed(lambda own: self._sequence.end_ns[own] - self._sequence.start_ns[own], positions)

    def _mostly_idle(self, first: int, end: int, before: Loop) -> bool:
        idle_ns = self._sequence.start_ns[end] - self._sequence.end_ns[first - 1]
        return bool(idle_ns >= PAUSE_STEPS * max(self.busy_ns(first, end), before.step_ns))

    def _end_of(self, loop: Loop, limit: int) -> int:
        """Its end, with any odd launches of its own kernels that lie between its last step and a pause."""
        step = self._sequence[loop.firsts[-2] : loop.ends[-2]]
        tail = self._sequence[loop.end - 1 : min(loop.end + len(step) + MAX_STRAY_LAUNCHES, limit) + 1]
        idle_ns = tail.start_ns[1:] - np.maximum.accumulate(tail.end_ns)[:-1]
        pauses = np.flatnonzero(idle_ns >= PAUSE_STEPS * loop.step_ns)
        count = int(pauses[0]) if len(pauses) else 0
        if not len(pauses) and limit == len(self._sequence) and 0 < limit - loop.end < len(step):
            # Steps can differ, as when every other one updates: this is then the rest of the last.
            own = blocks.distinct(self._sequence[loop.first : loop.end].shapes)
            return limit if np.isin(self._sequence[loop.end :].shapes, own).all() else loop.end
        return loop.end + count if np.isin(tail.shapes[1 : count + 1], step.shapes).all() else loop.end

    def _of_loop(self, loop: Loop, first: int, end: int) -> Iterator[Piece]:
        work_follows = loop is not self._loops[-1] or not self._warm_up.contains(self._work[-1:]).all()
        if work_follows and self._warm_up.contains(loop.firsts[-2:]).all():
            yield Piece(Kind.WARMUP, first, end)
            return
        steady = _steady_first(loop)
        yield from (Piece(Kind.WARMUP, first, steady), Piece(Kind.LOOP, steady, end, loop))

    def _left_over_end(self) -> int:
        """Where the rest of an earlier pass ends, which the GPU still had queued when the capture began.

        It stays in the workload if it is most of the work. In a loop, it is steps like any others.
        """
        end, count = self._sequence.count(Role.LEFT_OVER), len(self._sequence)
        return end if not self._loops and self.busy_ns(0, end) <= self.busy_ns(end, count) else 0

    def pieces(self) -> list[Piece]:
        """In order. Together they hold every launch."""
        first, limits = self._left_over_end(), [*(loop.first for loop in self._loops), len(self._sequence)]
        # A loop's first, cold step may begin with the last launches of the loop before it.
        reaches = [*(_steady_first(loop) for loop in self._loops), len(self._sequence)]
        pieces = [Piece(Kind.LEFT_OVER, 0, first)]
        for number, (before, after) in enumerate(pairwise([None, *self._loops, None])):
            pieces += self._between(first, limits[number], before, after) if first <= limits[number] else ()
            if after:
                begin, first = max(first, after.first), self._end_of(after, reaches[number + 1])
                pieces += self._of_loop(after, begin, first)
        merged: list[Piece] = []
        for piece in (piece for piece in pieces if piece.end > piece.first):
            if merged and merged[-1].kind == piece.kind != Kind.LOOP:
                piece = piece._replace(first=merged.pop().first)
            merged.append(piece)
        return merged
