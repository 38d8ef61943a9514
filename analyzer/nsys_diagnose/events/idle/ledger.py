"""Give every nanosecond between a GPU's first and last operation exactly one reason."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose.core import blocks, frames, parallel
from nsys_diagnose.core.arrays import Ints, among, column, columns, groups, run_starts, searched
from nsys_diagnose.core.intervals import FOREVER_NS, Spans, first_after
from nsys_diagnose.core.units import US
from nsys_diagnose.events.build import GpuTimeline, Timeline
from nsys_diagnose.events.clocks import NOTABLE_OFFSET_NS, PROMPT_NS, ClockFit
from nsys_diagnose.events.idle.after_sync import idle_after_sync
from nsys_diagnose.events.idle.early_starts import without_early_starts
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.interruptions import before_prefetches, short_pauses
from nsys_diagnose.events.launches import (
    NO_CALL,
    NO_THREAD,
    at_calls,
    in_launch_order,
    issued_by,
    pids_at,
    rows_by_stream,
)
from nsys_diagnose.events.lost_records import lost_in_trace
from nsys_diagnose.events.waits import NO_OP
from nsys_diagnose.model.causes import BUSY_REASONS, Cause, Reason
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.model.trace import OpKind

START_LATENCY_NS = 10 * US  # what any queued operation can take to start; longer, it is waiting for something
# What waits while the GPU runs another process. Copies have engines of their own, and go on.
_PREEMPTIBLE = (Reason.COMPUTE, Reason.COLLECTIVE, Reason.START_LATENCY, Reason.QUEUED)
_HIDEABLE = (Reason.DISPATCH, Reason.HOST_WORK)  # what queued work would have hidden


class _Awaited(NamedTuple):
    """For each operation, what explains the gap before it: see `_queued_at` and `_previous_on_other_thread`."""

    queued_ns: Ints
    thread: Ints
    stream: Ints
    previous: Ints


def _busy(gpu: GpuTimeline) -> dict[Reason, Spans]:
    ops, faults = gpu.ops, gpu.faults
    start_ns, end_ns, kind = columns(ops, "start_ns", "end_ns", "kind")

    def running(reason: Reason, block: slice) -> tuple[Ints, Ints, Ints]:
        rows = np.flatnonzero(among(kind[block], [op_kind for op_kind in OpKind if op_kind.reason == reason]))
        return start_ns[block][rows], end_ns[block][rows], rows + block.start

    whole = {reason: Spans.united(map(partial(running, reason), blocks.slices(ops.height))) for reason in BUSY_REASONS}
    whole[Reason.COMPUTE] = without_early_starts(gpu, whole[Reason.COMPUTE])
    pieces: dict[Reason, Spans] = {}
    for reason, spans in whole.items():
        for stronger in pieces.values():
            spans -= stronger
        pieces[reason] = spans
    # A device copy that faults spends nearly all its time waiting for pages.
    copies, onsets = whole[Reason.DEVICE_COPY], Spans.of(faults.start_ns, faults.start_ns + 1)
    stalled = pieces[Reason.DEVICE_COPY] & copies[copies.touches(onsets)] if len(faults) else Spans.of()
    migrating = Spans.merge([pieces[Reason.MIGRATION], stalled])
    return pieces | {Reason.MIGRATION: migrating, Reason.DEVICE_COPY: pieces[Reason.DEVICE_COPY] - stalled}


def _gaps(ops: pl.DataFrame) -> Callable[[slice], tuple[Spans, Spans]]:
    """Before the operations of a block: gaps tagged with the one that each waits for, and those after the last such."""
    start_ns, is_migration = column(ops, "start_ns"), among(column(ops, "kind"), [OpKind.MIGRATION])
    reach_ns = blocks.maxima_before(column(ops, "end_ns"), int(start_ns[0]))
    launched = blocks.rows_where(np.logical_not, is_migration) if is_migration.any() else None

    def in_block(rows: slice) -> tuple[Spans, Spans]:
        gaps = Spans.of(reach_ns(rows), start_ns[rows], np.arange(rows.start, rows.stop))
        if launched is None:
            return gaps, Spans.of()
        awaited = first_after(launched, gaps.tag.astype(np.int64))
        known = awaited != FOREVER_NS
        return Spans.of(gaps.start_ns[known], gaps.end_ns[known], awaited[known]), gaps[~known]

    return in_block


def _paging(gpu: GpuTimeline, calls: pl.DataFrame) -> Spans:
    pauses = short_pauses(Spans.cover(gpu.ops_of([OpKind.MIGRATION])))
    return Spans.overlay([gpu.faults, pauses, before_prefetches(gpu.migrations, calls)])


def _queued_at(ops: pl.DataFrame, calls: pl.DataFrame) -> Ints:
    """When each operation was in the queue at the latest. Without a launch record, its successors tell."""
    call = column(ops, "call")
    queued_ns = at_calls(calls, "end_ns", call)
    if call.min() == NO_CALL:
        for rows in rows_by_stream(ops).values():
            issued_ns = issued_by(blocks.taken(queued_ns, rows))
            for part in blocks.slices(len(rows)):
                unknown = call[rows[part]] == NO_CALL
                queued_ns[rows[part][unknown]] = issued_ns[part][unknown]
    return queued_ns


def _previous_on_other_thread(ops: pl.DataFrame) -> Ints:
    """For each operation, the row of its process's one before it if another thread launched that, or else NO_OP."""
    previous, thread = blocks.full(ops.height, NO_OP, np.int32), column(ops, "thread")
    last: dict[int, Ints] = {}
    """By process, the end of its latest run."""
    for block in blocks.slices(ops.height - 1):
        # Only the ends of each thread's runs can be next to another thread's operation.
        ends = block.start + np.flatnonzero(thread[1:][block] != thread[:-1][block])
        ends = np.column_stack([ends, ends + 1]).ravel()
        for pid, in_process in groups(np.where(thread[ends] == NO_THREAD, -1, column(ops, "pid")[ends])):
            rows = np.append(last.get(pid, ends[:0]), ends[in_process])
            changes, last[pid] = np.flatnonzero(np.diff(thread[rows])), rows[-1:]
            previous[rows[changes + 1]] = rows[changes]
    return previous


def _after_lost_launches(gaps: Spans, gpu: GpuTimeline, calls: pl.DataFrame, lost_ns: Ints) -> Spans:
    """The parts of gaps in which the GPU may have run a launch whose record is lost."""
    if not len(lost_ns) or not len(gaps):
        return Spans.of()
    first_lost_ns = first_after(lost_ns, at_calls(calls, "start_ns", gpu.latest_call[gaps.tag - 1], -FOREVER_NS))
    return Spans.of(np.maximum(first_lost_ns, gaps.start_ns), gaps.end_ns)


def _drained_by(pieces: dict[Reason, Spans], gpu: GpuTimeline, timeline: Timeline) -> Spans:
    """The dispatch and host work that queued work would have hidden, tagged with the call that drained the queue."""
    calls, blocking, ops = timeline.host.calls, blocks.true_rows(timeline.blocking), gpu.ops
    blocking = blocking[np.isin(pids_at(calls, blocking), list(gpu.pids))]
    blocking = blocking[np.argsort(at_calls(calls, "end_ns", blocking), kind="stable")]
    start_ns, end_ns = (at_calls(calls, name, blocking) for name in ("start_ns", "end_ns"))
    # A call's own copy could not have hidden later host work, so only other work counts as waiting.
    work = (Reason.COMPUTE, Reason.COLLECTIVE, Reason.DEVICE_COPY)
    waited_ns = np.sum([pieces[kind].covered_between(start_ns, end_ns) for kind in work], axis=0)
    exposed = []
    unhidden = Spans.merge(pieces[reason] for reason in (*Cause.INITIALIZATION.reasons, Reason.REQUEST_WAIT))
    for pid, in_process in groups(pids_at(calls, blocking)):
        issued = in_launch_order(ops, pid, "start_ns", "launch_ns")
        if issued.is_empty():
            continue
        issued = frames.taken(issued, run_starts(column(issued, "call")))  # a graph's nodes share one launch
        launch_ns = column(issued, "launch_ns")
        lag_ns = blocks.mapped(
            np.subtract, column(issued, "start_ns"), at_calls(calls, "end_ns", column(issued, "call"))
        )
        idle = [pieces[reason] for reason in _HIDEABLE]
        if len(gpu.pids) > 1:
            idle = [spans[among(blocks.taken(column(ops, "pid"), spans.tag), [pid])] for spans in idle]
        own = blocking[in_process]
        stops = own, end_ns[in_process], waited_ns[in_process]
        exposed.append(idle_after_sync(idle, unhidden, *stops, launch_ns, lag_ns))
    return Spans.merge(exposed)


def _explain(
    gaps: Spans, awaited: _Awaited, activity: HostActivity, clock: ClockFit, paging: Spans
) -> defaultdict[Reason, list[Spans]]:
    by_reason: defaultdict[Reason, list[Spans]] = defaultdict(list)

    def take(reason: Reason, spans: Spans, evidence: Spans) -> Spans:
        by_reason[reason].append(spans & evidence)
        return spans - evidence

    split_ns = np.clip(awaited.queued_ns[gaps.tag], gaps.start_ns, gaps.end_ns)
    started_ns = np.minimum(split_ns + START_LATENCY_NS, gaps.end_ns)
    by_reason[Reason.START_LATENCY].append(Spans.of(split_ns, started_ns, gaps.tag))
    queued = take(Reason.PAGE_FAULT, Spans.of(started_ns, gaps.end_ns, gaps.tag), paging)
    if clock.misfits_ns.max() > NOTABLE_OFFSET_NS:
        # Where the clock has wandered, a wait this short may as well have been before the launch.
        misfit_ns = clock.misfits_at(queued.end_ns)
        doubt_ns = np.where(misfit_ns > NOTABLE_OFFSET_NS, misfit_ns + PROMPT_NS, 0)
        doubtful = Spans.of(queued.start_ns, np.minimum(queued.start_ns + doubt_ns, queued.end_ns))
        queued = take(Reason.CLOCK, queued, doubtful)
    by_reason[Reason.QUEUED].append(queued)

    late = take(Reason.PAGE_FAULT, Spans.of(gaps.start_ns, split_ns, gaps.tag), paging)
    if (unlaunched := awaited.thread[late.tag] == NO_THREAD).any():
        by_reason[Reason.NO_LAUNCH].append(late[unlaunched])
        late = late[~unlaunched]
    previous = awaited.previous[late.tag]
    previous_thread, same_stream = np.full(len(late), NO_THREAD), np.zeros(len(late), dtype=np.bool_)
    after = np.flatnonzero(previous != NO_OP)
    previous_thread[after] = awaited.thread[previous[after]]
    same_stream[after] = awaited.stream[previous[after]] == awaited.stream[late.tag[after]]
    for reason, spans in activity.explain(late, awaited.thread[late.tag], previous_thread, same_stream).items():
        by_reason[reason].append(spans)
    return by_reason


def _idle(
    gpu: GpuTimeline, calls: pl.DataFrame, activity: HostActivity, lost_ns: Ints, mostly_dropped: bool
) -> dict[Reason, Spans]:
    ops, gaps_before, paging = gpu.ops, _gaps(gpu.ops), _paging(gpu, calls)
    awaited = _Awaited(
        _queued_at(ops, calls), column(ops, "thread"), column(ops, "stream"), _previous_on_other_thread(ops)
    )

    def in_block(rows: slice) -> list[NDArray[Any]]:
        gaps, trailing = gaps_before(rows)
        untraced, gaps = gaps & gpu.untraced, gaps - gpu.untraced
        dropped, gaps = (gaps, Spans.of()) if mostly_dropped else (Spans.of(), gaps)
        unknown = _after_lost_launches(gaps, gpu, calls, lost_ns)
        by_reason = _explain(gaps - unknown, awaited, activity, gpu.clock, paging)
        by_reason[Reason.PAGE_FAULT].append(trailing & paging)
        by_reason[Reason.HOST_PAGING].append(trailing - paging)
        by_reason[Reason.LOST_RECORD].append(gaps & unknown)
        by_reason[Reason.DROPPED].append(dropped)
        by_reason[Reason.NOT_TRACED].append(untraced)
        return [values for reason in Reason for values in Spans.merge(by_reason[reason]).columns]

    columns = iter(blocks.joined_columns(blocks.each(in_block, ops.height)))
    return {reason: Spans(*islice(columns, 3)) for reason in Reason}


def _with_switches(pieces: dict[Reason, Spans], away: Spans) -> dict[Reason, Spans]:
    """A preempted kernel's record spans the other process's time slice, which is not this program's compute."""
    taken = Spans.merge(pieces[reason] & away for reason in _PREEMPTIBLE)
    return pieces | {reason: pieces[reason] - away for reason in _PREEMPTIBLE} | {Reason.SWITCHED_OUT: taken}


def _build_ledger(timeline: Timeline, activity: HostActivity, gpu: GpuTimeline) -> Ledger:
    calls, lost = timeline.host.calls, timeline.lost_calls
    lost = lost[np.isin(pids_at(calls, lost), list(gpu.pids))] if len(lost) else lost
    mostly_dropped = timeline.is_thinned or lost_in_trace(timeline).events is not None
    pieces = _idle(gpu, calls, activity, at_calls(calls, "start_ns", lost), mostly_dropped) | _busy(gpu)
    drained_by = _drained_by(pieces, gpu, timeline)
    start_ns = column(gpu.ops, "start_ns")
    awaited = blocks.mapped(lambda end_ns: searched(start_ns, end_ns).astype(np.int32), drained_by.end_ns)
    after_sync = Spans.of(drained_by.start_ns, drained_by.end_ns, awaited)
    remaining = {reason: pieces[reason] - drained_by for reason in _HIDEABLE}
    pieces = _with_switches(pieces | remaining | {Reason.AFTER_SYNC: after_sync}, gpu.switched_out)
    # Those of a block or less are still in memory, and over many GPUs they add up.
    kept = {reason: Spans.joined([own]) if blocks.is_one(len(own)) else own for reason, own in pieces.items()}
    return Ledger(kept, drained_by)


def build_ledgers(timeline: Timeline, activity: HostActivity) -> list[Ledger]:
    """One for each GPU."""
    return parallel.each(partial(_build_ledger, timeline, activity), timeline.gpus)
