"""Every event of a diagnosis as Trace Event JSON, which Perfetto opens."""

import heapq
import io
import json
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import Ints, column, groups
from nsys_diagnose.model.detail import Detail
from nsys_diagnose.model.nesting import RangeTree
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.report import words
from nsys_diagnose.report.files import GZIP_WINDOW_BITS, PERFETTO_HEAD
from nsys_diagnose.report.timeline.sources import (
    GPU_TABLES,
    RUN_TABLES,
    Look,
    Source,
    Table,
    lane_name,
    process_title,
    sources_of,
    thread_title,
)

CHUNK_EVENTS = 100_000  # some 15 MB of text at a time
MAX_EXACT_NS = 2**50  # 13 days; later times, as of an export in UTC, lose their nanoseconds as a float of microseconds
GZIP_LEVEL = 3  # the file is large and is read once, so speed counts for more than size


def _clashing(events: pl.DataFrame, nested: bool) -> Ints:
    """The rows that cannot stay on their lane's first track, where events must follow or hold each other."""
    start_ns, end_ns = column(events, "start_ns"), column(events, "end_ns")
    if not nested:
        return np.flatnonzero(start_ns[1:] < np.maximum.accumulate(end_ns)[:-1]) + 1
    rows = np.arange(events.height)
    while True:
        parent = RangeTree(events[rows]).parent
        order = np.argsort(parent, kind="stable")
        crosses = (np.diff(parent[order]) == 0) & (start_ns[rows[order[1:]]] < end_ns[rows[order[:-1]]])
        if not crosses.any():
            return np.setdiff1d(np.arange(events.height), rows)
        rows = np.delete(rows, order[1:][crosses])


def _levels(events: pl.DataFrame, nested: bool) -> Ints:
    """For each event of one lane, a track. Perfetto drops an event that only partly overlaps another on its track."""
    levels, rows = np.zeros(events.height, dtype=np.int64), _clashing(events, nested)
    busy: list[tuple[int, int]] = []
    for row, (start_ns, end_ns) in zip(rows, events.select("start_ns", "end_ns")[rows].iter_rows(), strict=True):
        levels[row] = heapq.heappop(busy)[1] if busy and busy[0][0] <= start_ns else len(busy) + 1
        heapq.heappush(busy, (end_ns, int(levels[row])))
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
        name, place = lane_name(table, lane, self._range_word), list(Table).index(table)
        name += f" (overlapping, {level})" if level else ""
        if table in RUN_TABLES:
            pid = self._named(("run",), "Diagnosis", 0)
        elif table in GPU_TABLES:
            pid = self.gpu(owner)
        else:
            order, thread = self._threads[owner]
            pid = self._named(("host", owner // THREADS_PER_PID), process_title(thread), 1 + len(self._detail.gpus))
            name, place = f"{thread_title(thread)}: {name}", order * len(Table) + place
        return pid, self._named((table, owner, lane, level), name, place, pid)


def _lines(events: pl.DataFrame) -> bytes:
    """JSON never holds a raw line break, so each one here ends an event."""
    text = io.BytesIO()
    events.write_ndjson(text)
    return text.getvalue().replace(b"\n", b",\n")


def _microseconds(origin_ns: int) -> pl.Expr:
    return (pl.col("start_ns") - origin_ns) / units.US


def _on_tracks(source: Source, tracks: _Tracks) -> tuple[pl.DataFrame, list[Look]]:
    events, looks = source.described(slice(None))
    ids = np.zeros((events.height, 2), dtype=np.int64)
    for owner, owned in groups(column(events, "owner")):
        for lane, places in groups(column(events, "lane")[owned]):
            rows = owned[places]
            for level, on_level in groups(_levels(events[rows], source.table == Table.RANGES)):
                ids[rows[on_level]] = tracks.track(source.table, owner, lane, level)
    return events.with_columns(pid=pl.Series(ids[:, 0]), tid=pl.Series(ids[:, 1])), looks


def _slices(source: Source, tracks: _Tracks, launches: Ints, origin_ns: int) -> Iterator[bytes]:
    """A flow ties each launch, by its row in the calls, to what it launched."""
    events, looks = _on_tracks(source, tracks)
    names, notes = (pl.Series([getattr(look, field) for look in looks], dtype=pl.String) for field in ("name", "note"))
    if source.table == Table.CALLS:
        events = events.with_columns(call=pl.Series(launches))
    for chunk in events.iter_slices(CHUNK_EVENTS):
        name = pl.lit(names.gather(chunk["look"]))
        shown = chunk.select(
            "pid",
            "tid",
            ph=pl.lit("X"),
            cat=pl.lit(source.table.value),
            name=pl.format("{} {}", name, "number") if source.table == Table.STEPS else name,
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
    sources, tracks = sources_of(diagnosis, detail), _Tracks(diagnosis, detail)
    first_ns = min((int(source.start_ns[0]) for source in sources), default=0)
    origin_ns = 0 if 0 <= first_ns < MAX_EXACT_NS else first_ns  # Perfetto drops events before time zero
    launches = np.full(detail.calls.height + 1, -1)
    for gpu in detail.gpus:
        launches[column(gpu.ops, "call")] = column(gpu.ops, "call")
    yield PERFETTO_HEAD + f',"origin_ns":{origin_ns}}},"displayTimeUnit":"ns","traceEvents":[\n'.encode()
    for source in sources:
        yield from _slices(source, tracks, launches[:-1], origin_ns)
    for number, gpu in enumerate(detail.gpus):
        for samples in gpu.metrics.filter(pl.col("start_ns") >= origin_ns).iter_slices(CHUNK_EVENTS):
            counters = samples.select(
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
