"""Nested ranges on one thread: which is innermost at a moment, and what lies around it."""

from functools import cached_property

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.keyed import KeyedSpans, Lanes
from nsys_diagnose.model.errors import InputError

NO_RANGE = -1
MAX_DEPTH = 10_000  # real programs reach a few dozen; the searches here take a round for each level


class RangeTree:
    """`ranges` are one thread's, sorted by start with outer ranges first."""

    def __init__(self, ranges: pl.DataFrame) -> None:
        self.ranges = ranges.rechunk()
        self._start_ns, self._end_ns = column(self.ranges, "start_ns"), column(self.ranges, "end_ns")
        open_ranges = np.arange(ranges.height) - np.searchsorted(np.sort(self._end_ns), self._start_ns, "right")
        if open_ranges.max(initial=0) >= MAX_DEPTH:
            raise InputError(f"a thread has over {MAX_DEPTH:,} NVTX ranges open at once; pop each range that is pushed")
        # The parent is the nearest earlier range that ends no sooner. Pointer jumping finds all at once.
        self.parent = np.arange(ranges.height) - 1
        unsure = np.arange(1, ranges.height)
        while len(unsure):
            unsure = unsure[self._end_ns[self.parent[unsure]] < self._end_ns[unsure]]
            self.parent[unsure] = self.parent[self.parent[unsure]]
            unsure = unsure[self.parent[unsure] != NO_RANGE]

    def innermost_at(self, times_ns: Ints) -> Ints:
        rows: Ints = np.searchsorted(self._start_ns, times_ns, "right") - 1
        unsure = np.flatnonzero(rows != NO_RANGE)
        while len(unsure):
            unsure = unsure[self._end_ns[rows[unsure]] <= times_ns[unsure]]
            rows[unsure] = self.parent[rows[unsure]]
            unsure = unsure[rows[unsure] != NO_RANGE]
        return rows

    @cached_property
    def flat(self) -> Spans:
        """The thread's annotated time, tagged with the row of the innermost range."""
        edges_ns = np.sort(np.concatenate([self._start_ns, self._end_ns]))
        spans = Spans.of(edges_ns[:-1], edges_ns[1:], self.innermost_at(edges_ns[:-1]))
        return spans[spans.tag != NO_RANGE]


class ThreadRanges:
    """`ranges` are those of any threads, each thread's in the order that `RangeTree` needs. Rows are theirs."""

    def __init__(self, ranges: pl.DataFrame) -> None:
        self.parent, self.flat = np.full(ranges.height, NO_RANGE), KeyedSpans.of({})
        """`flat` is by thread, and otherwise as in `RangeTree`."""
        if ranges.is_empty():
            return
        thread, start_ns, end_ns = (column(ranges, name) for name in ("thread", "start_ns", "end_ns"))
        lanes, order = Lanes(thread, start_ns, end_ns), np.argsort(thread, kind="stable")
        start, end = lanes.places(thread[order], start_ns[order], end_ns[order])
        tree = RangeTree(pl.DataFrame({"start_ns": start, "end_ns": end}))
        self.parent[order] = np.append(order, NO_RANGE)[tree.parent]
        self.flat = lanes.unfolded(Spans.of(tree.flat.start_ns, tree.flat.end_ns, order[tree.flat.tag]))

    def paths(self, rows: Ints, names: pl.Series) -> pl.Series:
        """For each of `rows`, the list of the `names` of the ranges from the outermost in to that one."""
        distinct, places = np.unique(rows, return_inverse=True)
        levels, owner, above = [], np.arange(len(distinct)), distinct
        while len(above):
            levels.append(pl.DataFrame({"owner": owner, "name": names.gather(above)}))
            inside = self.parent[above] != NO_RANGE
            owner, above = owner[inside], self.parent[above][inside]
        return pl.concat(reversed(levels)).group_by("owner").agg("name").sort("owner")["name"].gather(places)
