"""An export that shows only the events of some stretches of time, and the GPU work that was launched in them.

Work goes with its launch because it can run much later, and because a GPU's clock can be far from the host's.
"""

import threading
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import parallel
from nsys_diagnose.core.arrays import Flags, Ints, column
from nsys_diagnose.core.intervals import FOREVER_NS, Spans
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.readers.nsys.budget import CALLS, GPU_EVENTS, ROW_BYTES, STREAM_REFS, WORK, Budget
from nsys_diagnose.readers.nsys.nvtx import NVTX_THREAD_NAME
from nsys_diagnose.readers.tables import Chunk, Columns, Shape, Tables, read_chunks, unchanged

# Their events change a state, so a stretch also needs the last before it and the first after, of each thread or GPU.
_STATE_OWNERS = {"SCHED_EVENTS": "globalTid", "GPU_CONTEXT_SWITCH_EVENTS": "gpuId"}
_NVTX = "NVTX_EVENTS"


class Bounds(NamedTuple):
    """The times and the correlation ids that a chunk covers."""

    start_ns: int
    end_ns: int
    first_id: int = 0
    last_id: int = -1


class TooManyRows(Exception):
    """What is being read turns out not to fit in memory."""


def _times(rows: pl.DataFrame) -> tuple[Ints, Ints]:
    times = rows.select("_from", _to=pl.coalesce("_to", "_from")).fill_null(FOREVER_NS)
    return column(times, "_from"), column(times, "_to")


def call_key(correlation: pl.Expr, pid: pl.Expr) -> pl.Expr:
    """The correlation id above the process id, so that sorted keys also tell which ids there are."""
    return correlation.cast(pl.Int64).fill_null(0) % 2**32 * THREADS_PER_PID + pid.fill_null(0) % THREADS_PER_PID


def _call_keys(rows: pl.DataFrame) -> Ints:
    return rows.select(call_key(pl.col("_id"), pl.col("_process") // THREADS_PER_PID)).to_series().to_numpy()


class PartialTables:
    """Implements `Tables`. `bounds` has, for some tables, what each chunk covers. Can raise `TooManyRows`."""

    def __init__(
        self, whole: Tables, on_host: Spans, on_gpu: Spans, bounds: dict[str, list[Bounds | None]], budget: Budget
    ) -> None:
        self.path, self.tables = whole.path, whole.tables
        self._whole, self._on_host, self._on_gpu, self._budget = whole, on_host, on_gpu, budget
        self.held_bytes, self._counted, self._counting = 0, {CALLS}, threading.Lock()
        chunks = whole.chunks(CALLS, self._deciding(CALLS))
        known = bounds.get(CALLS) or [Bounds(-FOREVER_NS, FOREVER_NS)] * len(chunks)
        calls = parallel.each(lambda pair: self._calls_in(*pair), zip(chunks, known, strict=True), budget.thread_count)
        self._bounds = bounds | {CALLS: [own for own, _ in calls]}
        self._calls = np.concatenate([*(keys for _, keys in calls), [FOREVER_NS]])
        self._calls.sort()

    def columns(self, table: str) -> frozenset[str]:
        return self._whole.columns(table)

    def count(self, table: str, where: str | None = None) -> int:
        return self._whole.count(table, where)

    def lookup(self, table: str, columns: Columns, key: str, values: Iterable[int]) -> pl.DataFrame:
        return self._whole.lookup(table, columns, key, values)

    def _spans(self, table: str) -> Spans:
        return self._on_gpu if table in (*WORK, *GPU_EVENTS) else self._on_host

    def _overlap(self, table: str, start_ns: Ints, end_ns: Ints) -> Flags:
        spans = self._spans(table)
        return np.searchsorted(spans.start_ns, end_ns, "right") > np.searchsorted(spans.end_ns, start_ns)

    def _reaches(self, table: str, bounds: Bounds) -> bool:
        return bool(self._overlap(table, np.array([bounds.start_ns]), np.array([bounds.end_ns]))[0])

    def stop_counting(self) -> None:
        """For the stack samples that are read later, on demand, when there is no going back to a smaller part."""
        self._counted.update(ROW_BYTES)

    def _hold(self, size_bytes: int) -> None:
        with self._counting:
            self.held_bytes += size_bytes
            if self.held_bytes > self._budget.room_bytes:
                raise TooManyRows

    def _deciding(self, table: str) -> Columns:
        """The columns that say whether a row is wanted."""
        sources = {"_from": "start" if "start" in self.columns(table) else "timestamp", "_to": "end"}
        if table in (CALLS, *WORK, *STREAM_REFS):
            sources |= {"_id": "correlationId", "_process": "globalTid" if table == CALLS else "globalPid"}
        elif table in _STATE_OWNERS:
            sources["_owner"] = _STATE_OWNERS[table]
        elif table == _NVTX:
            sources["_type"] = "eventType"
        return {name: (source, pl.Int64) for name, source in sources.items()}

    def _calls_in(self, chunk: Chunk, known: Bounds | None) -> tuple[Bounds | None, Ints]:
        if known is None or not self._reaches(CALLS, known):
            return None, np.empty(0, dtype=np.int64)
        rows = chunk()
        start_ns, end_ns = _times(rows)
        keys = _call_keys(rows.filter(self._overlap(CALLS, start_ns, end_ns)))
        self._hold(len(keys) * ROW_BYTES[CALLS])
        bounds = Bounds(int(start_ns.min()), int(end_ns.max())) if len(keys) else None
        return bounds, keys[keys >= THREADS_PER_PID]  # the id 0 stands for none

    def _may_hold(self, table: str, bounds: Bounds | None) -> bool:
        if bounds is None:
            return False
        ids = np.searchsorted(self._calls, np.array([bounds.first_id, bounds.last_id + 1]) * THREADS_PER_PID)
        return bool(ids[0] < ids[1]) or self._reaches(table, bounds)

    def _wanted(self, table: str, rows: pl.DataFrame) -> Flags:
        start_ns, end_ns = _times(rows)
        wanted: Flags = self._overlap(table, start_ns, end_ns) & (start_ns != FOREVER_NS)
        if table in (*WORK, *STREAM_REFS):
            keys = _call_keys(rows)
            launched: Flags = self._calls[np.searchsorted(self._calls, keys)] == keys
            return launched | wanted if table in WORK else launched  # some work has no launch
        if table == _NVTX:
            wanted |= (rows["_type"] == NVTX_THREAD_NAME).fill_null(False).to_numpy()
        elif table in _STATE_OWNERS:
            edges_ns = np.sort(np.append(self._spans(table).start_ns, self._spans(table).end_ns))
            zoned = rows.with_columns(_zone=pl.Series(np.searchsorted(edges_ns, start_ns)))
            time_ns = pl.col("_from")
            outermost = ((time_ns == time_ns.min()) | (time_ns == time_ns.max())).over("_owner", "_zone")
            wanted |= zoned.select(outermost.fill_null(False)).to_series().to_numpy()
        return wanted

    def _kept(self, table: str, columns: Columns, row_bytes: int, chunk: Chunk) -> pl.DataFrame:
        rows = chunk()
        kept = rows.select(list(columns)).filter(self._wanted(table, rows))
        self._hold(kept.height * row_bytes)
        return kept

    def chunks(self, table: str, columns: Columns, where: str | None = None) -> list[Chunk]:
        if table not in ROW_BYTES:
            return self._whole.chunks(table, columns, where)
        chunks = self._whole.chunks(table, {**columns, **self._deciding(table)}, where)
        if where is None and len(bounds := self._bounds.get(table, [])) == len(chunks):
            chunks = [chunk for chunk, own in zip(chunks, bounds, strict=True) if self._may_hold(table, own)]
        row_bytes = 0 if table in self._counted else ROW_BYTES[table]  # a table can be read for several purposes
        self._counted.add(table)
        return [partial(self._kept, table, columns, row_bytes, chunk) for chunk in chunks]

    def read(self, table: str, columns: Columns, shape: Shape = unchanged, where: str | None = None) -> pl.DataFrame:
        return read_chunks(self.chunks(table, columns, where), columns, shape, self._budget.thread_count)
