"""Refuse a trace that cannot fit in memory before reading it, and read only a chosen window of a large one."""

from typing import NamedTuple

import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.model.errors import InputError, OptionError
from nsys_diagnose.readers.memory import free_memory_bytes
from nsys_diagnose.readers.tables import Tables

MAX_EVENTS = 10**9  # rows are numbered in 31 bits
PARTIAL_FROM_EVENTS = 5_000_000  # a smaller trace is read whole, so that the report also shows what lies around
MARGIN_NS = 5 * units.SECOND  # on each side of a window, for launches made before it and gaps that reach across
WORKING_BYTES = 300 * 10**6  # beside the rows: chunks and slices in flight, and freed memory not yet reused

_WORK = tuple(f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE"))
# Bytes at the peak of an analysis for each row, measured with benchmarks/speed.py.
_ROW_BYTES = {
    **dict.fromkeys(_WORK, 210),
    "CUPTI_ACTIVITY_KIND_RUNTIME": 60,
    "NVTX_EVENTS": 130,
    "OSRT_API": 40,
}


class TimeRange(NamedTuple):
    """Times between which events are read. None leaves that side open."""

    start_ns: int | None
    end_ns: int | None

    def condition(self, whole_events: bool = False, instants: bool = False) -> str:
        """With `whole_events`, only those that lie wholly inside: a launch is kept only with its operation."""
        first, last = ('"start"', '"end"') if whole_events else ('"end"', '"start"')
        first = last if instants else first  # they have no end
        low = [] if self.start_ns is None else [f"{first} >= {max(self.start_ns - MARGIN_NS, -(2**62))}"]
        high = [] if self.end_ns is None else [f"{last} <= {min(self.end_ns + MARGIN_NS, 2**62)}"]
        return " AND ".join([*low, *high]) or "1 = 1"


def _work_span(tables: Tables, counts: dict[str, int]) -> str:
    """Exports are nearly in time order, so the first and last rows give the span without a scan."""
    rows = (tables.lookup(table, {"time_ns": ("start", pl.Int64)}, "rowid", (1, counts[table])) for table in _WORK)
    times_ns = pl.concat(rows)["time_ns"].drop_nulls().sort()
    if len(times_ns) < 2:
        return ""
    return f" (the GPU works from about {units.timestamp(times_ns[0])} to {units.timestamp(times_ns[-1])})"


def time_range_to_read(tables: Tables, asked: TimeRange | None) -> TimeRange | None:
    """None for the whole trace. Raises `InputError` if that, or the time range, is too large."""
    counts = whole = {table: tables.count(table) for table in _ROW_BYTES}
    time_range = asked if sum(counts.values()) >= PARTIAL_FROM_EVENTS else None
    if time_range:
        timed = [table for table in _ROW_BYTES if {"start", "end"} <= tables.columns(table)]
        counts = {table: tables.count(table, time_range.condition()) for table in timed}
        if any(map(whole.get, _WORK)) and not any(map(counts.get, _WORK)):
            raise OptionError(
                f"the window holds no GPU time in {tables.path}; choose another{_work_span(tables, whole)}"
            )

    def advice() -> str:
        return f"choose a {'shorter' if time_range else 'part with'} --window START:END{_work_span(tables, whole)}"

    if (events := sum(counts.values())) > MAX_EVENTS:
        raise InputError(f"{tables.path} has {events:,} events, over the limit of {MAX_EVENTS:,}; {advice()}")
    rows_bytes = sum(count * _ROW_BYTES[table] for table, count in counts.items())
    needed_bytes, free_bytes = rows_bytes + min(rows_bytes, WORKING_BYTES), free_memory_bytes()
    if needed_bytes > free_bytes:
        sizes = f"about {units.size(needed_bytes)} of memory, and {units.size(free_bytes)} is free"
        raise InputError(f"{tables.path} needs {sizes}; {advice()}") from MemoryError()
    return time_range
