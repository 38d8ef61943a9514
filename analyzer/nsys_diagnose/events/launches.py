"""Join each GPU operation, once, to its launch and its signature, and find the launches whose record is lost."""

from collections.abc import Iterable

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Flags, Ints, among, column, columns, groups, groups_or_whole, searched
from nsys_diagnose.core.intervals import FOREVER_NS, Spans, first_after
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.model.trace import THREADS_PER_PID, CallKind, OpKind, call_keys

NO_CALL = -1
NO_THREAD = -1
HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)  # any large odd number spreads bits across a hash
_COPY_KINDS = (CallKind.COPY, CallKind.ASYNC_COPY)
MIN_LOST_COPIES = 3  # one or two may well have had nothing to copy


class CallIndex:
    """Finds calls by process and correlation id."""

    def __init__(self, calls: pl.DataFrame) -> None:
        keys = call_keys(calls)
        self._order = blocks.sorting_order(keys)
        self._keys = keys if self._order is None else blocks.taken(keys, self._order)

    def rows(self, events: pl.DataFrame) -> NDArray[np.int32]:
        """The row of the call for the pid and correlation of each event, or NO_CALL."""
        if not len(self._keys):
            return blocks.full(events.height, NO_CALL, np.int32)
        return blocks.mapped(self._find, *columns(events, "pid", "correlation"))

    def _find(self, pid: Ints, correlation: Ints) -> NDArray[np.int32]:
        wanted = (pid.astype(np.int64) << 32) | correlation
        places = np.minimum(searched(self._keys, wanted), len(self._keys) - 1)
        known = (self._keys[places] == wanted) & (correlation != 0)
        return np.where(known, places if self._order is None else self._order[places], NO_CALL).astype(np.int32)


def with_calls(ops: pl.DataFrame, calls: pl.DataFrame, index: CallIndex) -> pl.DataFrame:
    """`ops` with the `call`, `thread` and `launch_ns` of each one's launch, in place of `correlation`."""

    def launches(part: pl.DataFrame) -> tuple[Ints, ...]:
        rows = np.where(column(part, "kind") == OpKind.MIGRATION, NO_CALL, index.rows(part))  # their ids are others
        return rows, at_calls(calls, "thread", rows, NO_THREAD), at_calls(calls, "start_ns", rows)

    joined = blocks.mapped_columns(launches, ops)
    return ops.drop("correlation").with_columns(map(pl.Series, ("call", "thread", "launch_ns"), joined))


def _signature_hashes(ops: pl.DataFrame) -> NDArray[np.uint64]:
    hashes = column(ops, "name").astype(np.uint64)
    for name in ("grid", "block", "size_bytes"):
        hashes *= HASH_FACTOR
        hashes += column(ops, name).view(np.uint64)
    return hashes


def with_signatures(ops: pl.DataFrame) -> pl.DataFrame:
    """`ops` with `signature`: one number for each name with its grid and block, or with a copy's size."""
    seen = frames.in_blocks(lambda part: blocks.distinct(_signature_hashes(part)), ops)
    known = pl.Series(np.unique(np.concatenate([*seen])))
    numbers = frames.in_blocks(lambda part: known.search_sorted(pl.Series(_signature_hashes(part))).to_numpy(), ops)
    return ops.with_columns(signature=pl.Series(blocks.joined(numbers)))


def at_calls(calls: pl.DataFrame, name: str, rows: Ints, missing: int = FOREVER_NS) -> Ints:
    """A column of `calls` at `rows`, with `missing` for NO_CALL."""
    if calls.is_empty():
        return blocks.full(len(rows), missing)
    values = blocks.taken(column(calls, name), rows)
    for block in blocks.slices(len(rows)):
        values[block][rows[block] == NO_CALL] = missing
    return values


def pids_at(calls: pl.DataFrame, rows: Ints) -> Ints:
    """The process that made each of these calls."""
    return blocks.taken(column(calls, "thread"), rows) // THREADS_PER_PID


def in_launch_order(ops: pl.DataFrame, pid: int | None, *wanted: str) -> pl.DataFrame:
    """`call` and the wanted columns of the operations that have a launch record: one process's, or everyone's."""
    kept = blocks.mapped(
        lambda call, own: (call != NO_CALL) & (pid is None or own == pid), *columns(ops, "call", "pid")
    )
    return frames.sorted_by(frames.taken(ops.select("call", *wanted), kept), "call")


def stream_keys(frame: pl.DataFrame) -> Ints:
    """One number for each stream of each process."""
    return blocks.mapped(lambda pid, stream: (pid.astype(np.int64) << 32) + stream, *columns(frame, "pid", "stream"))


def rows_by_stream(ops: pl.DataFrame) -> dict[int, Ints]:
    """By the keys of `stream_keys`."""
    return dict(groups(stream_keys(ops)))


def streams_of(ops: pl.DataFrame) -> list[Ints]:
    """The rows of each stream, among the operations of several GPUs."""
    keys = stream_keys(ops)
    return [rows[on_stream] for _, rows in groups(column(ops, "gpu")) for _, on_stream in groups(keys[rows])]


def issued_by(times_ns: Ints) -> Ints:
    """Launch times of one stream's operations, made monotonic: each was issued before any that follows it."""
    if blocks.ascends(times_ns):
        return times_ns
    return blocks.mapped(np.copy, blocks.accumulated(np.minimum, times_ns[::-1])[::-1])


def launched_by(ops: pl.DataFrame, calls: Ints) -> Flags:
    """Which operations one of these rows of the calls launched."""
    wanted = np.unique(calls).astype(np.int64)
    return blocks.mapped(lambda call: first_after(wanted, call) == call, column(ops, "call"))


def has_operation(calls: pl.DataFrame, ops: Iterable[pl.DataFrame]) -> Flags:
    flags = blocks.full(calls.height + 1, False, np.bool_)
    for call in (column(own, "call") for own in ops):
        for rows in blocks.slices(len(call)):
            flags[call[rows]] = True  # NO_CALL lands in the spare last place
    return flags[:-1]


def graph_captures(calls: pl.DataFrame) -> pl.DataFrame:
    """The calls that begin to record a CUDA graph, each lasting until that ends. Launches then run nothing."""
    marks = frames.taken(calls, among(column(calls, "kind"), [CallKind.CAPTURE_BEGIN, CallKind.CAPTURE_END]))
    marks = marks.with_columns(pl.col("end_ns").shift(-1, fill_value=FOREVER_NS).over("thread"))
    return marks.filter(kind=int(CallKind.CAPTURE_BEGIN))


def lost_launches(calls: pl.DataFrame, launched: Flags) -> Ints:
    """Rows of launches that must have run, yet have no GPU record. `launched` marks calls that have one."""
    kind, start_ns, end_ns = columns(calls, "kind", "start_ns", "end_ns")
    # A copy of no bytes, or between host buffers, has no record. So copies are lost only if none has one.
    copies = among(kind, _COPY_KINDS)
    all_lost = copies.sum() >= MIN_LOST_COPIES and not launched[copies].any()
    issues = [CallKind.LAUNCH, *(_COPY_KINDS if all_lost else ())]
    orphans = blocks.rows_where(
        lambda own, ran, failed: among(own, issues) & ~ran & ~failed.to_numpy(), kind, launched, calls["failed"]
    )
    if not len(orphans):
        return orphans
    thread, lost = column(calls, "thread"), [orphans[:0]]
    captures = graph_captures(calls)
    for pid, rows in groups_or_whole(blocks.mapped(lambda own: own // THREADS_PER_PID, thread)):
        own_kind, ran = blocks.taken(kind, rows), blocks.taken(launched, rows)
        # An event can be older than the launch, so waiting for one proves nothing about work still in flight.
        proof = [CallKind.DEVICE_SYNC, CallKind.STREAM_SYNC, CallKind.COPY]
        synced = blocks.last_true(among(own_kind, proof if ran.any() else [*proof, CallKind.EVENT_SYNC]))
        proven = max(synced, min(blocks.last_true(among(own_kind, [CallKind.EVENT_SYNC])), blocks.last_true(ran)))
        proven_until = proven if proven < 0 else rows.start + proven if isinstance(rows, slice) else rows[proven]
        suspects = orphans[: np.searchsorted(orphans, proven_until)]
        suspects = suspects[thread[suspects] // THREADS_PER_PID == pid]
        recording = Spans.cover(captures.filter(pl.col("thread") // THREADS_PER_PID == pid))
        lost.append(suspects[~recording.contains(start_ns[suspects])])
    suspects = np.sort(np.concatenate(lost))
    # A runtime call and the driver call inside it have two ids, and only one gets the operation.
    asking, paired = KeyedSpans.union(thread[suspects], start_ns[suspects], end_ns[suspects]), [calls.clear()]
    for block in blocks.slices(calls.height) if len(asking) else ():
        ran = block.start + np.flatnonzero(launched[block])
        paired.append(calls[ran[asking.met_by(thread[ran], start_ns[ran], end_ns[ran])[0]]])
    partners = KeyedSpans.cover(pl.concat(paired))
    return blocks.taken(suspects, partners.covered_between(thread[suspects], start_ns[suspects], end_ns[suspects]) == 0)
