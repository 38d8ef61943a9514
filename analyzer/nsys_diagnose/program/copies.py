"""Rates of copies between host and GPU."""

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.parallelism import FSDP_GATHER_RANGE
from nsys_diagnose.core.arrays import columns
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.core.units import SECOND
from nsys_diagnose.events.build import GpuTimeline, Timeline
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.hardware.gpus import LARGE_COPY_BYTES, is_integrated, link_bytes_per_s
from nsys_diagnose.model.trace import HOST_COPY_KINDS

AT_LINK_RATE = 0.9  # of the usual rate; machines of one kind differ by about this much
DURATION_NS = pl.col("end_ns") - pl.col("start_ns")


def total_bytes(copies: pl.DataFrame) -> int:
    return int(copies["size_bytes"].sum())


def moves_parameters(timeline: Timeline, copies: pl.DataFrame) -> bool:
    """Whether most of these bytes are moved while FSDP gathers, and so are parameters."""
    ranges = catalogue.named(timeline.host.ranges, "label", FSDP_GATHER_RANGE)
    if ranges.is_empty() or (launched := copies.filter(pl.col("call") != NO_CALL)).is_empty():
        return False
    inside = KeyedSpans.cover(ranges).contains(*columns(launched, "thread", "launch_ns"))
    return 2 * total_bytes(launched.filter(inside)) > total_bytes(launched)


def large_copy_rate(copies: pl.DataFrame) -> float | None:
    """Bytes a second over the copies large enough to show it."""
    large = copies.filter(pl.col("size_bytes") >= LARGE_COPY_BYTES, DURATION_NS > 0)
    return large.select(pl.col("size_bytes").sum() / DURATION_NS.sum() * SECOND).item() if large.height else None


def best_copy_rate(gpu: GpuTimeline) -> float:
    """Bytes a second in the fastest kind of large copy between this GPU and the host, or 0."""
    copies = gpu.ops_of(HOST_COPY_KINDS)
    return max((large_copy_rate(alike) or 0 for alike in copies.partition_by("kind", "pageable")), default=0)


def pinned_rate(gpu: GpuTimeline) -> tuple[float, bool]:
    """Bytes a second that pinned copies would reach, and whether the trace itself shows that rate."""
    seen, usual = best_copy_rate(gpu), link_bytes_per_s(gpu.device.name)
    if seen and is_integrated(gpu.device):
        return seen, True  # there is no link whose rate they could rise to
    pinned = gpu.ops_of(HOST_COPY_KINDS).filter(~pl.col("pageable"))
    return (seen, True) if seen >= usual * AT_LINK_RATE or large_copy_rate(pinned) else (usual, False)
