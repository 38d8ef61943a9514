"""An export that shows only the events of some stretches of time."""

import threading
from collections.abc import Iterable
from functools import partial

import numpy as np
import polars as pl

from nsys_diagnose.core import parallel
from nsys_diagnose.core.arrays import Flags, Ints, column
from nsys_diagnose.core.intervals import FOREVER_NS, Span, Spans
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers.nsys.budget import ROW_BYTES, Reading
from nsys_diagnose.readers.nsys.nvtx import NVTX_THREAD_NAME
from nsys_diagnose.readers.nsys.sampling.survey import thread_count
from nsys_diagnose.readers.tables import Chunk, Columns, Shape, Tables, typed, unchanged

# Their events change a state, so a stretch also needs the last before it and the first after, of each thread or GPU.
_STATE_OWNERS = {"SCHED_EVENTS": "globalTid", "GPU_CONTEXT_SWITCH_EVENTS": "gpuId"}
_CALLS, _UNTIMED = "CUPTI_ACTIVITY_KIND_RUNTIME", "CUPTI_ACTIVITY_KIND_CUDA_EVENT"


class SampledTables:
    """Implements `Tables`. `chunk_spans` has, for some tables, the times that each chunk covers."""

    def __init__(self, whole: Tables, read: Spans, chunk_spans: dict[str, list[Span | None]], reading: Reading) -> None:
        self.path, self.tables = whole.path, whole.tables
        self._whole, self._read, self._chunk_spans, self._reading = whole, read, chunk_spans, reading
        self._edges_ns = np.column_stack([read.start_ns, read.end_ns]).ravel()
        self._held_bytes, self._counted, self._counting = 0, set[str](), threading.Lock()
        self._call_ids: list[Ints] = []

    def columns(self, table: str) -> frozenset[str]:
        return self._whole.columns(table)

    def count(self, table: str, where: str | None = None) -> int:
        return self._whole.count(table, where)

    def lookup(self, table: str, columns: Columns, key: str, values: Iterable[int]) -> pl.DataFrame:
        return self._whole.lookup(table, columns, key, values)

    def _overlap(self, start_ns: Ints, end_ns: Ints) -> Flags:
        return np.searchsorted(self._read.start_ns, end_ns, "right") > np.searchsorted(self._read.end_ns, start_ns)

    def _deciding_columns(self, table: str) -> Columns:
        sources = {"_from": "start" if "start" in self.columns(table) else "timestamp", "_to": "end"}
        if table in (_CALLS, _UNTIMED):
            sources["_id"] = "correlationId"
        if table in _STATE_OWNERS:
            sources["_owner"] = _STATE_OWNERS[table]
        if table == "NVTX_EVENTS":
            sources["_type"] = "eventType"
        return {name: (source, pl.Int64) for name, source in sources.items()}

    def _wanted(self, table: str, rows: pl.DataFrame) -> Flags:
        if table == _UNTIMED:  # these go with their calls, which are read before them
            ids = rows["_id"].fill_null(0).to_numpy()
            low, high = ids.min(initial=FOREVER_NS), ids.max(initial=0)
            return np.isin(ids, np.concatenate([[0], *(own[(own >= low) & (own <= high)] for own in self._call_ids)]))
        times = rows.select(pl.col("_from"), pl.coalesce("_to", "_from")).fill_null(FOREVER_NS)
        wanted = self._overlap(column(times, "_from"), column(times, "_to"))
        if table == "NVTX_EVENTS":
            wanted |= (rows["_type"] == NVTX_THREAD_NAME).fill_null(False).to_numpy()
        elif table in _STATE_OWNERS:
            zoned = rows.with_columns(_zone=pl.Series(np.searchsorted(self._edges_ns, column(times, "_from"))))
            time_ns = pl.col("_from")
            outermost = ((time_ns == time_ns.min()) | (time_ns == time_ns.max())).over("_owner", "_zone")
            wanted |= zoned.select(outermost.fill_null(False)).to_series().to_numpy()
        elif table == _CALLS and _UNTIMED in self.tables:
            self._call_ids.append(rows["_id"].filter(wanted).drop_nulls().to_numpy())
        return wanted

    def _kept(self, table: str, columns: Columns, row_bytes: int, chunk: Chunk) -> pl.DataFrame:
        rows = chunk()
        kept = rows.select(list(columns)).filter(self._wanted(table, rows))
        with self._counting:
            self._held_bytes += kept.height * row_bytes
            if self._held_bytes > self._reading.room_bytes:
                raise InputError(self._reading.refusal) from MemoryError()
        return kept

    def chunks(self, table: str, columns: Columns, where: str | None = None) -> list[Chunk]:
        if table not in ROW_BYTES:
            return self._whole.chunks(table, columns, where)
        chunks = self._whole.chunks(table, {**columns, **self._deciding_columns(table)}, where)
        if where is None and len(spans := self._chunk_spans.get(table, [])) == len(chunks):
            pairs = zip(chunks, spans, strict=True)
            chunks = [chunk for chunk, span in pairs if span and self._overlap(*np.array([span]).T)[0]]
        row_bytes = 0 if table in self._counted else ROW_BYTES[table]  # a table can be read for several purposes
        self._counted.add(table)
        return [partial(self._kept, table, columns, row_bytes, chunk) for chunk in chunks]

    def read(self, table: str, columns: Columns, shape: Shape = unchanged, where: str | None = None) -> pl.DataFrame:
        chunks = self.chunks(table, columns, where)
        frames = parallel.each(lambda chunk: shape(chunk()), chunks, thread_count(self._reading))
        return pl.concat(frames) if frames else shape(typed(None, columns))
