"""Join each GPU operation to the call that launched it, and find launches whose operation is missing."""

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose import parallel
from nsys_diagnose.arrays import Flags, Ints, among, column, groups, sorting_order
from nsys_diagnose.timeline.intervals import FOREVER_NS, Spans
from nsys_diagnose.trace import THREADS_PER_PID, CallKind, OpKind, Trace

NO_CALL = -1
MIN_LOST_COPIES = 3  # one or two may well have had nothing to copy


def call_rows(calls: pl.DataFrame, pid: Ints, correlation: Ints) -> NDArray[np.int32]:
    """The row of `calls` for each process and correlation id, or NO_CALL."""
    if calls.is_empty() or not len(pid):
        return np.full(len(pid), NO_CALL, dtype=np.int32)
    keys = column(calls, "thread") // THREADS_PER_PID
    keys <<= 32
    keys |= column(calls, "correlation")
    order = sorting_order(keys)
    keys = keys if order is None else keys[order]

    def find(rows: slice) -> NDArray[np.int32]:
        wanted = (pid[rows].astype(np.int64) << 32) | correlation[rows]
        found = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
        known = (keys[found] == wanted) & (correlation[rows] != 0)
        return np.where(known, found if order is None else order[found], NO_CALL).astype(np.int32)

    return np.concatenate(parallel.in_slices(find, len(pid)))


def with_calls(trace: Trace) -> pl.DataFrame:
    """`trace.ops` with `call`, the row of its launch in `trace.calls`, in place of `correlation`."""
    rows = call_rows(trace.calls, column(trace.ops, "pid"), column(trace.ops, "correlation"))
    rows[column(trace.ops, "kind") == OpKind.MIGRATION] = NO_CALL  # their ids are not those of launches
    return trace.ops.drop("correlation").with_columns(call=pl.Series(rows))


def at_calls(calls: pl.DataFrame, name: str, rows: Ints, missing: int = FOREVER_NS) -> Ints:
    """A column of `calls` at `rows`, with `missing` for NO_CALL."""
    if calls.is_empty():
        return np.full(len(rows), missing)
    values = column(calls, name)[rows]
    values[rows == NO_CALL] = missing
    return values


def in_launch_order(ops: pl.DataFrame, pid: int | None, *wanted: str) -> pl.DataFrame:
    """`call` and the wanted columns of the operations that have a launch record: one process's, or everyone's."""
    kept = column(ops, "call") != NO_CALL
    if pid is not None:
        kept &= column(ops, "pid") == pid
    own = ops.select("call", *wanted) if kept.all() else ops.select("call", *wanted).filter(kept).rechunk()
    order = sorting_order(column(own, "call"))
    return own if order is None else own[order]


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
