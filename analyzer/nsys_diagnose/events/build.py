"""Rebuild a trace's timelines: each operation joined to its launch, and moved to the host's clock."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames, parallel
from nsys_diagnose.core.arrays import Flags, Ints, among, categories, column, columns, groups_or_whole
from nsys_diagnose.core.event_index import EventIndex
from nsys_diagnose.core.intervals import ALL_TIME, FOREVER_NS, Span, Spans
from nsys_diagnose.core.units import US
from nsys_diagnose.events import spin_waits
from nsys_diagnose.events.clocks import ClockFit, Lags, fit_clock
from nsys_diagnose.events.interruptions import fault_time, switched_out, with_reasons
from nsys_diagnose.events.launches import (
    NO_CALL,
    CallIndex,
    at_calls,
    has_operation,
    lost_launches,
    pids_at,
    with_calls,
    with_signatures,
)
from nsys_diagnose.events.relayed_waits import barrier_waits, relayed_waits
from nsys_diagnose.events.threads import Threads
from nsys_diagnose.events.waits import blocking_calls, certain_waits, hidden_waits, stream_calls, with_waits
from nsys_diagnose.model.trace import THREADS_PER_PID, CallKind, EventCounts, Gpu, HostEvents, OpKind, Trace

IDLE_GAP_NS = 10 * US  # queued operations follow each other sooner than this


@dataclass(frozen=True)
class GpuTimeline:
    index: int
    device: Gpu
    ops: pl.DataFrame
    """This GPU's operations on the host's clock, each joined to its launch and its `signature`.

    `call` is the row of the launch, which `thread` began at `launch_ns`. Without one they are NO_CALL, NO_THREAD and
    FOREVER_NS.
    """
    clock: ClockFit
    faults: Spans
    migrations: pl.DataFrame
    contexts: pl.DataFrame
    switched_out: Spans
    """When the GPU ran another program, whether or not this one had work for it."""
    untraced: Spans
    """When one of its processes ran, and CUDA was not traced."""
    metrics: pl.DataFrame
    memory: pl.DataFrame
    extent: Span
    """From the start of the first operation to the end of the last."""

    @cached_property
    def pids(self) -> frozenset[int]:
        return frozenset(blocks.distinct(column(self.ops, "pid")).tolist())

    @cached_property
    def latest_call(self) -> Ints:
        """For each operation, the row of the latest launch whose work has started by then."""
        return blocks.accumulated(np.maximum, column(self.ops, "call"))

    @cached_property
    def _others(self) -> pl.DataFrame:
        """All but the kernels, which rules then need not scan."""
        return frames.taken(self.ops, ~among(column(self.ops, "kind"), [OpKind.KERNEL]))

    def ops_of(self, kinds: Collection[OpKind], span: Span = ALL_TIME) -> pl.DataFrame:
        """The operations of these kinds that start in `span`."""
        ops = self._starting_in(self.ops if OpKind.KERNEL in kinds else self._others, span)
        return frames.taken(ops, among(column(ops, "kind"), kinds))

    def own_ns(self, ops: pl.DataFrame) -> Ints:
        """Their durations, less the time slices of other processes, which a record includes."""
        start_ns, end_ns = columns(ops, "start_ns", "end_ns")
        return end_ns - start_ns - self.switched_out.covered_between(start_ns, end_ns)

    def ops_in(self, span: Span) -> pl.DataFrame:
        """The operations that start in `span`."""
        return self._starting_in(self.ops, span)

    def _starting_in(self, ops: pl.DataFrame, span: Span) -> pl.DataFrame:
        first, last = np.searchsorted(column(ops, "start_ns"), span).tolist()
        return ops[first : ops.height if span.end_ns >= self.extent.end_ns else last]


class HostIndexes(NamedTuple):
    """From the outermost kind of call to the innermost."""

    mpi_calls: EventIndex
    overhead: EventIndex
    calls: EventIndex
    """With `blocking`."""
    os_calls: EventIndex


@dataclass(frozen=True)
class Timeline:
    gpus: tuple[GpuTimeline, ...]
    host: HostEvents
    """Its `calls` also have a sync for each wait that the program made by sleeping or polling."""
    threads: Threads
    blocking: Flags
    """For each call, whether it waits for the GPU."""
    stream_calls: pl.DataFrame
    blocking_streams: pl.DataFrame
    lost_calls: Ints
    """Rows of the launches whose GPU record is missing."""
    event_counts: EventCounts | None
    is_thinned: bool

    @cached_property
    def launch_calls(self) -> dict[int, Ints]:
        """By process, the rows of the calls that should have left a GPU record."""
        kind, failed = column(self.host.calls, "kind"), self.host.calls["failed"]
        issued = blocks.mapped(lambda kind, failed: (kind == CallKind.LAUNCH) & ~failed.to_numpy(), kind, failed)
        issued[self.lost_calls] = True
        rows = blocks.true_rows(issued)
        pids = blocks.mapped(lambda own: pids_at(self.host.calls, own).astype(np.int32), rows)
        return {pid: blocks.taken(rows, own) for pid, own in groups_or_whole(pids)}

    @cached_property
    def syncs(self) -> Flags:
        """The blocking calls that the program makes of its own accord: no launch that blocks, nor a library's spin."""
        spins = [code for code, name in enumerate(categories(self.host.calls["name"])) if name == spin_waits.NAME]

        def chosen(blocking: Flags, kind: Ints, name: Ints) -> Flags:
            flags: Flags = blocking & (kind != CallKind.LAUNCH) & ~among(name, spins)
            return flags

        return blocks.mapped(chosen, self.blocking, *columns(self.host.calls, "kind", "name"))

    @cached_property
    def calls_with_blocking(self) -> pl.DataFrame:
        return self.host.calls.with_columns(blocking=pl.Series(self.blocking))

    @cached_property
    def indexes(self) -> HostIndexes:
        calls = self.calls_with_blocking
        return HostIndexes(*map(EventIndex, (self.host.mpi_calls, self.host.overhead, calls, self.host.os_calls)))

    @cached_property
    def cpu_samples(self) -> pl.DataFrame:
        return self.host.stacks.cpu_samples()

    @cached_property
    def python_samples(self) -> pl.DataFrame:
        return self.host.stacks.python_samples()


def _fit(index: int, ops: pl.DataFrame, calls: pl.DataFrame, refs: pl.DataFrame) -> ClockFit:
    waiting, awaited = certain_waits(index, ops, calls, refs)
    start_ns, end_ns = columns(ops, "start_ns", "end_ns")
    reach_ns = blocks.maxima_before(end_ns, -FOREVER_NS)

    def launches(rows: slice) -> tuple[Ints, Ints, Flags]:
        began_ns, launched = start_ns[rows], column(ops, "call")[rows] != NO_CALL
        after_idle = began_ns - IDLE_GAP_NS > reach_ns(rows)
        return began_ns[launched], (began_ns - column(ops, "launch_ns")[rows])[launched], after_idle[launched]

    began_ns, start_lags_ns, after_idle = blocks.joined_columns(blocks.each(launches, ops.height))
    return_lags_ns = at_calls(calls, "end_ns", waiting) - end_ns[awaited]
    return fit_clock(Lags(began_ns, start_lags_ns, after_idle, start_ns[awaited], return_lags_ns))


def with_collectives(trace: Trace, pattern: str | None) -> Trace:
    """The trace, with the kernels that the user's pattern matches as collectives."""
    if not pattern:
        return trace
    ops = trace.device.ops
    names = [name for name in frames.names_in_use(ops["name"]) if catalogue.is_collective(name, pattern)]
    collective = (pl.col("kind") == OpKind.KERNEL) & pl.col("name").is_in(names)
    kind = pl.when(collective).then(int(OpKind.COLLECTIVE)).otherwise("kind").cast(pl.UInt8)
    return replace(trace, device=replace(trace.device, ops=frames.with_columns(ops, kind=kind)))


def _on_host_clock(frame: pl.DataFrame, clock: ClockFit) -> pl.DataFrame:
    """One constant for the whole device, so that its own durations and gaps stay exact."""
    return frames.with_columns(frame, pl.col("start_ns", "end_ns") - clock.offset_ns) if clock.offset_ns else frame


def _untraced(untraced: pl.DataFrame, ops: pl.DataFrame) -> Spans:
    if untraced.is_empty():
        return Spans.of()
    return Spans.cover(untraced.filter((pl.col("thread") // THREADS_PER_PID).is_in(ops["pid"].unique().to_list())))


def build_timeline(trace: Trace) -> Timeline:
    host, signed, index = trace.host, with_signatures(trace.device.ops), CallIndex(trace.host.calls)
    all_ops = with_calls(signed, host.calls, index)
    waits, relayed = hidden_waits(host, all_ops), relayed_waits(host.calls, all_ops)
    relayed = pl.concat([relayed, barrier_waits(host.calls, all_ops), spin_waits.find(host.calls, all_ops)])
    waits = pl.concat([waits, relayed.join(waits, on="thread", how="anti")]).sort("start_ns", "thread")
    if not waits.is_empty():
        host = replace(host, calls=with_waits(host.calls, waits))
        all_ops = with_calls(signed, host.calls, index := CallIndex(host.calls))
    calls, refs = host.calls, stream_calls(trace.device.stream_refs, host.calls, index)

    def gpu_timeline(index: int, rows: Ints | slice) -> GpuTimeline:
        ops = frames.taken(all_ops, rows)
        clock = _fit(index, ops, calls, refs)
        ops = _on_host_clock(ops, clock)
        faults, migrations, contexts = (
            _on_host_clock(frame.filter(gpu=index), clock)
            for frame in (trace.device.faults, trace.device.migrations, trace.device.gpu_slices)
        )
        migrations = with_reasons(migrations, trace.capture.prefetches_managed_memory)
        extent = Span(int(column(ops, "start_ns")[0]), int(column(ops, "end_ns").max()))
        return GpuTimeline(
            index=index,
            device=trace.gpus[index],
            ops=ops,
            clock=clock,
            faults=fault_time(faults, migrations),
            migrations=migrations,
            contexts=contexts,
            switched_out=switched_out(contexts, ops),
            untraced=_untraced(host.untraced, ops),
            metrics=trace.device.metrics.filter(gpu=index),
            memory=trace.device.memory.filter(gpu=index),
            extent=extent,
        )

    with parallel.threads() as pool:
        threads = pool.submit(Threads, host, all_ops)
        gpus = pool.map(lambda pair: gpu_timeline(*pair), groups_or_whole(column(all_ops, "gpu")))
        lost, timelines = lost_launches(calls, has_operation(calls, [all_ops])), tuple(gpus)
        blocking = blocking_calls({gpu.index: gpu.ops for gpu in timelines}, calls, refs)
        streams, counts = trace.device.blocking_streams, trace.capture.event_counts
        return Timeline(
            timelines, host, threads.result(), blocking, refs, streams, lost, counts, trace.capture.is_thinned
        )
