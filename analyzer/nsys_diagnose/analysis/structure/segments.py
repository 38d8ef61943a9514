"""Cut a GPU's time into segments: set-up, warm-up, loops, single passes, pauses and teardown."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nsys_diagnose.analysis.structure.levels import MOST, has_layers
from nsys_diagnose.analysis.structure.loops import MIN_SHARE, PAUSE_STEPS, Loop
from nsys_diagnose.analysis.structure.repeats import FEW, MIN_REPEATS, MIN_SIMILARITY
from nsys_diagnose.analysis.structure.sequence import LaunchSequence, Role, sums_between
from nsys_diagnose.core.arrays import Ints, column, run_starts
from nsys_diagnose.core.intervals import Span, Spans


class Kind(StrEnum):
    SETUP = "setup"
    WARMUP = "warmup"
    LOOP = "loop"
    PASS = "pass"
    PAUSE = "pause"
    TEARDOWN = "teardown"


WORKLOAD = (Kind.LOOP, Kind.PASS)


@dataclass(frozen=True)
class RunSegment:
    kind: Kind
    span: Span
    loop: Loop | None
    busy_ns: int
    """The summed duration of its launches."""
    cold: bool = False
    """Whether it is a model's pass that nothing warmed up."""


class _Piece(NamedTuple):
    kind: Kind
    first: int
    end: int
    loop: Loop | None = None


def _tuning_end(part: LaunchSequence) -> int:
    """Where an autotuner's trials end, or 0. It runs many different kernels, each a few times and then a sync."""
    named_end = int(np.flatnonzero(part.are(Role.AUTOTUNER)).max(initial=-1)) + 1
    work = np.flatnonzero(part.are(Role.SUBSTANTIAL))
    firsts = np.flatnonzero(run_starts(part.shapes[work]))
    counts = np.diff(firsts, append=len(work))
    lasts, nexts = work[firsts + counts - 1], np.append(work[firsts[1:]], len(part) - 1)[: len(firsts)]
    trials = lasts[(counts > 1) & (counts <= FEW) & (sums_between(part.after_sync, lasts + 1, nexts + 1) > 0)]
    # A loop's kernels come back; a trial's are timed once and for all.
    _, kinds, uses = np.unique(part.shapes[trials], return_inverse=True, return_counts=True)
    trials = trials[uses[kinds] == 1]
    return max(int(trials[-1]) + 1, named_end) if len(trials) >= FEW else named_end


def _is_model(launches: LaunchSequence) -> bool:
    return launches.count(Role.MATRIX) >= MIN_REPEATS


class _Segmenter:
    def __init__(self, sequence: LaunchSequence, loops: list[Loop], warm_up: Spans, marked: bool) -> None:
        self._sequence, self._warm_up = sequence, warm_up
        self._busy_before_ns = np.append(0, np.cumsum(sequence.time_ns))
        self._work = np.flatnonzero(sequence.are(Role.SUBSTANTIAL))
        self._loops = loops if marked else self._workload_loops(loops)

    def busy_ns(self, first: int, end: int) -> int:
        return int(self._busy_before_ns[end] - self._busy_before_ns[first])

    def _work_in(self, first: int, end: int) -> Ints:
        return self._work[np.searchsorted(self._work, first) : np.searchsorted(self._work, end)]

    def _workload_loops(self, loops: list[Loop]) -> list[Loop]:
        """Set-up has loops of its own: it fills one tensor after another, and tries one kernel after another."""
        long = [loop for loop in loops if len(loop.firsts) > FEW and len(self._work_in(loop.first, loop.end))]
        long = [loop for loop in long if not self._sequence[loop.firsts[-2] : loop.ends[-2]].count(Role.AUTOTUNER)]
        main = max(long, key=lambda loop: self.busy_ns(loop.first, loop.end), default=None)
        tuned = _tuning_end(self._sequence[: main.first + 1] if main else self._sequence)
        if len(self._work_in(tuned, len(self._sequence))):
            loops = [loop for loop in loops if loop.firsts[-1] >= tuned]
        if len(self._work):
            begins = min(
                (loop.first for loop in loops if len(self._work_in(loop.first, loop.end))), default=self._work[-1]
            )
            loops = [loop for loop in loops if loop.first >= begins or loop.label]
        busy_ns = [self.busy_ns(loop.first, loop.end) for loop in loops]
        most_ns = max(busy_ns, default=0)

        def notable(loop: Loop, loop_ns: int) -> bool:
            """Beside the main loop, a few iterations can be chance, and a trifling loop may be a detail of a pass."""
            stands_alone = loop.first == 0 or self._sequence.after_sync[loop.first]
            least = MIN_REPEATS + 1 if len(self._work_in(loop.first, loop.end)) else FEW
            return len(loop.firsts) > least and (stands_alone or loop_ns >= MIN_SHARE * most_ns)

        return [
            loop for loop, loop_ns in zip(loops, busy_ns, strict=True) if loop_ns == most_ns or notable(loop, loop_ns)
        ]

    def _set_up_end(self, first: int, end: int) -> int:
        """Where the work among these launches begins: at the last handover before its first real kernel."""
        start = first + _tuning_end(self._sequence[first : end + 1])
        if not len(work := self._work_in(start, end)):
            return end
        lead_in = self._sequence[start : work[0] + 1]
        return start + int(
            np.flatnonzero(lead_in.after_sync | np.append(False, ~lead_in.are(Role.KERNEL)[:-1])).max(initial=0)
        )

    def _teardown_start(self, first: int, end: int) -> int:
        """After a model's pass, the first launch that follows a sync."""
        part = self._sequence[first:end]
        done = int(np.flatnonzero(part.are(Role.MATRIX)).max(initial=0)) + 1
        return first + done + int(np.argmax(np.append(part.after_sync[done:], True))) if _is_model(part) else end

    def _sets_up(self, first: int, end: int) -> bool:
        """Whether the launches before a pass are more than its inputs. A lone kernel's uploads are its workload."""
        return end - first > FEW or (end - first >= MIN_REPEATS and _is_model(self._sequence[end:]))

    def _pass(self, first: int, start: int, end: int, last: bool) -> Iterator[_Piece]:
        done = self._teardown_start(start, end) if last else end
        yield from (_Piece(Kind.SETUP, first, start), _Piece(Kind.PASS, start, done), _Piece(Kind.TEARDOWN, done, end))

    def _between(self, first: int, end: int, before: Loop | None, after: Loop | None) -> Iterator[_Piece]:
        """The launches that lie between two loops, or before the first, or after the last."""
        sequence, neighbour = self._sequence, after or before
        warm = self._warm_up.clip(Span(first, end))
        if len(warm) and len(self._work_in(*warm.hull)) and (after or len(self._work_in(warm.hull.end_ns, end))):
            yield _Piece(Kind.SETUP, first, warm.hull.start_ns)
            yield _Piece(Kind.WARMUP, *warm.hull)
            first = warm.hull.end_ns
        start = self._set_up_end(first, end)
        if neighbour is None:
            yield from self._pass(
                first, start if start < end and self._sets_up(first, start) else first, end, last=True
            )
            return
        start = first if before and start < end and start - first <= FEW else start
        work = self._work_in(start, end)
        if after and len(work):
            # A cold step runs the loop's kernels, among others that libraries try out.
            step, symbols = slice(after.firsts[-2], after.ends[-2]), sequence.shapes if before else sequence.names
            wanted = np.unique(symbols[step][sequence[step].are(Role.SUBSTANTIAL)])
            if np.isin(wanted, symbols[work]).sum() >= MIN_SIMILARITY * max(len(wanted), 1):
                yield from (_Piece(Kind.SETUP, first, start), _Piece(Kind.WARMUP, start, end))
                return
        step_ns = self.busy_ns(neighbour.first, neighbour.end) / len(neighbour.firsts)
        work_ns = (self._busy_before_ns[work + 1] - self._busy_before_ns[work]).sum()
        if _is_model(sequence[start:end]) or work_ns >= len(neighbour.firsts) * step_ns:
            yield from self._pass(first, start, end, last=after is None)
        else:
            yield _Piece(
                Kind.TEARDOWN
                if not after
                else Kind.PAUSE
                if before and self._mostly_idle(first, end, before)
                else Kind.SETUP,
                first,
                end,
            )

    def _mostly_idle(self, first: int, end: int, before: Loop) -> bool:
        idle_ns = self._sequence.launches["start_ns"][end] - self._sequence.launches["end_ns"][first - 1]
        return bool(idle_ns >= PAUSE_STEPS * max(self.busy_ns(first, end), before.step_ns))

    def pieces(self) -> list[_Piece]:
        pieces: list[_Piece] = []
        for before, after in pairwise([None, *self._loops, None]):
            first, end = before.end if before else 0, after.first if after else len(self._sequence)
            pieces += self._between(first, end, before, after)
            if after:
                steady = int(after.firsts[after.warm_up_count]) if after.warm_up_count else after.first
                all_warm_up = self._warm_up.contains(after.firsts[-2:]).all() and after is not self._loops[-1]
                pieces += [
                    _Piece(Kind.WARMUP, after.first, steady),
                    _Piece(
                        Kind.WARMUP if all_warm_up else Kind.LOOP, steady, after.end, None if all_warm_up else after
                    ),
                ]
        merged: list[_Piece] = []
        for piece in (piece for piece in pieces if piece.end > piece.first):
            if merged and merged[-1].kind == piece.kind != Kind.LOOP:
                piece = piece._replace(first=merged.pop().first)
            merged.append(piece)
        return merged


def _usual_step_ns(loop: Loop) -> int:
    return int(np.median(np.diff(loop.edges_ns)))


def _idle_between(sequence: LaunchSequence, piece: _Piece, following: _Piece) -> Span:
    """From the end of one piece's work to the start of the next one's. With several streams, it can be negative."""
    end_ns = int(column(sequence[piece.first : piece.end].launches, "end_ns").max())
    next_ns = int(column(sequence[following.first : following.end].launches, "start_ns").min())
    if following.loop and piece.kind == Kind.WARMUP and following.loop.warm_up_count:
        next_ns = int(following.loop.edges_ns[0])
    if piece.loop:
        last_ns, step_ns = int(piece.loop.edges_ns[-1]), _usual_step_ns(piece.loop)
        next_ns = max(next_ns, last_ns)
        if end_ns - last_ns >= PAUSE_STEPS * step_ns and not piece.loop.tokens:
            end_ns = last_ns + step_ns  # a pause came in the middle of the last step
    return Span(end_ns, next_ns)


def _spans(sequence: LaunchSequence, pieces: list[_Piece], extent: Span) -> Iterator[tuple[_Piece, Span]]:
    """The pieces in GPU time, with a pause wherever the idle time between two is too long to belong to either."""
    start_ns = extent.start_ns
    for number, (piece, following) in enumerate(pairwise(pieces)):
        idle = _idle_between(sequence, piece, following)
        next_ns = min(max(idle.end_ns, start_ns), extent.end_ns)
        end_ns = min(max(idle.start_ns, start_ns), next_ns)
        steps_ns = [_usual_step_ns(part.loop) for part in pieces[number : number + 3] if part.loop][:1]
        between_work = piece.kind in WORKLOAD and following.kind in (*WORKLOAD, Kind.WARMUP)
        if not (between_work and steps_ns and next_ns - end_ns >= PAUSE_STEPS * steps_ns[0]):
            # The workload's ledger is kept clear of time that may belong to its neighbour.
            end_ns = next_ns = end_ns if piece.kind in WORKLOAD and following.kind != Kind.LOOP else next_ns
        yield piece, Span(start_ns, end_ns)
        yield _Piece(Kind.PAUSE, piece.end, piece.end), Span(end_ns, next_ns)
        start_ns = next_ns
    yield pieces[-1], Span(start_ns, extent.end_ns)


def find_segments(
    sequence: LaunchSequence, loops: list[Loop], warm_up: Spans, extent: Span, marked: bool = False
) -> list[RunSegment]:
    """They cover `extent` exactly. `warm_up` has the positions that the program calls warm-up.

    With `marked`, the user has said that the loops are the workload.
    """
    if not len(sequence):
        return [RunSegment(Kind.PASS, extent, None, 0)]
    segmenter = _Segmenter(sequence, loops, warm_up, marked)
    pieces = segmenter.pieces()
    busy_ns: Counter[Kind] = Counter()
    for piece in pieces:
        busy_ns[piece.kind] += segmenter.busy_ns(piece.first, piece.end)
    if loops and not marked and busy_ns[Kind.LOOP] < MIN_SHARE * busy_ns[Kind.PASS]:
        return find_segments(sequence, [], warm_up, extent)
    segments = [
        RunSegment(piece.kind, span, piece.loop, segmenter.busy_ns(piece.first, piece.end))
        for piece, span in _spans(sequence, pieces, extent)
        if span.length_ns > 0
    ]
    if [segment.kind for segment in segments if segment.kind != Kind.TEARDOWN] == [Kind.SETUP, Kind.PASS]:
        work = next(sequence[piece.first : piece.end] for piece in pieces if piece.kind == Kind.PASS)
        segments[1] = replace(segments[1], cold=has_layers(work))
    return segments or [RunSegment(Kind.PASS, extent, None, 0)]


def main_segment(segments: list[RunSegment]) -> RunSegment:
    """The workload: the loop that keeps the GPU busy longest, unless single passes dwarf all the loops."""
    busy_ns = {kind: sum(segment.busy_ns for segment in segments if segment.kind == kind) for kind in WORKLOAD}
    has_loop = any(segment.loop for segment in segments)
    kind = Kind.LOOP if has_loop and busy_ns[Kind.LOOP] >= (1 - MOST) * sum(busy_ns.values()) else Kind.PASS
    return max(
        [segment for segment in segments if segment.kind == kind] or segments, key=lambda segment: segment.busy_ns
    )
