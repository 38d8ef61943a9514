"""Tell the bubbles of a pipeline from the waits of a stencil, which uses the same sends and receives."""

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core.arrays import column, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.once import once
from nsys_diagnose.findings.rule import TraceNeeds
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.program.collectives import by_gpu, waiting_spans
from nsys_diagnose.program.window import Window

MAX_OVERLAP_SHARE = 0.25  # of its partner's compute; a rank that did more meanwhile worked beside it, only faster
MIN_SERIAL_WAITING = 0.4  # of all waiting; the steady part of a pipeline's schedule also has waits of the other kind
MIN_MUTUAL_SHARE = 0.1  # of the longest such waiting; if only one rank ever waits, it just has less to do


def _serial_ns(window: Window, sends: pl.DataFrame) -> list[int]:
    """For each GPU, its waiting for a result that the partner computed from start to end while this GPU had no work."""
    gpus, times_ns = {gpu.index: gpu for gpu in window.gpus}, []
    waits = sends.filter(pl.col("last_gpu") != pl.col("gpu"), pl.col("last_gpu").is_in(list(gpus)))
    own_waits, own_sends = by_gpu(waits), by_gpu(sends)
    for gpu in window.gpus:
        own, time_ns = own_waits.get(gpu.index, waits.clear()), 0
        for late, rows in groups(column(own, "last_gpu")):
            arrival_ns = column(own, "last_arrival_ns")[rows]
            ends_ns = np.append(gpus[late].span.start_ns, np.sort(column(own_sends.get(late, sends.clear()), "end_ns")))
            began_ns = ends_ns[np.maximum(np.searchsorted(ends_ns, arrival_ns) - 1, 0)]
            ours_ns, theirs_ns = (
                one.ledger.pieces[Reason.COMPUTE].covered_between(began_ns, arrival_ns) for one in (gpu, gpus[late])
            )
            serial = (ours_ns < MAX_OVERLAP_SHARE * theirs_ns) & (2 * theirs_ns > arrival_ns - began_ns)
            time_ns += int((arrival_ns - column(own, "start_ns")[rows])[serial].sum())
        times_ns.append(time_ns)
    return times_ns


@once
def pipeline_bubbles(run: TraceNeeds) -> dict[int, Spans]:
    """By GPU, the waiting in sends and receives with no compute beside it. Empty unless the ranks take turns."""
    window, sends = run.window, catalogue.named(run.collectives.ops, "name", catalogue.POINT_TO_POINT_KERNEL)
    if len(window.gpus) < 2 or sends.is_empty():
        return {}
    own = by_gpu(sends)
    bubbles = {
        gpu.index: gpu.parts.clip(waiting_spans(own.get(gpu.index, sends.clear()))) - gpu.pieces(Reason.COMPUTE)
        for gpu in window.gpus
    }
    serial_ns = sorted(_serial_ns(window, sends))
    mutual = serial_ns[-2] > MIN_MUTUAL_SHARE * serial_ns[-1]
    waiting_ns = sum(spans.total_ns for spans in bubbles.values())
    return bubbles if mutual and sum(serial_ns) >= MIN_SERIAL_WAITING * waiting_ns else {}
