"""Each GPU's memory over time: its peak, what persists from step to step, and what holds the peak."""

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.intervals import Span
from nsys_diagnose.core.mappings import sums
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.findings import names
from nsys_diagnose.findings.rule import TraceNeeds
from nsys_diagnose.model.memory import Memory, MemoryHolder, MemoryLevel
from nsys_diagnose.model.nesting import NO_RANGE, ThreadRanges
from nsys_diagnose.model.trace import THREADS_PER_PID, CallKind
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.lines.locating import locate

SERIES_POINTS = 500  # about as many as a chart has room for
MAX_BLOCKS, MAX_HOLDERS = 2_000, 8  # the largest
MIN_HOLDER_SHARE = 0.01  # of the peak
MIN_GROWTH_STEPS = 4  # with fewer, a cache that is still filling looks like a leak
_ALLOCATORS = r"^aten::(empty|new_empty|resize_|_to_copy|to$|clone|contiguous|zeros)"  # these only serve their caller


def failed_allocations(timeline: Timeline, gpu: GpuWindow) -> Ints:
    """When CUDA or the framework refused one of this GPU's processes memory."""
    calls = timeline.host.calls
    failed = calls[calls["failed"].arg_true()].filter(
        pl.col("kind") == CallKind.ALLOCATE, pl.col("name").cast(pl.String).str.contains("Malloc|MemAlloc|MemCreate")
    )
    failed = failed.filter(
        ~pl.col("name").cast(pl.String).str.contains("Host"),
        (pl.col("thread") // THREADS_PER_PID).is_in(list(gpu.timeline.pids)),
    )
    return np.union1d(column(failed, "start_ns"), column(gpu.timeline.memory.filter(change_bytes=0), "start_ns"))


def _held(events: pl.DataFrame) -> Ints:
    return column(events, "reserved_bytes" if events["allocated_bytes"].has_nulls() else "allocated_bytes")


def _by_step(gpu: GpuWindow) -> tuple[Ints, Ints]:
    """The least and the most that each step holds."""
    events, held = gpu.timeline.memory, np.append(0, _held(gpu.timeline.memory))
    firsts = np.searchsorted(column(events, "start_ns"), gpu.edges_ns if gpu.step_count else np.zeros(1, np.int64))
    firsts = firsts[firsts > 0]  # before the first record, nothing is known
    if len(firsts) < 2:
        return held[:0], held[:0]
    # A step begins with what the one before it left, and ends with what it leaves.
    least, most = (own(own.reduceat(held, firsts)[:-1], held[firsts[1:]]) for own in (np.minimum, np.maximum))
    return least, most


def _growth_bytes(least: Ints) -> int | None:
    """A leak shows in each quarter of the run; a cache that fills levels off."""
    if len(least) < MIN_GROWTH_STEPS:
        return None
    quarters = [np.median(part) for part in np.array_split(least, MIN_GROWTH_STEPS)]
    return round((least[-1] - least[0]) / (len(least) - 1)) if (np.diff(quarters) > 0).all() else 0


def _operators(timeline: Timeline, blocks: pl.DataFrame) -> list[str | None]:
    host, thread, times_ns = timeline.host, column(blocks, "thread"), column(blocks, "start_ns")
    telling = host.signatures.filter(~pl.col("name").str.contains(_ALLOCATORS))
    span = Span(int(times_ns.min()), int(times_ns.max()))
    calls = host.operators.filter(
        pl.col("start_ns") <= span.end_ns,
        pl.col("end_ns") >= span.start_ns,
        pl.col("signature").is_in(telling["signature"].implode()),
    )
    if calls.is_empty():
        return [None] * blocks.height
    name_of = dict(telling.select("signature", "name").iter_rows())
    rows = ThreadRanges(calls, []).rows_at(thread, times_ns).tolist()
    return [None if row == NO_RANGE else names.range(name_of[calls["signature"][row]]) for row in rows]


def _holders(run: TraceNeeds, events: pl.DataFrame, peak_bytes: int) -> tuple[MemoryHolder, ...]:
    """`events` end at the peak."""
    live = events.drop_nulls("address").unique("address", keep="last", maintain_order=True)
    blocks = live.filter(pl.col("change_bytes") > 0).sort("change_bytes", descending=True, maintain_order=True)
    if (blocks := blocks.head(MAX_BLOCKS)).is_empty():
        return ()
    moments = blocks.select("thread", host_ns="start_ns", call=NO_CALL, kernel=pl.lit(None, pl.String), lasts=True)
    places = locate(run.timeline, moments, run.program.framework.is_python)
    sizes = sums(zip(zip(_operators(run.timeline, blocks), places, strict=True), blocks["change_bytes"], strict=True))
    found = (
        MemoryHolder(operator=operator, place=place, size_bytes=size)
        for (operator, place), size in sizes.items()
        if size >= MIN_HOLDER_SHARE * peak_bytes
    )
    holders = tuple(sorted(found, key=lambda own: -own.size_bytes)[:MAX_HOLDERS])
    return holders if any(own.operator or own.place for own in holders) else ()


def _series(events: pl.DataFrame) -> tuple[MemoryLevel, ...]:
    times_ns = column(events, "start_ns")
    part = (pl.col("start_ns") - times_ns[0]) // (int(times_ns[-1] - times_ns[0]) // SERIES_POINTS + 1)
    sizes = pl.col("reserved_bytes", "allocated_bytes")
    highest = events.group_by(part.alias("part"), maintain_order=True).agg(pl.col("start_ns").first(), sizes.max())
    # Where nothing happens for a while, what stays is the last level, not the highest.
    left = events.group_by(part.alias("part"), maintain_order=True).agg(pl.col("start_ns").last(), sizes.last())
    left = left.filter(pl.col("part").shift(-1).fill_null(-1) != pl.col("part") + 1)
    rows = pl.concat([highest, left]).drop("part").unique(maintain_order=True).sort("start_ns", maintain_order=True)
    return tuple(MemoryLevel(**row) for row in rows.iter_rows(named=True))


def _is_from_the_start(timeline: Timeline, gpu: GpuWindow) -> bool:
    began_late = any(name.endswith("ProfilerStart") for name in timeline.host.calls["name"].head(1))
    return not began_late and gpu.timeline.memory["start_ns"][0] <= gpu.timeline.extent.start_ns


def _usage(run: TraceNeeds, gpu: GpuWindow, in_detail: bool) -> Memory:
    events, held = gpu.timeline.memory, _held(gpu.timeline.memory)
    peak, (least, most), has_tensors = int(held.argmax()), _by_step(gpu), not events["allocated_bytes"].has_nulls()
    shows_steps = len(least) and (has_tensors or not run.program.framework.runs_models)
    return Memory(
        capacity_bytes=gpu.device.memory_bytes,
        peak_reserved_bytes=int(column(events, "reserved_bytes").max()),
        peak_allocated_bytes=int(held[peak]) if has_tensors else None,
        peak_ns=events["start_ns"][peak],
        is_complete=has_tensors or _is_from_the_start(run.timeline, gpu),
        persistent_bytes=round(np.median(least)) if shows_steps else None,
        step_bytes=round(np.median(most - least)) if shows_steps else None,
        growth_bytes_per_step=_growth_bytes(least),
        failed_allocations=len(failed_allocations(run.timeline, gpu)),
        holders=_holders(run, events[: peak + 1], int(held[peak])) if in_detail else (),
        series=_series(events) if in_detail else (),
    )


def memory_usage(run: TraceNeeds) -> dict[int, Memory]:
    """By GPU index, the fullest first."""
    recorded = [gpu for gpu in run.window.gpus if gpu.timeline.memory.height]
    recorded.sort(key=lambda gpu: -int(_held(gpu.timeline.memory).max()))
    return {gpu.index: _usage(run, gpu, gpu is recorded[0]) for gpu in recorded}
