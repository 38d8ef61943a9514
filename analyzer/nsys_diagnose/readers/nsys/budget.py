"""The memory that an export needs, known from its row counts before anything is read."""

import polars as pl

from nsys_diagnose.core import parallel, units
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers.memory import Allowance
from nsys_diagnose.readers.tables import Columns, Tables

WORKING_BYTES = 300 * 10**6  # beside the rows: chunks and slices in flight, and freed memory not yet reused
BYTES_PER_THREAD = 120 * 10**6  # twice a chunk's pages and the arrays that decode them
SMALL_BYTES = 10**6  # rows that take less are lost in the size of the libraries
MIN_SAMPLE_BYTES = 20 * 10**6  # some 60,000 launches: twenty steps of a large model
MAX_SAMPLE_BYTES = 1_200 * 10**6  # more makes the shares no better, and would make the report depend on what is free
SAMPLE_ROOM_SHARE = 0.85  # a sample's host events are known only on average, so they need room to vary

WORK = tuple(f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE"))
CALLS = "CUPTI_ACTIVITY_KIND_RUNTIME"
STREAM_REFS = ("CUPTI_ACTIVITY_KIND_SYNCHRONIZATION", "CUPTI_ACTIVITY_KIND_CUDA_EVENT")
GPU_EVENTS = ("GPU_METRICS", "GPU_CONTEXT_SWITCH_EVENTS", "CUDA_UM_GPU_PAGE_FAULT_EVENTS")
MPI_TABLES = tuple(f"MPI_{kind}_EVENTS" for kind in ("P2P", "COLLECTIVES", "START_WAIT", "OTHER", "RMA"))
OVERHEAD_TABLES = ("PROFILER_OVERHEAD", "CUPTI_ACTIVITY_KIND_OVERHEAD")
# The tables that grow with a run's length, and the bytes that a row takes at the peak of an analysis.
# Those down to OSRT_API are measured with benchmarks/speed.py; the others follow from the width of their frames.
ROW_BYTES = {
    **dict.fromkeys(WORK, 250),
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


class Budget:
    """What reading an export would take, from its row counts, and what it may take."""

    def __init__(self, tables: Tables, allowance: Allowance) -> None:
        self._tables, self._limit = tables, allowance.limit
        self._counts = {table: tables.count(table) for table in ROW_BYTES}
        self.event_count, self.op_count = sum(self._counts.values()), sum(self._counts[table] for table in WORK)
        self.rows_bytes = sum(count * ROW_BYTES[table] for table, count in self._counts.items())
        self.room_bytes = max(allowance.left_bytes // 2, allowance.left_bytes - WORKING_BYTES, SMALL_BYTES)
        """The most that rows may take, with room to work beside them."""
        self.thread_count = min(max(self.room_bytes // BYTES_PER_THREAD, 1), parallel.MAX_READ_THREADS)

    def sample_share(self, op_count: int) -> float:
        """What fits of a part of the trace that has so many operations. 0 where that is too little to diagnose."""
        sample_bytes = min(SAMPLE_ROOM_SHARE * self.room_bytes, MAX_SAMPLE_BYTES)
        return sample_bytes / (self.rows_bytes * op_count / self.op_count) if sample_bytes >= MIN_SAMPLE_BYTES else 0

    def work_span(self) -> str:
        """Exports are nearly in time order, so the first and last rows give the span without a scan."""
        start: Columns = {"time_ns": ("start", pl.Int64)}
        rows = (self._tables.lookup(table, start, "rowid", (1, self._counts[table])) for table in WORK)
        times_ns = pl.concat(rows)["time_ns"].drop_nulls().sort()
        if len(times_ns) < 2:
            return ""
        return f" (the GPU works from about {units.timestamp(times_ns[0])} to {units.timestamp(times_ns[-1])})"

    def refusal(self, why: str = "no sample of it fits") -> InputError:
        size = units.size(self.rows_bytes + min(self.rows_bytes, WORKING_BYTES))
        return InputError(
            f"{self._tables.path} needs about {size}, which is not left of {self._limit}, and {why}; "
            f"allow more, or choose a shorter part with --window START:END{self.work_span()}"
        )
