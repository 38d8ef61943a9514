"""Give every nanosecond between a GPU's first and last operation exactly one reason."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose import parallel
from nsys_diagnose.arrays import Flags, Ints, among, column, groups, run_starts
from nsys_diagnose.causes import BUSY_REASONS, Cause, Reason
from nsys_diagnose.timeline.clocks import NOTABLE_OFFSET_NS, ClockFit
from nsys_diagnose.timeline.host import NO_THREAD, HostActivity
from nsys_diagnose.timeline.intervals import FOREVER_NS, Span, Spans, first_after
from nsys_diagnose.timeline.launches import NO_CALL, at_calls, in_launch_order, issued_by, stream_keys
from nsys_diagnose.timeline.lead import lost_lead
from nsys_diagnose.trace import COMPUTE_KINDS, THREADS_PER_PID, OpKind
from nsys_diagnose.units import US

START_LATENCY_NS = 10 * US  # what any queued operation can take to start; longer, it is waiting for something
MIGRATION_PAUSE_NS = 100 * US  # between two migrations of one run, the driver is handling the next fault

BUSY_KINDS: dict[Reason, tuple[OpKind, ...]] = {
    Reason.COMPUTE: COMPUTE_KINDS,
    Reason.COLLECTIVE: (OpKind.COLLECTIVE, OpKind.PEER),
    Reason.H2D_COPY: (OpKind.H2D,),
    Reason.D2H_COPY: (OpKind.D2H,),
    Reason.MIGRATION: (OpKind.MIGRATION,),
    Reason.DEVICE_COPY: (OpKind.DEVICE_COPY, OpKind.MEMSET),
}


@dataclass(frozen=True)
class Ledger:
    pieces: dict[Reason, Spans]
    """Tags are rows of the GPU's operations: the one that ran, or the one that the GPU was waiting for.
    LOST_LEAD is the exception: its tags are the rows of the blocking calls."""
    _totals_ns: dict[Span, dict[Reason, int]] = field(default_factory=dict)

    def within_cause(self, cause: Cause, spans: Spans) -> Spans:
        return Spans.merge(pieces & spans for reason, pieces in self.pieces.items() if reason.cause == cause)

    def by_reason(self, span: Span) -> Mapping[Reason, int]:
        if span not in self._totals_ns:
            self._totals_ns[span] = {reason: spans.clip(span).total_ns for reason, spans in self.pieces.items()}
        return self._totals_ns[span]

    def by_cause(self, span: Span) -> dict[Cause, int]:
        found = dict.fromkeys(Cause, 0)
        for reason, time_ns in self.by_reason(span).items():
            found[reason.cause] += time_ns
        return found

    def between(self, edges_ns: Ints) -> dict[Cause, Ints]:
        """Time by cause between each edge and the next."""
        found = {cause: np.zeros(len(edges_ns) - 1, dtype=np.int64) for cause in Cause}
        span = Span(int(edges_ns[0]), int(edges_ns[-1]))
        for reason, spans in self.pieces.items():
            if len(inside := spans.clip(span)):
                found[reason.cause] += np.diff(inside.covered_before(edges_ns))
        return found


class _Awaited(NamedTuple):
    """For each operation, what explains the gap before it: see `_queued_at` and `_handovers`."""

    queued_ns: Ints
    thread: Ints
    other: Ints
    same_stream: Flags


def _busy(ops: pl.DataFrame) -> dict[Reason, Spans]:
    start_ns, end_ns, kind = column(ops, "start_ns"), column(ops, "end_ns"), column(ops, "kind")
    pieces: dict[Reason, Spans] = {}
    for reason in BUSY_REASONS:
        rows = np.flatnonzero(among(kind, BUSY_KINDS[reason]))
        spans = Spans.union(start_ns[rows], end_ns[rows], rows)
        for stronger in pieces.values():
            spans -= stronger
        pieces[reason] = spans
    return pieces


def _gaps(ops: pl.DataFrame) -> tuple[Spans, Spans]:
    """Idle gaps tagged with the operation that each waits for, and the gaps after the last such operation."""
    start_ns = column(ops, "start_ns")
    gaps = Spans.of(np.maximum.accumulate(column(ops, "end_ns"))[:-1], start_ns[1:], np.arange(1, ops.height))
    migration = column(ops, "kind") == OpKind.MIGRATION
    if not migration.any():
        return gaps, Spans.of()
    awaited = first_after(np.flatnonzero(~migration), gaps.tag.astype(np.int64))
    known = awaited != FOREVER_NS
    return Spans.of(gaps.start_ns[known], gaps.end_ns[known], awaited[known]), gaps[~known]


def _paging(ops: pl.DataFrame, faults: Spans) -> Spans:
    migrations = Spans.cover(ops.filter(kind=int(OpKind.MIGRATION)))
    pauses = Spans.of(migrations.end_ns[:-1], migrations.start_ns[1:])
    return Spans.merge([faults, pauses[pauses.length_ns <= MIGRATION_PAUSE_NS]])


def _queued_at(ops: pl.DataFrame, calls: pl.DataFrame) -> Ints:
    """When each operation was in the queue at the latest. Without a launch record, its successors tell."""
    call = column(ops, "call")
    queued_ns = at_calls(calls, "end_ns", call)
    if (call == NO_CALL).any():
        for _, rows in groups(stream_keys(ops)):
            queued_ns[rows] = np.where(call[rows] == NO_CALL, issued_by(queued_ns[rows]), queued_ns[rows])
    return queued_ns


def _handovers(ops: pl.DataFrame, thread: Ints) -> tuple[Ints, Flags]:
    """For each operation, the other thread of its process that launched the one before, and if on its stream."""
    other, same_stream = np.full(ops.height, NO_THREAD), np.zeros(ops.height, dtype=np.bool_)
    stream = column(ops, "stream")
    # Only the ends of each thread's runs can be next to another thread's operation.
    ends = np.flatnonzero(thread[1:] != thread[:-1])
    ends = np.column_stack([ends, ends + 1]).ravel()
    for _, own in groups(np.where(thread[ends] == NO_THREAD, -1, column(ops, "pid")[ends])):
        rows = ends[own]
        changes = np.flatnonzero(np.diff(thread[rows]))
        before, after = rows[changes], rows[changes + 1]
        other[after], same_stream[after] = thread[before], stream[before] == stream[after]
    return other, same_stream


def _unknown(gaps: Spans, ops: pl.DataFrame, calls: pl.DataFrame, lost_ns: Ints) -> Spans:
    """A launch that was lost after the last one to run may be what filled the gap."""
    if not len(lost_ns) or not len(gaps):
        return Spans.of()
    ran_ns = np.maximum.accumulate(at_calls(calls, "start_ns", column(ops, "call"), missing=-FOREVER_NS))
    first_lost_ns = first_after(lost_ns, ran_ns[gaps.tag - 1])
    return Spans.of(np.maximum(first_lost_ns, gaps.start_ns), gaps.end_ns)


def _charge_syncs(pieces: dict[Reason, Spans], ops: pl.DataFrame, calls: pl.DataFrame, host: HostActivity) -> None:
    blocking = np.flatnonzero(host.blocking)
    start_ns, end_ns = column(calls, "start_ns"), column(calls, "end_ns")
    blocking = blocking[np.argsort(end_ns[blocking], kind="stable")]
    # A call's own transfer is no lead that it lost, so only other work counts as waiting.
    work = (Reason.COMPUTE, Reason.COLLECTIVE, Reason.DEVICE_COPY)
    waited_ns = np.sum([pieces[kind].covered_between(start_ns[blocking], end_ns[blocking]) for kind in work], axis=0)
    pid = column(ops, "pid")
    hideable = Spans.merge([pieces[Reason.DISPATCH], pieces[Reason.HOST_WORK]])
    found = []
    for own_pid, own in groups(column(calls, "thread")[blocking] // THREADS_PER_PID):
        issued = in_launch_order(ops, own_pid, "start_ns")
        if issued.is_empty():
            continue
        call, began_ns = column(issued, "call"), column(issued, "start_ns")
        if not (first := run_starts(call)).all():  # a graph's nodes share one launch
            call, began_ns = call[first], began_ns[first]
        launch_ns, lag_ns = start_ns[call], began_ns - end_ns[call]
        idle = hideable if (pid == own_pid).all() else hideable[pid[hideable.tag] == own_pid]
        found.append(lost_lead(idle, blocking[own], end_ns[blocking[own]], waited_ns[own], launch_ns, lag_ns))
    pieces[Reason.LOST_LEAD] = Spans.merge(found)
    pieces[Reason.DISPATCH] -= pieces[Reason.LOST_LEAD]
    pieces[Reason.HOST_WORK] -= pieces[Reason.LOST_LEAD]


def _explain(
    gaps: Spans, awaited: _Awaited, host: HostActivity, clock: ClockFit, paging: Spans
) -> defaultdict[Reason, list[Spans]]:
    found: defaultdict[Reason, list[Spans]] = defaultdict(list)

    def take(reason: Reason, spans: Spans, evidence: Spans) -> Spans:
        found[reason].append(spans & evidence)
        return spans - evidence

    split_ns = np.clip(awaited.queued_ns[gaps.tag], gaps.start_ns, gaps.end_ns)
    started_ns = np.minimum(split_ns + START_LATENCY_NS, gaps.end_ns)
    found[Reason.START_LATENCY].append(Spans.of(split_ns, started_ns, gaps.tag))
    queued = take(Reason.PAGE_FAULT, Spans.of(started_ns, gaps.end_ns, gaps.tag), paging)
    if clock.misfit_ns > NOTABLE_OFFSET_NS:
        # With a drifting clock, a wait this short may as well have been before the launch.
        doubtful = Spans.of(queued.start_ns, np.minimum(queued.start_ns + clock.misfit_ns, queued.end_ns))
        queued = take(Reason.CLOCK, queued, doubtful)
    found[Reason.QUEUED].append(queued)

    late = take(Reason.PAGE_FAULT, Spans.of(gaps.start_ns, split_ns, gaps.tag), paging)
    if (unlaunched := awaited.thread[late.tag] == NO_THREAD).any():
        found[Reason.NO_LAUNCH].append(late[unlaunched])
        late = late[~unlaunched]
    rows = late.tag
    for reason, spans in host.explain_all(
        late, awaited.thread[rows], awaited.other[rows], awaited.same_stream[rows]
    ).items():
        found[reason].append(spans)
    return found


def _idle(
    ops: pl.DataFrame, calls: pl.DataFrame, host: HostActivity, clock: ClockFit, faults: Spans, lost_ns: Ints
) -> dict[Reason, Spans]:
    gaps, trailing = _gaps(ops)
    paging, unknown = _paging(ops, faults), _unknown(gaps, ops, calls, lost_ns)
    unlaunched = {
        Reason.PAGE_FAULT: [trailing & paging],
        Reason.HOST_PAGING: [trailing - paging],
        Reason.LOST_RECORD: [gaps & unknown],
    }
    gaps -= unknown
    thread = at_calls(calls, "thread", column(ops, "call"), NO_THREAD)
    awaited = _Awaited(_queued_at(ops, calls), thread, *_handovers(ops, thread))
    parts = [
        unlaunched,
        *parallel.in_slices(lambda rows: _explain(gaps[rows], awaited, host, clock, paging), len(gaps)),
    ]

    def gathered(reason: Reason) -> Spans:
        return Spans.merge([spans for part in parts for spans in part.pop(reason, [])])

    return dict(zip(Reason, parallel.each(gathered, Reason), strict=True))


def build_ledger(
    ops: pl.DataFrame, calls: pl.DataFrame, host: HostActivity, clock: ClockFit, faults: Spans, lost_ns: Ints
) -> Ledger:
    """`ops` are one GPU's, on the host's clock. `lost_ns` are the times of its processes' lost launches."""
    with parallel.threads() as pool:
        busy = pool.submit(_busy, ops)
        pieces = _idle(ops, calls, host, clock, faults, lost_ns) | busy.result()
    _charge_syncs(pieces, ops, calls, host)
    return Ledger(pieces)
