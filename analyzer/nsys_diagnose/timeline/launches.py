"""Join each GPU operation to the call that launched it, and find launches whose operation is missing."""

import numpy as np
import polars as pl

from nsys_diagnose.timeline.intervals import FOREVER_NS, Flags, Ints, Spans, among, column, groups
from nsys_diagnose.trace import THREADS_PER_PID, CallKind, OpKind, Trace

NO_CALL = -1
MIN_LOST_COPIES = 3
DENSE_RATIO = 16  # ids for each recorded call, up to which a table of all ids is worth its memory


def call_rows(calls: pl.DataFrame, pid: Ints, correlation: Ints) -> Ints:
    """The row of `calls` for each process and correlation id, or NO_CALL."""
    if calls.is_empty() or not len(pid):
        return np.full(len(pid), NO_CALL)
    keys = (column(calls, "thread") // THREADS_PER_PID << 32) | column(calls, "correlation")
    wanted = (pid.astype(np.int64) << 32) | correlation
    low, high = int(keys.min()), int(keys.max())
    if high - low < DENSE_RATIO * len(keys):  # one process numbers its calls closely, so a table beats a search
        table = np.full(high - low + 2, NO_CALL, dtype=np.int32)
        table[keys - low] = np.arange(len(keys), dtype=np.int32)
        wanted -= low
        wanted[(wanted < 0) | (wanted > high - low) | (correlation == 0)] = -1
        rows: Ints = table[wanted].astype(np.int64)
        return rows
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where((keys[found] == wanted) & (correlation != 0), order[found], NO_CALL)


def with_calls(trace: Trace) -> pl.DataFrame:
    """`trace.ops` with `call`, the row of its launch in `trace.calls`, in place of `correlation`."""
    rows = call_rows(trace.calls, column(trace.ops, "pid"), column(trace.ops, "correlation"))
    rows[column(trace.ops, "kind") == OpKind.MIGRATION] = NO_CALL  # their ids are not those of launches
    return trace.ops.drop("correlation").with_columns(call=pl.Series(rows.astype(np.int32)))


def at_calls(calls: pl.DataFrame, name: str, rows: Ints, missing: int = FOREVER_NS) -> Ints:
    """A column of `calls` at `rows`, with `missing` for NO_CALL."""
    if calls.is_empty():
        return np.full(len(rows), missing)
    values = column(calls, name)[rows]
    values[rows == NO_CALL] = missing
    return values


def stream_keys(frame: pl.DataFrame) -> Ints:
    """One number for each stream of each process."""
    return (column(frame, "pid").astype(np.int64) << 32) + column(frame, "stream")


def streams_of(ops: pl.DataFrame) -> list[Ints]:
    """The rows of each stream, among the operations of several GPUs."""
    keys = stream_keys(ops)
    return [rows[own] for _, rows in groups(column(ops, "gpu")) for _, own in groups(keys[rows])]


def issued_by(times_ns: Ints) -> Ints:
    """Launch times of one stream's operations, made monotonic: each was issued before any that follows it."""
    return np.minimum.accumulate(times_ns[::-1])[::-1]


def has_operation(calls: pl.DataFrame, ops: pl.DataFrame) -> Flags:
    flags = np.zeros(calls.height + 1, dtype=np.bool_)
    flags[column(ops, "call")] = True  # NO_CALL lands in the spare last place
    return flags[:-1]


def _captures(calls: pl.DataFrame) -> Spans:
    """When a process was recording a CUDA graph, so that its launches ran nothing."""
    marks = calls.filter(pl.col("kind").is_in([CallKind.CAPTURE_BEGIN, CallKind.CAPTURE_END]))
    marks = marks.with_columns(pl.col("end_ns").shift(-1, fill_value=FOREVER_NS).over("thread"))
    return Spans.cover(marks.filter(kind=int(CallKind.CAPTURE_BEGIN)))


def lost_launches(calls: pl.DataFrame, launched: Flags) -> Ints:
    """Rows of launches that must have run, yet have no GPU record. `launched` marks calls that have one."""
    kind, start_ns, end_ns = column(calls, "kind"), column(calls, "start_ns"), column(calls, "end_ns")
    # A copy of no bytes, or between host buffers, has no record. So copies are lost only if none has one.
    copies = among(kind, (CallKind.COPY, CallKind.ASYNC_COPY))
    all_lost = copies.sum() >= MIN_LOST_COPIES and not launched[copies].any()
    orphan = ((kind == CallKind.LAUNCH) | (copies & all_lost)) & ~launched & ~calls["failed"].to_numpy()
    if not orphan.any():
        return np.flatnonzero(orphan)
    thread = column(calls, "thread")
    lost = []
    for _, rows in groups(thread // THREADS_PER_PID):
        suspects, recorded = rows[orphan[rows]], rows[launched[rows]]
        # An event can be older than the launch, so waiting for one proves nothing about work still in flight.
        proof = [CallKind.DEVICE_SYNC, CallKind.STREAM_SYNC, CallKind.COPY]
        syncs = rows[among(kind[rows], proof if len(recorded) else [*proof, CallKind.EVENT_SYNC])]
        waits = rows[kind[rows] == CallKind.EVENT_SYNC]
        proven_until = max(syncs.max(initial=-1), min(waits.max(initial=-1), recorded.max(initial=-1)))
        suspects = suspects[suspects < proven_until]
        suspects = suspects[~_captures(calls[rows]).contains(start_ns[suspects])]
        for own_thread, own in groups(thread[suspects]):
            # A runtime call and the driver call inside it have two ids, and only one gets the operation.
            partners = recorded[thread[recorded] == own_thread]
            shared_ns = Spans.union(start_ns[partners], end_ns[partners]).covered_between(
                start_ns[suspects[own]], end_ns[suspects[own]]
            )
            lost.append(suspects[own][shared_ns == 0])
    return np.sort(np.concatenate(lost)) if lost else np.empty(0, dtype=np.int64)
