"""The ranges of every launching thread as one forest, with autograd's work under the range that waits for it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.analysis.compute.passes import Passes
from nsys_diagnose.analysis.compute.repeated_blocks import repeated_blocks
from nsys_diagnose.analysis.timeline.threads import Threads
from nsys_diagnose.core.arrays import Flags, Ints, categories, column, groups
from nsys_diagnose.core.intervals import FOREVER_NS, Span, Spans
from nsys_diagnose.model.breakdown import Pass
from nsys_diagnose.model.catalogue.matching import matches
from nsys_diagnose.model.catalogue.passes import CONVOLUTION_RANGE, OPERATOR_RANGE, PASS_RANGES
from nsys_diagnose.model.nesting import NO_RANGE, RangeTree

ROOT = 0  # the row that stands for all time outside ranges
# Labels of the rows that no range recorded. Those of recorded ranges are codes, from 0 up.
ROOT_LABEL, AUTOGRAD_LABEL, FIRST_BLOCK_LABEL = -1, -2, -3
_ALWAYS = Span(-FOREVER_NS, FOREVER_NS)


class ThreadWork(NamedTuple):
    launch_ns: list[Ints]
    """Of its kernels, for each GPU."""
    step_starts_ns: Ints
    """On the host. Empty without a loop."""

    @property
    def one_step(self) -> Span:
        middle = len(self.step_starts_ns) // 2
        return Span(*self.step_starts_ns[middle - 1 : middle + 1]) if middle else _ALWAYS


def _label_passes(labels: pl.DataFrame) -> Passes:
    passes = np.full(labels.height, Pass.UNKNOWN, dtype=np.int8)
    for told, pattern in reversed(PASS_RANGES):
        passes[labels.select(matches("label", pattern)).to_series().to_numpy()] = told
    return passes


def _with_blocks(ranges: pl.DataFrame, blocks: list[Spans]) -> pl.DataFrame:
    added = (
        pl.DataFrame({"start_ns": spans.start_ns, "end_ns": spans.end_ns}).with_columns(
            label=pl.lit(FIRST_BLOCK_LABEL - number, pl.Int64), source=pl.lit(NO_RANGE, pl.Int64), operator=False
        )
        for number, spans in enumerate(blocks)
    )
    return pl.concat([ranges, *added]).sort("start_ns", "end_ns", descending=[False, True], maintain_order=True)


class RangeForest:
    """`parent`, `label`, `start_ns`, `source` and `step` have one value for each row.

    `source` is a row of the trace's ranges. `step` tells apart the steps of a parent that lasts for several.
    """

    def __init__(
        self, ranges: pl.DataFrame, threads: Threads, work: dict[int, ThreadWork], autograd: dict[int, int]
    ) -> None:
        self.names = ranges["name"]
        self.labels = categories(ranges["label"])
        texts = pl.DataFrame({"label": self.labels}, {"label": pl.String})
        self.is_operator = texts["label"].str.contains(OPERATOR_RANGE).to_numpy()
        self._label_passes = _label_passes(texts)
        self._parts: list[tuple[Ints, ...]] = []
        self._count = 0
        self._flat: dict[int, Spans] = {}
        self._add_unrecorded(np.array([ROOT]), ROOT_LABEL)
        owners = {member for thread in work for member in threads.group_of(thread)}
        roots = {
            thread: self._add_thread(ranges, rows, work.get(thread))
            for thread, rows in groups(column(ranges, "thread"))
            if thread in owners
        }
        self._join()
        own = dict(self._flat)
        for thread in sorted(owners):
            if thread in autograd:
                self._hang_autograd(thread, own.get(autograd[thread], Spans.of()), roots.get(thread))
            elif thread not in own:
                self._flat[thread] = next(
                    (own[other] for other in threads.group_of(thread) if other in own), Spans.of()
                )

    def _add(self, parent: Ints, label: Ints, start_ns: Ints, source: Ints, step: Ints) -> Ints:
        self._parts.append((parent, label, start_ns, source, step))
        self._count += len(parent)
        return np.arange(self._count - len(parent), self._count)

    def _add_unrecorded(self, parent: Ints, label: int) -> Ints:
        return self._add(parent, *(np.full(len(parent), value) for value in (label, 0, NO_RANGE, 0)))

    def _join(self) -> None:
        joined = tuple(np.concatenate(arrays) for arrays in zip(*self._parts, strict=True))
        self.parent, self.label, self.start_ns, self.source, self.step = joined
        self._parts = [joined]

    def _add_thread(self, every: pl.DataFrame, rows: Ints, work: ThreadWork | None) -> Ints:
        """Returns the rows of its outermost ranges."""
        label = column(every, "label")[rows].astype(np.int64)
        times_ns = {name: column(every, name)[rows] for name in ("start_ns", "end_ns")}
        ranges = pl.DataFrame({**times_ns, "label": label, "source": rows, "operator": self.is_operator[label]})
        if work and ranges["operator"].any():
            blocks = repeated_blocks(ranges, np.sort(np.concatenate(work.launch_ns), kind="stable"), work.one_step)
            ranges = _with_blocks(ranges, blocks) if blocks else ranges
        tree, first = RangeTree(ranges), self._count
        self._flat[every["thread"][int(rows[0])]] = Spans(tree.flat.start_ns, tree.flat.end_ns, tree.flat.tag + first)
        outermost = tree.parent == NO_RANGE
        parent = np.where(outermost, ROOT, tree.parent + first)
        edges_ns = work.step_starts_ns if work else np.empty(0, dtype=np.int64)
        began, ended = (np.searchsorted(edges_ns, column(ranges, name)) for name in ("start_ns", "end_ns"))
        # A step's own range holds one start of a step. The number of the thread's first row keeps threads apart.
        step = np.where(outermost | (ended - began > 1)[tree.parent], (first << 32) + ended, 0)
        label, start_ns, source = (column(ranges, name) for name in ("label", "start_ns", "source"))
        return self._add(parent, label, start_ns, source, step)[np.flatnonzero(outermost)]

    def _labelled(self, by_label: Flags) -> Flags:
        flags: Flags = np.append(by_label, False)[np.maximum(self.label, -1)]
        return flags

    @cached_property
    def in_convolution(self) -> Flags:
        """Whether each row is a convolution operator, or lies in one."""
        labels = pl.Series(self.labels, dtype=pl.String)
        flags = self._labelled(labels.str.contains(CONVOLUTION_RANGE).to_numpy())
        for rows in self.levels if flags.any() else ():
            flags[rows] |= flags[self.parent[rows]]
        return flags

    def _outside_operators(self, rows: Ints) -> Ints:
        """Each row or, if it is or lies in an operator, the row around the outermost such operator."""
        is_operator, outside = self._labelled(self.is_operator), rows.copy()
        places, above = np.arange(len(rows)), rows
        while len(places):
            outside[places[is_operator[above]]] = self.parent[above[is_operator[above]]]
            places, above = places[above != ROOT], self.parent[above[above != ROOT]]
        return outside

    def _hang_autograd(self, thread: int, waiting: Spans, outermost: Ints | None) -> None:
        """Under the range that the waiting thread is in, with a row between unless that range says backward.

        That thread runs the backward pass's CPU operators meanwhile. They are beside autograd's work, not around it.
        """
        outside = waiting.complement(_ALWAYS)
        hosts = Spans.merge([waiting, Spans.of(outside.start_ns, outside.end_ns, ROOT)])
        rows, places = np.unique(self._outside_operators(hosts.tag.astype(np.int64)), return_inverse=True)
        unnamed = self._own_passes(rows) != Pass.BACKWARD
        rows[unnamed] = self._add_unrecorded(rows[unnamed], AUTOGRAD_LABEL)
        self._join()
        hosts, own = Spans.of(hosts.start_ns, hosts.end_ns, rows[places]), self._flat.get(thread, Spans.of())
        if outermost is not None:
            self.parent[outermost] = hosts.tag[np.searchsorted(hosts.end_ns, self.start_ns[outermost], "right")]
        self._flat[thread] = Spans.merge([own, hosts - own])

    def _own_passes(self, rows: Ints) -> Passes:
        passes: Passes = np.append(self._label_passes, np.int8(Pass.UNKNOWN))[np.maximum(self.label[rows], -1)]
        return passes

    def flat(self, thread: int) -> Spans:
        """The thread's time in ranges, tagged with the row of the innermost."""
        return self._flat.get(thread, Spans.of())

    def rows_at(self, thread: int, times_ns: Ints) -> Ints:
        if not len(flat := self.flat(thread)):
            return np.full(len(times_ns), ROOT)
        places = np.searchsorted(flat.start_ns, times_ns, "right") - 1
        return np.where((places >= 0) & (times_ns < flat.end_ns[places]), flat.tag[places], ROOT)

    @cached_property
    def levels(self) -> list[Ints]:
        """The rows at each depth, from the root's children down."""
        depth, above = (np.arange(len(self.parent)) != ROOT).astype(np.int64), self.parent.copy()
        while len(rows := np.flatnonzero(above != ROOT)):
            depth[rows] += depth[above[rows]]
            above[rows] = above[above[rows]]
        return [rows for _, rows in groups(depth)][1:]

    @cached_property
    def passes(self) -> Passes:
        """The innermost range that names a pass holds. But a forward pass is part of any other pass around it."""
        passes = self._own_passes(np.arange(len(self.parent)))
        for rows in self.levels:
            own, outer = passes[rows], passes[self.parent[rows]]
            inherits = (own == Pass.UNKNOWN) | ((own == Pass.FORWARD) & (outer != Pass.UNKNOWN))
            passes[rows] = np.where(inherits, outer, own)
        return passes

    def with_descendants(self, own: Ints) -> Ints:
        totals = own.copy()
        for rows in reversed(self.levels):
            np.add.at(totals, self.parent[rows], totals[rows])
        return totals
