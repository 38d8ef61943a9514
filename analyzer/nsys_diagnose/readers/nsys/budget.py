"""Decide from its row counts how much of an export to read: all of it, a chosen window, or a sample."""

from typing import NamedTuple

import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.model.errors import InputError, OptionError
from nsys_diagnose.readers.memory import Allowance
from nsys_diagnose.readers.tables import Tables

MAX_EVENTS = 10**9  # rows are numbered in 31 bits
PARTIAL_FROM_EVENTS = 5_000_000  # a smaller trace is read whole, so that the report also shows what lies around
MARGIN_NS = 5 * units.SECOND  # on each side of a window, for launches made before it and gaps that reach across
WORKING_BYTES = 300 * 10**6  # beside the rows: chunks and slices in flight, and freed memory not yet reused
SMALL_BYTES = 10**6  # rows that take less are lost in the size of the libraries
MIN_SAMPLE_BYTES = 25 * 10**6  # some 70,000 launches: twenty steps of a large model
MAX_SAMPLE_BYTES = 1_200 * 10**6  # more makes the shares no better, and would make the report depend on what is free
SAMPLE_ROOM_SHARE = 0.85  # a sample's host events are known only on average, so they need room to vary

WORK = tuple(f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE"))
CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"
STREAM_REFS = ("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", "CUPTI_ACTIVITY_KIND_CUDA_EVENT")
MPI_TABLES = tuple(f"MPI_{kind}_EVENTS" for kind in ("P2P", "COLLECTIVES", "START_WAIT", "OTHER", "RMA"))
OVERHEAD_TABLES = ("PROFILER_OVERHEAD", "CUPTI_ACTIVITY_KIND_OVERHEAD")
# The tables that grow with a run's length, and the bytes that a row takes at the peak of an analysis.
# Those down to OSRT_API are measured with benchmarks/speed.py; the others follow from the width of their frames.
ROW_BYTES = {
    **dict.fromkeys(WORK, 210),
    CALLS: 60,
    "NVTX_EVENTS": 130,
    "OSRT_API": 40,
    **dict.fromkeys(STREAM_REFS, 100),
    "SCHED_EVENTS": 100,
    "GPU_CONTEXT_SWITCH_EVENTS": 100,
    "COMPOSITE_EVENTS": 60,
    "GPU_METRICS": 20,
    **dict.fromkeys((*MPI_TABLES, *OVERHEAD_TABLES, "CUDA_UM_GPU_PAGE_FAULT_EVENTS"), 60),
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
    rows = (tables.lookup(table, {"time_ns": ("start", pl.Int64)}, "rowid", (1, counts[table])) for table in WORK)
    times_ns = pl.concat(rows)["time_ns"].drop_nulls().sort()
    if len(times_ns) < 2:
        return ""
    return f" (the GPU works from about {units.timestamp(times_ns[0])} to {units.timestamp(times_ns[-1])})"


def _fitting_bytes(left_bytes: int) -> int:
    """The most that rows may take, with room to work beside them."""
    return max(left_bytes // 2, left_bytes - WORKING_BYTES)


class Reading(NamedTuple):
    """How much of an export is read."""

    time_range: TimeRange | None
    """None for the whole trace."""
    share: float | None
    """Of that, if it does not fit: what a sample of it may hold."""
    room_bytes: int
    """For rows."""
    refusal: str
    """The error, should it turn out that not even a sample can be read."""


def plan_reading(tables: Tables, asked: TimeRange | None, allowance: Allowance, alone: bool) -> Reading:
    """Takes what is to be read from the allowance. Raises `InputError` if no part of it can be.

    Only a trace that is `alone` is sampled: ranks would need stretches that match, on clocks not yet aligned.
    """
    counts = whole = {table: tables.count(table) for table in ROW_BYTES}
    room_bytes = _fitting_bytes(allowance.left_bytes)

    def needed_bytes() -> int:
        return sum(count * ROW_BYTES[table] for table, count in counts.items())

    time_range = asked if sum(counts.values()) >= PARTIAL_FROM_EVENTS or needed_bytes() > room_bytes else None
    if time_range:
        timed = [table for table in ROW_BYTES if {"start", "end"} <= tables.columns(table)]
        counts = {table: tables.count(table, time_range.condition()) for table in timed}
        if any(map(whole.get, WORK)) and not any(map(counts.get, WORK)):
            raise OptionError(
                f"the window holds no GPU time in {tables.path}; choose another{_work_span(tables, whole)}"
            )

    def advice() -> str:
        return f"choose a {'shorter' if time_range else 'part with'} --window START:END{_work_span(tables, whole)}"

    if (events := sum(counts.values())) > MAX_EVENTS:
        raise InputError(f"{tables.path} has {events:,} events, over the limit of {MAX_EVENTS:,}; {advice()}")
    if (rows_bytes := needed_bytes()) <= max(room_bytes, SMALL_BYTES):
        allowance.left_bytes -= rows_bytes
        return Reading(time_range, None, room_bytes, "")
    if not alone:
        raise InputError(
            f"the traces together need more than {allowance.limit}, and only a single trace can be sampled; "
            f"give fewer ranks or just one, or {advice()}"
        ) from MemoryError()
    size = units.size(rows_bytes + min(rows_bytes, WORKING_BYTES))
    refusal = f"{tables.path} needs about {size}, and no sample of it fits in {allowance.limit}; "
    refusal += f"allow more, or {advice()}"
    if room_bytes < MIN_SAMPLE_BYTES:
        raise InputError(refusal) from MemoryError()
    return Reading(time_range, min(SAMPLE_ROOM_SHARE * room_bytes, MAX_SAMPLE_BYTES) / rows_bytes, room_bytes, refusal)
