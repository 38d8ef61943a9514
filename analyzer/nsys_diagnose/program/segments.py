"""A GPU's time as segments that add up to it, and which of them is the workload."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.program.cuts import MIN_PART_SHARE, MIN_SHARE, PAUSE_STEPS
from nsys_diagnose.program.labelling import Kind, Labeller, Piece
from nsys_diagnose.program.loops import Loop
from nsys_diagnose.program.sequence import LaunchSequence, Role
from nsys_diagnose.program.step_evidence import is_whole_model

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
    number: int | None = None
    """Of its loop, from 1. Runs of the same work share one."""

    @property
    def timed(self) -> Span:
        return self.loop.timed if self.loop else self.span


def _usual_step_ns(loop: Loop) -> int:
    return int(np.median(np.diff(loop.edges_ns)))


def _idle_between(sequence: LaunchSequence, piece: Piece, following: Piece) -> Span:
    """From the end of one piece's work to the start of the next one's. With several streams, it can be negative."""
    end_ns = int(sequence[piece.first : piece.end].end_ns.max())
    next_ns = int(sequence[following.first : following.end].start_ns.min())
    if following.loop and piece.kind == Kind.WARMUP and (following.loop.warm_up_count or next_ns < end_ns):
        next_ns = int(following.loop.edges_ns[0])
    if piece.loop:
        last_ns, step_ns = int(piece.loop.edges_ns[-1]), _usual_step_ns(piece.loop)
        next_ns = max(next_ns, last_ns)
        if end_ns - last_ns >= PAUSE_STEPS * step_ns and not piece.loop.tokens:
            end_ns = last_ns + step_ns  # a pause came in the middle of the last step
    return Span(end_ns, next_ns)


def _spans(sequence: LaunchSequence, pieces: list[Piece], extent: Span) -> Iterator[tuple[Piece, Span]]:
    """The pieces in GPU time, with a pause wherever the idle time between two is too long to belong to either."""
    start_ns = extent.start_ns
    for number, (piece, following) in enumerate(pairwise(pieces)):
        idle = _idle_between(sequence, piece, following)
        next_ns = min(max(idle.end_ns, start_ns), extent.end_ns)
        end_ns = min(max(idle.start_ns, start_ns), next_ns)
        steps_ns = [_usual_step_ns(part.loop) for part in pieces[number : number + 3] if part.loop][:1]
        between_work = piece.kind in WORKLOAD and following.kind in (*WORKLOAD, Kind.WARMUP)
        is_long = between_work and steps_ns and next_ns - end_ns >= PAUSE_STEPS * steps_ns[0]
        if not (is_long or (piece.loop and piece.loop.cut_off)):
            # The workload's ledger is kept clear of time that may belong to its neighbour.
            end_ns = next_ns = end_ns if piece.kind in WORKLOAD and following.kind != Kind.LOOP else next_ns
        if piece.kind in (Kind.LEFT_OVER, Kind.WARMUP) and sequence[piece.end - 1 : piece.end].count(Role.LEFT_OVER):
            end_ns = next_ns = min(max(idle.start_ns, start_ns), next_ns)  # the capture saw the host being late
        yield piece, Span(start_ns, end_ns)
        yield Piece(Kind.PAUSE, piece.end, piece.end), Span(end_ns, next_ns)
        start_ns = next_ns
    last, end_ns = pieces[-1], extent.end_ns
    if last.loop:  # pages can go on migrating long after the last launch
        done_ns = max(int(sequence[last.first : last.end].end_ns.max()), start_ns, int(last.loop.edges_ns[-1]))
        end_ns = done_ns if end_ns - done_ns >= PAUSE_STEPS * _usual_step_ns(last.loop) else end_ns
    yield last, Span(start_ns, end_ns)
    yield Piece(Kind.TEARDOWN, last.end, last.end), Span(end_ns, extent.end_ns)


def _numbered(sequence: LaunchSequence, segments: list[RunSegment]) -> Iterator[RunSegment]:
    latest: dict[int, Loop] = {}
    for segment in segments:
        if (loop := segment.loop) is None:
            yield segment
            continue
        alike = (
            number
            for number, own in latest.items()
            if (loop.branch is own.branch and loop.resumes)
            or (loop.does_as(own, sequence) and loop.keeps_pace_with(own))
        )
        if before := latest.pop(number := next(alike, len(latest) + 1), None):
            loop = replace(loop, first_number=before.first_number + len(before.firsts))
        latest = {number: loop, **latest}
        yield replace(segment, loop=loop, number=number)


def find_segments(
    sequence: LaunchSequence, loops: list[Loop], warm_up: Spans, extent: Span, marked: bool = False
) -> list[RunSegment]:
    """They cover `extent` exactly. `warm_up` has the positions that the program calls warm-up.

    With `marked`, the user has said that the loops are the workload.
    """
    if not len(sequence):
        return [RunSegment(Kind.PASS, extent, None, 0)]
    labeller = Labeller(sequence, loops, warm_up, marked)
    pieces = labeller.pieces()
    busy_ns: Counter[Kind] = Counter()
    for piece in pieces:
        busy_ns[piece.kind] += labeller.busy_ns(piece.first, piece.end)
    if loops and not marked and busy_ns[Kind.LOOP] < MIN_SHARE * (busy_ns[Kind.PASS] + busy_ns[Kind.WARMUP]):
        return find_segments(sequence, [], warm_up, extent)
    segments = [
        RunSegment(piece.kind, span, piece.loop, labeller.busy_ns(piece.first, piece.end))
        for piece, span in _spans(sequence, pieces, extent)
        if span.length_ns > 0
    ]
    if [segment.kind for segment in segments if segment.kind != Kind.TEARDOWN] == [Kind.SETUP, Kind.PASS]:
        work = next(sequence[piece.first : piece.end] for piece in pieces if piece.kind == Kind.PASS)
        segments[1] = replace(segments[1], cold=is_whole_model(work))
    return list(_numbered(sequence, segments)) or [RunSegment(Kind.PASS, extent, None, 0)]


def main_segment(segments: list[RunSegment]) -> RunSegment:
    """The workload: the loop that keeps the GPU busy longest, unless single passes dwarf all the loops."""
    busy_ns = {kind: sum(segment.busy_ns for segment in segments if segment.kind == kind) for kind in WORKLOAD}
    has_loop = any(segment.loop for segment in segments)
    kind = Kind.LOOP if has_loop and busy_ns[Kind.LOOP] >= MIN_PART_SHARE * sum(busy_ns.values()) else Kind.PASS
    return max(
        [segment for segment in segments if segment.kind == kind] or segments, key=lambda segment: segment.busy_ns
    )


def workload(segments: list[RunSegment], main: RunSegment) -> list[RunSegment]:
    """What the verdict is about: each loop's timed steps, each pass, and each pause within a loop.

    Set-up and warm-up are left out wherever they are, and so are pauses between two loops and trifles beside `main`.
    """
    work = [replace(own, span=own.timed) for own in segments if own.kind in WORKLOAD]
    loops, taken = [own for own in work if own.loop], Spans.union(*np.array([own.span for own in work]).T)
    for row, after in enumerate(loops):
        before = next((own for own in reversed(loops[:row]) if own.number == after.number), None)
        if before and after.loop and after.loop.resumes:
            left = taken.complement(Span(before.span.end_ns, after.span.start_ns))
            gaps = map(Span, left.start_ns.tolist(), left.end_ns.tolist())
            work += [RunSegment(Kind.PAUSE, gap, None, 0, number=after.number) for gap in gaps]

    def key(own: RunSegment) -> tuple[Kind, int | None, Span | None]:
        """Short passes before the main loop are its start-up, such as an autotuner's trials, however many they are."""
        return own.kind, own.number, own.span if own.kind == Kind.PASS and own.span < main.span else None

    kinds = grouped((key(own), own.span.length_ns) for own in work)
    least_ns = MIN_SHARE * sum(own.span.length_ns for own in work)
    kept = (own for own in work if own.number == main.number or sum(kinds[key(own)]) >= least_ns)
    return sorted(kept, key=lambda own: own.span)
