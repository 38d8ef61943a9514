"""Match each collective kernel with the same collective on other GPUs."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.analysis.timeline.clocks import NOTABLE_OFFSET_NS
from nsys_diagnose.core.arrays import Ints, column, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.units import US
from nsys_diagnose.model.trace import OpKind

PARTNER_SLACK_NS = 1_000 * US  # the ranks of one collective finish within this of each other
SKEW_NEIGHBOURS = 51  # collectives; enough to outvote uneven ends, and few enough to follow a drift


def _nearest(sorted_ns: Ints, times_ns: Ints) -> Ints:
    return np.searchsorted(sorted_ns[:-1] + np.diff(sorted_ns) // 2, times_ns)


def _skews(ops: pl.DataFrame) -> Ints:
    """For each collective, how far its GPU's clock is still ahead of the first GPU's.

    Partners end together, so a steady difference between their ends is clock error. A few microseconds of it, summed
    over thousands of collectives, would pass for waiting.
    """
    end_ns, skews_ns = column(ops, "end_ns"), np.zeros(ops.height, dtype=np.int64)
    by_gpu = [rows for _, rows in groups(column(ops, "gpu"))]
    first_ns = np.sort(end_ns[by_gpu[0]]) if by_gpu else end_ns
    for rows in by_gpu[1:]:
        apart_ns = end_ns[rows] - first_ns[_nearest(first_ns, end_ns[rows])]
        usual_ns = pl.Series(apart_ns).rolling_median(SKEW_NEIGHBOURS, min_samples=1, center=True).to_numpy()
        skews_ns[rows] = np.where(np.abs(usual_ns) <= NOTABLE_OFFSET_NS, usual_ns, 0)
    return skews_ns


def last_arrivals(ops: pl.DataFrame) -> tuple[Ints, Ints]:
    """The rows of collectives that have partners, and for each the row of the last of them to start.

    Partners have one name, overlap, and end together: none can finish before the last has arrived.
    """
    rows = np.flatnonzero(column(ops, "kind") == OpKind.COLLECTIVE)
    start_ns, end_ns, gpu = (column(ops, name)[rows] for name in ("start_ns", "end_ns", "gpu"))
    last, matched = np.arange(len(rows)), np.zeros(len(rows), dtype=np.bool_)
    for _, named in groups(column(ops, "name")[rows]):
        for partner_gpu, on_gpu in groups(gpu[named]):
            theirs = named[on_gpu][np.argsort(end_ns[named[on_gpu]], kind="stable")]
            asking = named[gpu[named] != partner_gpu]
            nearest = theirs[_nearest(end_ns[theirs], end_ns[asking])]
            overlaps = (start_ns[nearest] < end_ns[asking]) & (start_ns[asking] < end_ns[nearest])
            overlaps &= np.abs(end_ns[nearest] - end_ns[asking]) <= PARTNER_SLACK_NS
            asking, nearest = asking[overlaps], nearest[overlaps]
            matched[asking] = True
            later = start_ns[nearest] > start_ns[last[asking]]
            last[asking[later]] = nearest[later]
    return rows[matched], rows[last[matched]]


@dataclass(frozen=True)
class Collectives:
    ops: pl.DataFrame
    """Those in the window, with `last_arrival_ns` and `last_gpu`: when the last partner started, and on which GPU.
    Both are null for a collective with no partner in the trace."""

    @property
    def any_matched(self) -> bool:
        return not self.ops.is_empty() and self.ops["last_arrival_ns"].count() > 0


def waiting_spans(collectives: pl.DataFrame) -> Spans:
    """When some of `Collectives.ops` had started, and their last partner had not."""
    return Spans.cover(collectives.drop_nulls("last_arrival_ns").select("start_ns", end_ns="last_arrival_ns"))


def match_collectives(timeline: Timeline, window: Window) -> Collectives:
    if not window.gpus:
        return Collectives(pl.DataFrame())
    wanted = ("start_ns", "end_ns", "gpu", "kind", "name", "call")
    ops = pl.concat(gpu.ops.select(wanted).filter(kind=int(OpKind.COLLECTIVE)) for gpu in timeline.gpus).rechunk()
    skews_ns = pl.Series(_skews(ops))
    on_one_clock = ops.with_columns(pl.col("start_ns", "end_ns") - skews_ns)
    rows, last = last_arrivals(on_one_clock)
    partner = pl.repeat(None, ops.height, dtype=pl.Int64, eager=True).scatter(rows, last)
    arrival_ns = on_one_clock["start_ns"].gather(partner) + skews_ns
    ops = ops.with_columns(last_arrival_ns=arrival_ns, last_gpu=ops["gpu"].gather(partner))
    inside = [(pl.col("gpu") == gpu.index) & pl.col("start_ns").is_between(*gpu.span, "left") for gpu in window.gpus]
    return Collectives(ops.filter(pl.any_horizontal(inside)))
