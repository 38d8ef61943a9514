"""Rebuild a trace's timelines: launches joined, clocks corrected, every gap explained."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose import parallel, patterns
from nsys_diagnose.arrays import Ints, column
from nsys_diagnose.timeline.clocks import ClockFit, fit_clock
from nsys_diagnose.timeline.events import EventIndex
from nsys_diagnose.timeline.hidden_waits import hidden_waits, with_waits
from nsys_diagnose.timeline.host import HostActivity
from nsys_diagnose.timeline.intervals import Span, Spans
from nsys_diagnose.timeline.launches import NO_CALL, has_operation, lost_launches, with_calls
from nsys_diagnose.timeline.ledger import Ledger, build_ledger
from nsys_diagnose.timeline.threads import Threads
from nsys_diagnose.timeline.waits import certain_waits, stream_calls
from nsys_diagnose.trace import THREADS_PER_PID, Gpu, OpKind, Trace


@dataclass(frozen=True)
class GpuTimeline:
    index: int
    gpu: Gpu
    ops: pl.DataFrame
    """This GPU's rows of `Trace.ops`, on the host's clock, with `call` (a row of `Trace.calls`, or NO_CALL)."""
    clock: ClockFit
    ledger: Ledger
    faults: Spans
    extent: Span
    """From the start of the first operation to the end of the last."""

    @cached_property
    def op_index(self) -> EventIndex:
        return EventIndex(self.ops)

    def ops_in(self, span: Span) -> pl.DataFrame:
        """The operations that start in `span`."""
        start_ns = column(self.ops, "start_ns")
        last = len(start_ns) if span.end_ns >= self.extent.end_ns else np.searchsorted(start_ns, span.end_ns)
        return self.ops[int(np.searchsorted(start_ns, span.start_ns)) : int(last)]


class HostIndexes(NamedTuple):
    """From the outermost kind of call to the innermost."""

    mpi_calls: EventIndex
    overhead: EventIndex
    calls: EventIndex
    """With `blocking`."""
    os_calls: EventIndex


@dataclass(frozen=True)
class Timeline:
    trace: Trace
    """Its `ops` are empty: they have moved to `gpus`."""
    gpus: tuple[GpuTimeline, ...]
    host: HostActivity
    threads: Threads
    stream_calls: pl.DataFrame
    lost_calls: Ints
    """Rows of the launches whose GPU record is missing."""

    @cached_property
    def indexes(self) -> HostIndexes:
        trace = self.trace
        calls = trace.calls.with_columns(blocking=pl.Series(self.host.blocking))
        return HostIndexes(*map(EventIndex, (trace.mpi_calls, trace.overhead, calls, trace.os_calls)))

    @cached_property
    def cpu_samples(self) -> pl.DataFrame:
        return self.trace.stacks.cpu_samples()

    @cached_property
    def python_samples(self) -> pl.DataFrame:
        return self.trace.stacks.python_samples()


def _fit(index: int, ops: pl.DataFrame, calls: pl.DataFrame, refs: pl.DataFrame) -> ClockFit:
    call = column(ops, "call")
    launched = call != NO_CALL
    waiting, awaited = certain_waits(index, ops, calls, refs)
    return fit_clock(
        column(ops, "start_ns")[launched] - column(calls, "start_ns")[call[launched]],
        column(calls, "end_ns")[waiting] - column(ops, "end_ns")[awaited],
    )


def with_patterns(trace: Trace, loading: str | None, communicating: str | None) -> Trace:
    """The trace, knowing the user's own names for data loading and for collectives."""
    ops = trace.ops
    if communicating:
        names = patterns.named(ops.select(pl.col("name").unique()), "name", communicating)["name"]
        collective = (pl.col("kind") == OpKind.KERNEL) & pl.col("name").is_in(names.implode())
        ops = ops.with_columns(kind=pl.when(collective).then(int(OpKind.COLLECTIVE)).otherwise("kind").cast(pl.UInt8))
    return replace(trace, ops=ops, own_loader_pattern=loading, own_collective_pattern=communicating)


def _on_host_clock(frame: pl.DataFrame, clock: ClockFit) -> pl.DataFrame:
    """One constant for the whole device, so that its own durations and gaps stay exact."""
    return frame.with_columns(pl.col("start_ns", "end_ns") - clock.offset_ns) if clock.offset_ns else frame


def build_timeline(trace: Trace) -> Timeline:
    all_ops = with_calls(trace)
    if not (waits := hidden_waits(trace, all_ops)).is_empty():
        trace = replace(trace, calls=with_waits(trace.calls, waits))
        all_ops = with_calls(trace)
    calls, launched = trace.calls, has_operation(trace.calls, all_ops)
    trace = replace(trace, ops=trace.ops.clear())

    def gpu_timeline(index: int) -> GpuTimeline:
        ops = all_ops.filter(gpu=index).rechunk() if len(trace.gpus) > 1 else all_ops
        clock = _fit(index, ops, calls, refs)
        ops, faults = _on_host_clock(ops, clock), Spans.cover(_on_host_clock(trace.faults.filter(gpu=index), clock))
        lost_ns = column(calls, "start_ns")[lost[np.isin(lost_pid, ops["pid"].unique().to_numpy())]]
        ledger = build_ledger(ops, calls, host.result(), clock, faults, lost_ns)
        extent = Span(int(column(ops, "start_ns")[0]), int(column(ops, "end_ns").max()))
        return GpuTimeline(index, trace.gpus[index], ops, clock, ledger, faults, extent)

    with parallel.threads() as pool:
        host = pool.submit(HostActivity, trace, all_ops, launched)
        refs, lost = stream_calls(trace), lost_launches(calls, launched)
        lost_pid = column(calls, "thread")[lost] // THREADS_PER_PID
        gpus = pool.map(gpu_timeline, range(len(trace.gpus)))
        threads = pool.submit(Threads, trace, all_ops)
        return Timeline(trace, tuple(gpus), host.result(), threads.result(), refs, lost)
