"""Launches that wait for the driver while another thread of their process copies from pageable memory."""

import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import column
from nsys_diagnose.core.once import once
from nsys_diagnose.core.units import US
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.launches import NO_CALL
from nsys_diagnose.model.trace import THREADS_PER_PID, CallKind, OpKind

MIN_HELD_NS = 500 * US  # a hundred times a usual launch
MAX_RELEASE_NS = 200 * US  # between the two returns; either thread can be the first


@once
def held_launches(timeline: Timeline) -> pl.DataFrame:
    """start_ns, end_ns and thread of the slow launch calls that begin during such an upload's call, and end with it."""
    calls, pid = timeline.host.calls.select("start_ns", "end_ns", "thread", "kind"), pl.col("thread") // THREADS_PER_PID
    is_slow = pl.col("end_ns") - pl.col("start_ns") >= MIN_HELD_NS
    launches = frames.filtered(calls, is_slow, kind=int(CallKind.LAUNCH)).drop("kind")
    uploads = (gpu.ops_of([OpKind.H2D]).filter("pageable", pl.col("call") != NO_CALL) for gpu in timeline.gpus)
    copying = pl.concat([calls.clear(), *(calls[column(own, "call")] for own in uploads if launches.height)])
    copying = copying.filter(is_slow).select("end_ns", pid=pid, began_ns="start_ns", copier="thread").sort("end_ns")
    near = launches.with_columns(pid=pid).sort("end_ns")
    near = near.join_asof(
        copying, on="end_ns", by="pid", strategy="nearest", tolerance=MAX_RELEASE_NS, check_sortedness=False
    )
    held = near.filter(pl.col("copier") != pl.col("thread"), pl.col("began_ns") <= pl.col("start_ns") + MAX_RELEASE_NS)
    return held.select(launches.columns).sort("start_ns")
