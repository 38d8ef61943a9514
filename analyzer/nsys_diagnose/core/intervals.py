"""Interval arithmetic, written once. Intervals are half-open, in integer nanoseconds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose.core import blocks, parallel
from nsys_diagnose.core.arrays import Flags, Ints, column, run_starts, searched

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


ALL_TIME = Span(-FOREVER_NS, FOREVER_NS)


def first_after(times_ns: Ints, moments_ns: Ints, skipped: int = 0) -> Ints:
    """For each moment, the first of the sorted `times_ns` that is not before it, or a later one; or FOREVER_NS."""

    def first(own_ns: Ints) -> Ints:
        rows = searched(times_ns, own_ns) + skipped
        return np.where(rows < len(times_ns), times_ns.take(rows, mode="clip"), FOREVER_NS)

    return blocks.mapped(first, moments_ns) if len(times_ns) else blocks.full(len(moments_ns), FOREVER_NS)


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
        return spans.where(lambda own: own.end_ns > own.start_ns) if blocks.any_of(np.less_equal, end, start) else spans

    @staticmethod
    def joined(parts: Iterable["Spans"]) -> "Spans":
        """From at least one part, each wholly after the one before."""
        return Spans(*blocks.joined_columns((part.start_ns, part.end_ns, part.tag) for part in parts))

    @staticmethod
    def union(start_ns: Ints, end_ns: Ints, tag: Any = NO_TAG) -> "Spans":
        """The time that any of the intervals covers. A merged run takes the tag of its first interval."""
        tags = np.broadcast_to(tag, start_ns.shape)
        if not blocks.is_one(len(start_ns)):
            return Spans.united(
                blocks.in_sorted_parts(lambda rows: (start_ns[rows], end_ns[rows], tags[rows]), start_ns)
            )
        if (order := blocks.sorting_order(start_ns)) is not None:
            start_ns, end_ns, tags = start_ns[order], end_ns[order], tags[order]
        return Spans._union_of_sorted(start_ns, end_ns, tags)

    @staticmethod
    def _union_of_sorted(start_ns: Ints, end_ns: Ints, tags: Any) -> "Spans":
        if not len(start_ns):
            return Spans.of()
        reach_ns = np.maximum.accumulate(end_ns)
        opens = np.append(True, start_ns[1:] >= reach_ns[:-1])
        if opens.all():
            return Spans.of(start_ns, end_ns, tags)
        return Spans.of(start_ns[opens], reach_ns[np.append(opens[1:], True)], tags[opens])

    @staticmethod
    def united(parts: Iterable[tuple[Ints, Ints, Any]]) -> "Spans":
        """The union of intervals that come in order of start, as parts with start, end and tag."""

        def closed() -> Iterator[Spans]:
            last = Spans.of()  # the next part may lengthen it
            for start_ns, end_ns, tag in parts:
                spans = Spans(start_ns, end_ns, np.broadcast_to(np.asarray(tag, np.int32), start_ns.shape))
                if len(last) and len(spans) and spans.start_ns[0] < last.end_ns[0]:
                    spans, last = Spans(*map(blocks.concatenated, last.columns, spans.columns)), Spans.of()
                if len(spans := Spans._union_of_sorted(*spans.columns)):
                    yield from (last, spans[:-1])
                    last = spans[-1:]
            yield last

        return Spans.joined(closed())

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

        def starting_in(span: Span) -> tuple[Ints, Ints, Any]:
            inside = (part[slice(*np.searchsorted(part.start_ns, span))].columns for part in filled)
            start_ns, end_ns, tag = map(np.concatenate, zip(*inside, strict=True))
            order = np.argsort(start_ns, kind="stable")
            return start_ns[order], end_ns[order], tag[order]

        if len(periods := _periods(filled)) == 1:
            return Spans._union_of_sorted(*starting_in(periods[0]))
        return Spans.united(parallel.streamed(starting_in, periods))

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
        if isinstance(rows, np.ndarray) and not blocks.is_one(len(rows)):
            return Spans(*(blocks.taken(values, rows) for values in self.columns))
        return Spans(self.start_ns[rows], self.end_ns[rows], self.tag[rows])

    @property
    def columns(self) -> tuple[blocks.Array, blocks.Array, blocks.Array]:
        return self.start_ns, self.end_ns, self.tag

    def mapped(self, change: Callable[["Spans"], "Spans"]) -> "Spans":
        """For a change that takes each interval by itself, and keeps their order."""
        return Spans(*blocks.mapped_columns(lambda part: change(part).columns, self))

    def where(self, test: Callable[["Spans"], Flags]) -> "Spans":
        return self.mapped(lambda part: part[test(part)])

    @property
    def length_ns(self) -> Ints:
        return blocks.mapped(np.subtract, self.end_ns, self.start_ns)

    @property
    def total_ns(self) -> int:
        return blocks.summed(np.subtract, self.end_ns, self.start_ns)

    @property
    def hull(self) -> Span:
        return Span(int(self.start_ns[0]), int(self.end_ns[-1])) if len(self) else Span(0, 0)

    def complement(self, within: Span | None = None) -> "Spans":
        low_ns, high_ns = within or (-FOREVER_NS, FOREVER_NS)
        inner = self.clip(Span(low_ns, high_ns))
        return Spans.of(
            blocks.concatenated(np.array([low_ns]), inner.end_ns),
            blocks.concatenated(inner.start_ns, np.array([high_ns])),
        )

    def clip(self, span: Span) -> "Spans":
        if span.end_ns <= span.start_ns:
            return self[:0]
        inner = self[np.searchsorted(self.end_ns, span.start_ns, "right") : np.searchsorted(self.start_ns, span.end_ns)]
        if not len(inner) or (inner.start_ns[0] >= span.start_ns and inner.end_ns[-1] <= span.end_ns):
            return inner
        start_ns, end_ns = inner.start_ns, inner.end_ns
        if start_ns[0] < span.start_ns:
            start_ns = blocks.concatenated(np.array([span.start_ns]), start_ns[1:])
        if end_ns[-1] > span.end_ns:
            end_ns = blocks.concatenated(end_ns[:-1], np.array([span.end_ns]))
        return Spans(start_ns, end_ns, inner.tag)

    def _near(self, span: Span) -> "Spans":
        """The intervals that touch `span`, and the next one."""
        return self[np.searchsorted(self.end_ns, span.start_ns) : np.searchsorted(self.start_ns, span.end_ns) + 1]

    def _in_periods(self, operation: Callable[["Spans", "Spans"], "Spans"], other: "Spans") -> "Spans":
        """For an operation whose every piece depends only on the intervals near its start."""

        def starting_in(span: Span) -> Spans:
            pieces = operation(self._near(span), other._near(span))
            return pieces[slice(*np.searchsorted(pieces.start_ns, span))]

        other = other._near(self.hull)
        if len(periods := _periods([self, other])) == 1:
            return operation(self, other)
        return Spans.joined(parallel.streamed(starting_in, periods))

    def pairs(self, other: "Spans") -> tuple[Ints, Ints]:
        """The rows of `self` and of `other` that overlap, in time order."""
        if len(other) < len(self):  # search for the few among the many
            theirs, ours = other.pairs(self)
            return ours, theirs
        return other.met_by(self.start_ns, self.end_ns)

    def met_by(self, start_ns: Ints, end_ns: Ints) -> tuple[Ints, Ints]:
        """The rows of the given intervals and of `self` that overlap. The given ones may overlap each other."""

        def met(rows: range, from_ns: Ints, to_ns: Ints) -> tuple[Ints, Ints]:
            first = searched(self.end_ns, from_ns, "right")
            counts = searched(self.start_ns, to_ns) - first
            given = np.repeat(np.arange(rows.start, rows.stop), counts)
            return given, np.arange(len(given)) + np.repeat(first - (np.cumsum(counts) - counts), counts)

        given, ours = blocks.mapped_columns(met, range(len(start_ns)), start_ns, end_ns)
        return given, ours

    def touches(self, other: "Spans") -> Flags:
        def touching(part: Spans) -> Flags:
            if len(near := other._near(part.hull)) > len(part):
                return near.start_ns.searchsorted(part.end_ns) > near.end_ns.searchsorted(part.start_ns, "right")
            flags = np.zeros(len(part), dtype=np.bool_)
            flags[part.pairs(near)[0]] = True
            return flags

        return blocks.mapped(touching, self)

    def __and__(self, other: "Spans") -> "Spans":
        """The parts of `self` that lie in `other`, with the tags of `self`."""
        if not len(self) or not len(other):
            return self[:0]
        return (self._near(other.hull) or self[:1])._in_periods(Spans._shared, other)

    def _shared(self, other: "Spans") -> "Spans":
        ours, theirs = self.pairs(other)
        start_ns = np.maximum(self.start_ns[ours], other.start_ns[theirs])
        return Spans(start_ns, np.minimum(self.end_ns[ours], other.end_ns[theirs]), self.tag[ours])

    def __sub__(self, other: "Spans") -> "Spans":
        if not len(self) or not len(other) or (not blocks.is_one(len(self)) and not other.touches(self).any()):
            return self
        return self._in_periods(Spans._less, other)

    def _less(self, other: "Spans") -> "Spans":
        ours, theirs = self.pairs(other)
        if not len(ours):
            return self
        # Most rows are usually untouched, so only the others are cut, and their pieces put back in their places.
        cut = ours[run_starts(ours)]
        near = other[theirs[run_starts(theirs)]]
        pieces = Spans.of(self.start_ns[cut], self.end_ns[cut], np.arange(len(cut)))._shared(near.complement())
        counts = np.ones(len(self), dtype=np.intp)
        counts[cut] = np.bincount(pieces.tag, minlength=len(cut))
        left = Spans(self.start_ns.repeat(counts), self.end_ns.repeat(counts), self.tag.repeat(counts))
        places = cut[pieces.tag] - pieces.tag + np.arange(len(pieces))
        left.start_ns[places], left.end_ns[places] = pieces.start_ns, pieces.end_ns
        return left

    def coalesced(self) -> "Spans":
        """With each run of intervals that touch as one, which has the tag of the first."""
        if len(self) < 2:
            return self
        firsts = blocks.rows_where(np.greater, self.start_ns[1:], self.end_ns[:-1])
        lasts = blocks.concatenated(firsts, np.array([len(self) - 1], firsts.dtype))
        firsts = blocks.concatenated(np.zeros(1, firsts.dtype), blocks.mapped(lambda rows: rows + 1, firsts))
        return Spans(*map(blocks.taken, self.columns, (firsts, lasts, firsts)))

    def longest(self, count: int) -> "Spans":
        """The `count` longest, in time order. Of equals, the earliest."""
        if len(self) <= count:
            return self
        if not blocks.is_one(len(self)) and len(fewer := self.mapped(lambda part: part.longest(count))) < len(self):
            return fewer.longest(count)
        length_ns = self.length_ns
        rows = np.flatnonzero(length_ns >= np.partition(length_ns, -count)[-count])
        return self[np.sort(rows[np.argsort(-length_ns[rows], kind="stable")[:count]])]

    @cached_property
    def reached_ns(self) -> Ints:
        """The running sum of the lengths. Over endless intervals it may wrap around, which leaves differences right."""
        return blocks.accumulated(np.add, self, lambda part: part.length_ns)

    def covered_before(self, times_ns: Ints) -> Ints:
        """How much of these intervals lies before each time."""
        if not len(self):
            return blocks.full(len(times_ns), 0)
        reached_ns = self.reached_ns

        def covered(moments_ns: Ints) -> Ints:
            last = np.maximum(searched(self.start_ns, moments_ns, "right") - 1, 0)
            start_ns, end_ns = self.start_ns[last], self.end_ns[last]
            covered_ns: Ints = reached_ns[last] - end_ns + np.minimum(np.maximum(moments_ns, start_ns), end_ns)
            return covered_ns

        return blocks.mapped(covered, times_ns)

    def covered_between(self, start_ns: Ints, end_ns: Ints) -> Ints:
        """How much of these intervals lies in each of the given ones, which may overlap."""
        return blocks.mapped(np.subtract, self.covered_before(end_ns), self.covered_before(start_ns))

    def time_in(self, span: Span) -> int:
        return max(int(np.diff(self.covered_before(np.array(span)))[0]), 0)

    def contains(self, times_ns: Ints) -> Flags:
        return blocks.mapped(
            lambda own: searched(self.start_ns, own, "right") > searched(self.end_ns, own, "right"), times_ns
        )


def _periods(sets: Sequence[Spans]) -> list[Span]:
    """All time, cut so that about a block of the sets' intervals start in each period."""
    if blocks.is_one(sum(map(len, sets))):
        return [ALL_TIME]
    cuts_ns = np.union1d(blocks.cut_points(*(spans.start_ns for spans in sets)), ALL_TIME)
    return [Span(*edges) for edges in pairwise(cuts_ns.tolist())]
