"""Every event of a diagnosis as Trace Event JSON, which Perfetto opens."""

import heapq
import io
import json
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, units
from nsys_diagnose.core.arrays import Flags, Ints, column, groups
from nsys_diagnose.model.detail import Detail
from nsys_diagnose.model.nesting import RangeTree
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.report import words
from nsys_diagnose.report.files import GZIP_WINDOW_BITS, PERFETTO_HEAD
from nsys_diagnose.report.timeline import sources
from nsys_diagnose.report.timeline.sources import GPU_TABLES, RUN_TABLES, STEP_TABLES, Look, Source, Table

CHUNK_EVENTS = 100_000  # some 15 MB of text at a time
MAX_EXACT_NS = 2**50  # 13 days; later times, as of an export in UTC, lose their nanoseconds as a float of microseconds
GZIP_LEVEL = 3  # the file is large and is read once, so speed counts for more than size


class _Lane:
    """Puts one lane's events on tracks, block by block. Perfetto drops one that only partly overlaps another there.

    On the first track, events follow each other or, if `nested`, hold each other.
    """

    def __init__(self, nested: bool) -> None:
        self._nested, self._open = nested, np.empty((2, 0), np.int64)
        """The starts and ends of earlier events that later ones may still meet."""
        self._busy: list[tuple[int, int]] = []

    def _clashing(self, times_ns: Ints) -> Ints:
        """The events that cannot stay on the first track."""
        carried = self._open.shape[1]
        start_ns, end_ns = times_ns = np.hstack([self._open, times_ns])
        if not self._nested:
            self._open = times_ns[:, [np.argmax(end_ns)]]
            return np.flatnonzero(start_ns[1:] < np.maximum.accumulate(end_ns)[:-1]) + 1 - carried
        rows = np.arange(len(start_ns))
        while True:
            parent = RangeTree(pl.DataFrame({"start_ns": start_ns[rows], "end_ns": end_ns[rows]})).parent
            order = np.argsort(parent, kind="stable")
            crosses = (np.diff(parent[order]) == 0) & (start_ns[rows[order[1:]]] < end_ns[rows[order[:-1]]])
            if not crosses.any():
                self._open = times_ns[:, rows[end_ns[rows] >= start_ns[-1]]]
                return np.setdiff1d(np.arange(carried, len(start_ns)), rows) - carried
            rows = np.delete(rows, order[1:][crosses])

    def levels(self, start_ns: Ints, end_ns: Ints) -> Ints:
        levels, busy = np.zeros(len(start_ns), dtype=np.int64), self._busy
        for row in self._clashing(np.array([start_ns, end_ns])):
            levels[row] = heapq.heappop(busy)[1] if busy and busy[0][0] <= start_ns[row] else len(busy) + 1
            heapq.heappush(busy, (int(end_ns[row]), int(levels[row])))
        return levels


class _Tracks:
    """Numbers processes and tracks as they are first asked for, since the ranks' own ids can collide."""

    def __init__(self, diagnosis: DiagnosisFields, detail: Detail) -> None:
        self._detail, self._range_word = detail, words.range_name(diagnosis)
        self._threads = {row["thread"]: (place, row) for place, row in enumerate(detail.threads.iter_rows(named=True))}
        self._ids: dict[tuple[Any, ...], int] = {}
        self.metadata: list[dict[str, Any]] = []

    def _named(self, key: tuple[Any, ...], name: str, place: int, pid: int | None = None) -> int:
        if key not in self._ids:
            number = self._ids[key] = len(self._ids) + 1
            kind, ids = ("process", {"pid": number}) if pid is None else ("thread", {"pid": pid, "tid": number})
            self.metadata.append({"ph": "M", "name": f"{kind}_name", **ids, "args": {"name": name}})
            self.metadata.append({"ph": "M", "name": f"{kind}_sort_index", **ids, "args": {"sort_index": place}})
        return self._ids[key]

    def gpu(self, number: int) -> int:
        return self._named(("gpu", number), self._detail.gpus[number].key, 1 + number)

    def track(self, table: Table, owner: int, lane: int, level: int) -> tuple[int, int]:
        """Its pid and tid."""
        name, place = sources.lane_name(table, lane, self._range_word), list(Table).index(table)
        name += f" (overlapping, {level})" if level else ""
        if table in RUN_TABLES:
            pid = self._named(("run",), "Diagnosis", 0)
        elif table in GPU_TABLES:
            pid = self.gpu(owner)
        else:
            order, thread = self._threads[owner]
            pid = self._named(
                ("host", owner // THREADS_PER_PID), sources.process_title(thread), 1 + len(self._detail.gpus)
            )
            name, place = f"{sources.thread_title(thread)}: {name}", order * len(Table) + place
        return pid, self._named((table, owner, lane, level), name, place, pid)


def _lines(events: pl.DataFrame) -> bytes:
    """JSON never holds a raw line break, so each one here ends an event."""
    text = io.BytesIO()
    events.write_ndjson(text)
    return text.getvalue().replace(b"\n", b",\n")


def _microseconds(origin_ns: int) -> pl.Expr:
    return (pl.col("start_ns") - origin_ns) / units.US


def _on_tracks(source: Source, tracks: _Tracks) -> Iterator[tuple[slice, pl.DataFrame, list[Look]]]:
    lanes = defaultdict[tuple[int, int], _Lane](lambda: _Lane(source.table == Table.RANGES))
    for first in range(0, source.events.height, CHUNK_EVENTS):
        events, looks = source.described(block := slice(first, first + CHUNK_EVENTS))
        ids = np.zeros((len(events["look"]), 2), dtype=np.int64)
        for owner, owned in groups(events["owner"]):
            for lane, places in groups(events["lane"][owned]):
                rows = owned[places]
                levels = lanes[owner, lane].levels(events["start_ns"][rows], events["end_ns"][rows])
                for level, on_level in groups(levels):
                    ids[rows[on_level]] = tracks.track(source.table, owner, lane, level)
        yield block, pl.DataFrame(events | {"pid": ids[:, 0], "tid": ids[:, 1]}), looks


def _slices(source: Source, tracks: _Tracks, launched: Flags, origin_ns: int) -> Iterator[bytes]:
    """A flow ties each launch, by its row in the calls, to what it launched."""
    for rows, chunk, looks in _on_tracks(source, tracks):
        names, notes = pl.Series([look.name for look in looks]), pl.Series([look.note for look in looks])
        if source.table == Table.CALLS:
            chunk = chunk.with_columns(call=np.where(launched[rows], rows.start + np.arange(chunk.height), -1))
        name = pl.lit(names.gather(chunk["look"]))
        shown = chunk.select(
            "pid",
            "tid",
            ph=pl.lit("X"),
            cat=pl.lit(source.table.value),
            name=pl.format("{} {}", name, "number") if source.table in STEP_TABLES else name,
            ts=_microseconds(origin_ns),
            dur=(pl.col("end_ns") - pl.col("start_ns")) / units.US,
        )
        if any(notes):
            key = "evidence" if source.table == Table.CAUSES else "detail"
            shown = shown.with_columns(args=notes.gather(chunk["look"]).to_frame(key).to_struct())
        if "call" in chunk.columns:
            end = pl.lit(True).alias("flow_out" if source.table == Table.CALLS else "flow_in")
            yield _lines(shown.with_columns(end, bind_id=chunk["call"] + 1).filter(chunk["call"] >= 0))
            shown = shown.filter(chunk["call"] < 0)
        yield _lines(shown)


def _text(diagnosis: DiagnosisFields, detail: Detail) -> Iterator[bytes]:
    every, tracks = sources.sources_of(diagnosis, detail), _Tracks(diagnosis, detail)
    first_ns = min((int(source.start_ns[0]) for source in every), default=0)
    origin_ns = 0 if 0 <= first_ns < MAX_EXACT_NS else first_ns  # Perfetto drops events before time zero
    launched = np.zeros(detail.calls.height + 1, np.bool_)  # NO_CALL marks the last
    for gpu in detail.gpus:
        for rows in blocks.slices(gpu.ops.height):
            launched[column(gpu.ops, "call")[rows]] = True
    yield PERFETTO_HEAD + f',"origin_ns":{origin_ns}}},"displayTimeUnit":"ns","traceEvents":[\n'.encode()
    for source in every:
        yield from _slices(source, tracks, launched[:-1], origin_ns)
    for number, gpu in enumerate(detail.gpus):
        for samples in gpu.metrics.iter_slices(CHUNK_EVENTS):
            counters = samples.filter(pl.col("start_ns") >= origin_ns).select(
                ph=pl.lit("C"),
                pid=tracks.gpu(number),
                name="metric",
                args=pl.struct("value"),
                ts=_microseconds(origin_ns),
            )
            yield _lines(counters)
    yield ",\n".join(map(json.dumps, tracks.metadata)).encode() + b"\n]}\n"


def trace_events(diagnosis: DiagnosisFields, detail: Detail, gzipped: bool) -> Iterator[bytes]:
    """The file in pieces, since it can be larger than memory."""
    if not gzipped:
        yield from _text(diagnosis, detail)
        return
    packer = zlib.compressobj(GZIP_LEVEL, wbits=GZIP_WINDOW_BITS)
    yield from map(packer.compress, _text(diagnosis, detail))
    yield packer.flush()
