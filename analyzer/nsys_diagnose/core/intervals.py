"""Interval arithmetic, written once. Intervals are half-open, in integer nanoseconds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose.core.arrays import Flags, Ints, column, run_starts, sorting_order

NO_TAG = -1
FOREVER_NS = 2**62 + 2**60  # later than any time that a reader accepts


class Span(NamedTuple):
    start_ns: int
    end_ns: int

    @property
    def length_ns(self) -> int:
        return self.end_ns - self.start_ns

    def __and__(self, other: "Span") -> "Span":
        """What the two share, which may be empty."""
        start_ns = max(self.start_ns, other.start_ns)
        return Span(start_ns, max(min(self.end_ns, other.end_ns), start_ns))


def first_after(times_ns: Ints, moments_ns: Ints) -> Ints:
    """For each moment, the first of the sorted `times_ns` that is not before it, or FOREVER_NS."""
    return np.append(times_ns, FOREVER_NS)[np.searchsorted(times_ns, moments_ns)]


@dataclass(frozen=True)
class Spans:
    """Sorted intervals that do not overlap. Each has a tag, usually a row number, which its pieces inherit."""

    start_ns: Ints
    end_ns: Ints
    tag: NDArray[np.int32]

    @staticmethod
    def of(start_ns: Any = (), end_ns: Any = (), tag: Any = NO_TAG) -> "Spans":
        """From intervals that are already sorted and disjoint. Empty ones are left out."""
        start, end = np.asarray(start_ns, dtype=np.int64), np.asarray(end_ns, dtype=np.int64)
        spans = Spans(start, end, np.broadcast_to(np.asarray(tag, dtype=np.int32), start.shape))
        keep = end > start
        return spans if keep.all() else spans[keep]

    @staticmethod
    def union(start_ns: Ints, end_ns: Ints, tag: Any = NO_TAG) -> "Spans":
        """The time that any of the intervals covers. A merged run takes the tag of its first interval."""
        tags = np.broadcast_to(tag, start_ns.shape)
        if not len(start_ns):
            return Spans.of()
        if (order := sorting_order(start_ns)) is not None:
            start_ns, end_ns, tags = start_ns[order], end_ns[order], tags[order]
        reach_ns = np.maximum.accumulate(end_ns)
        opens = np.append(True, start_ns[1:] >= reach_ns[:-1])
        if opens.all():
            return Spans.of(start_ns, end_ns, tags)
        return Spans.of(start_ns[opens], reach_ns[np.append(opens[1:], True)], tags[opens])

    @staticmethod
    def cover(frame: pl.DataFrame) -> "Spans":
        """The union of a frame's start_ns and end_ns."""
        return Spans.union(column(frame, "start_ns"), column(frame, "end_ns"))

    @staticmethod
    def merge(parts: Iterable["Spans"]) -> "Spans":
        """The union of several sets. Intervals that only touch stay apart, and keep their tags."""
        filled = [part for part in parts if len(part)]
        if len(filled) < 2:
            return filled[0] if filled else Spans.of()
        return Spans.union(
            np.concatenate([part.start_ns for part in filled]),
            np.concatenate([part.end_ns for part in filled]),
            np.concatenate([part.tag for part in filled]),
        )

    @staticmethod
    def overlay(parts: Sequence["Spans"]) -> "Spans":
        """At each moment, the interval of the first of the sets that has one. There is at least one set."""
        if len(parts) == 1:
            return parts[0]
        upper, lower = Spans.overlay(parts[: len(parts) // 2]), Spans.overlay(parts[len(parts) // 2 :])
        return Spans.merge([upper, lower - upper])

    def __len__(self) -> int:
        return len(self.start_ns)

    def __getitem__(self, rows: Any) -> "Spans":
        return Spans(self.start_ns[rows], self.end_ns[rows], self.tag[rows])

    @property
    def length_ns(self) -> Ints:
        return self.end_ns - self.start_ns

    @property
    def total_ns(self) -> int:
        return int(self.length_ns.sum())

    @property
    def hull(self) -> Span:
        return Span(int(self.start_ns[0]), int(self.end_ns[-1])) if len(self) else Span(0, 0)

    def complement(self, within: Span | None = None) -> "Spans":
        low_ns, high_ns = within or (-FOREVER_NS, FOREVER_NS)
        inner = self.clip(Span(low_ns, high_ns))
        return Spans.of(np.append(low_ns, inner.end_ns), np.append(inner.start_ns, high_ns))

    def clip(self, span: Span) -> "Spans":
        if span.end_ns <= span.start_ns:
            return self[:0]
        inner = self[np.searchsorted(self.end_ns, span.start_ns, "right") : np.searchsorted(self.start_ns, span.end_ns)]
        if not len(inner) or (inner.start_ns[0] >= span.start_ns and inner.end_ns[-1] <= span.end_ns):
            return inner
        return Spans.of(np.maximum(inner.start_ns, span.start_ns), np.minimum(inner.end_ns, span.end_ns), inner.tag)

    def pairs(self, other: "Spans") -> tuple[Ints, Ints]:
        """The rows of `self` and of `other` that overlap, in time order."""
        if len(other) < len(self):  # search for the few among the many
            theirs, ours = other.pairs(self)
            return ours, theirs
        return other.met_by(self.start_ns, self.end_ns)

    def met_by(self, start_ns: Ints, end_ns: Ints) -> tuple[Ints, Ints]:
        """The rows of the given intervals and of `self` that overlap. The given ones may overlap each other."""
        first = np.searchsorted(self.end_ns, start_ns, "right")
        counts = np.searchsorted(self.start_ns, end_ns) - first
        given = np.repeat(np.arange(len(start_ns)), counts)
        return given, np.arange(len(given)) + np.repeat(first - (np.cumsum(counts) - counts), counts)

    def touches(self, other: "Spans") -> Flags:
        flags = np.zeros(len(self), dtype=np.bool_)
        flags[self.pairs(other)[0]] = True
        return flags

    def __and__(self, other: "Spans") -> "Spans":
        """The parts of `self` that lie in `other`, with the tags of `self`."""
        if not len(self) or not len(other):
            return self[:0]
        ours, theirs = self.pairs(other)
        return Spans(
            np.maximum(self.start_ns[ours], other.start_ns[theirs]),
            np.minimum(self.end_ns[ours], other.end_ns[theirs]),
            self.tag[ours],
        )

    def __sub__(self, other: "Spans") -> "Spans":
        if not len(self) or not len(other):
            return self
        ours, theirs = self.pairs(other)
        if not len(ours):
            return self
        # Most rows are usually untouched, so only the others are cut, and their pieces put back in their places.
        cut = ours[run_starts(ours)]
        near = other[theirs[run_starts(theirs)]]
        pieces = Spans.of(self.start_ns[cut], self.end_ns[cut], np.arange(len(cut))) & near.complement()
        counts = np.ones(len(self), dtype=np.intp)
        counts[cut] = np.bincount(pieces.tag, minlength=len(cut))
        left = Spans(self.start_ns.repeat(counts), self.end_ns.repeat(counts), self.tag.repeat(counts))
        places = cut[pieces.tag] - pieces.tag + np.arange(len(pieces))
        left.start_ns[places], left.end_ns[places] = pieces.start_ns, pieces.end_ns
        return left

    def longest(self, count: int) -> "Spans":
        """The `count` longest, in time order. Of equals, the earliest."""
        if len(self) <= count:
            return self
        length_ns = self.length_ns
        rows = np.flatnonzero(length_ns >= np.partition(length_ns, -count)[-count])
        return self[np.sort(rows[np.argsort(-length_ns[rows], kind="stable")[:count]])]

    def covered_before(self, times_ns: Ints) -> Ints:
        """How much of these intervals lies before each time."""
        if not len(self):
            return np.zeros(len(times_ns), dtype=np.int64)
        last = np.maximum(np.searchsorted(self.start_ns, times_ns, "right") - 1, 0)
        lengths_ns = self.length_ns
        ahead_ns = self.end_ns[last] - np.clip(times_ns, self.start_ns[last], self.end_ns[last])
        covered_ns: Ints = np.cumsum(lengths_ns, out=lengths_ns)[last] - ahead_ns
        return covered_ns

    def covered_between(self, start_ns: Ints, end_ns: Ints) -> Ints:
        """How much of these intervals lies in each of the given ones, which may overlap."""
        times_ns = np.concatenate([start_ns, end_ns])
        near = self.clip(Span(int(times_ns.min()), int(times_ns.max()))) if len(times_ns) else self[:0]
        covered_ns = near.covered_before(times_ns)
        return covered_ns[len(start_ns) :] - covered_ns[: len(start_ns)]

    def contains(self, times_ns: Ints) -> Flags:
        return np.searchsorted(self.start_ns, times_ns, "right") > np.searchsorted(self.end_ns, times_ns, "right")
