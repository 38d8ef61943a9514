"""Intervals of many owners at once, such as threads, so that no loop need run over the owners."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Flags, Ints, column, groups_or_whole, run_starts, searched
from nsys_diagnose.core.blocks import MANY_ROWS
from nsys_diagnose.core.intervals import FOREVER_NS, NO_TAG, Spans

_NOWHERE = -1  # before the first lane


def _finite_extremes(times_ns: Ints) -> Ints:
    finite_ns = times_ns[np.abs(times_ns) < FOREVER_NS]
    return finite_ns[[finite_ns.argmin(), finite_ns.argmax()]] if len(finite_ns) else finite_ns


class Lanes:
    """One axis on which each key has a lane of its own, so that one search or sort serves all keys.

    Any time keeps its order with those that the lanes were made for, and those can be read back from their places.
    """

    def __init__(self, keys: Ints, *times_ns: Ints) -> None:
        """None of the arrays may be empty."""
        self._keys = blocks.distinct(keys)
        lowest_ns, highest_ns = min(int(own.min()) for own in times_ns), max(int(own.max()) for own in times_ns)
        self._is_endless = lowest_ns == -FOREVER_NS or highest_ns == FOREVER_NS
        """If so, those two times have the outermost places of a lane, which can then stay short."""
        if self._is_endless and len(
            finite_ns := np.concatenate([blocks.mapped(_finite_extremes, own) for own in times_ns])
        ):
            lowest_ns, highest_ns = int(finite_ns.min()), int(finite_ns.max())
        self._low_ns, self._high_ns = lowest_ns - 2, highest_ns + 2
        self._width = self._high_ns - self._low_ns + 1
        self._ranked_ns: Ints | None = None
        if self._width * len(self._keys) > FOREVER_NS:  # lanes this long would overflow, so times give way to ranks
            ranked_ns = np.sort(np.concatenate([*times_ns, [np.iinfo(np.int64).max]]))
            self._ranked_ns = ranked_ns[run_starts(ranked_ns)]
            self._width = 2 * len(self._ranked_ns)

    def places(self, keys: Ints, *times_ns: Ints) -> Sequence[Ints]:
        return blocks.mapped_columns(self._places, keys, *times_ns)

    def _places(self, keys: Ints, *times_ns: Ints) -> list[Ints]:
        firsts = np.flatnonzero(run_starts(keys))  # usually far fewer than the keys
        counts, lane = np.diff(firsts, append=len(keys)), np.searchsorted(self._keys[:-1], keys[firsts])
        unknown, placed = (self._keys[lane] != keys[firsts]).repeat(counts), []
        lane = (lane * self._width).repeat(counts)
        for own_ns in times_ns:
            if self._ranked_ns is None:
                places = np.clip(own_ns, self._low_ns + 1, self._high_ns - 1)
                places -= self._low_ns
                if self._is_endless:
                    places[own_ns <= -FOREVER_NS], places[own_ns >= FOREVER_NS] = 0, self._width - 1
            else:
                rank = np.searchsorted(self._ranked_ns, own_ns)
                places = 2 * rank + (self._ranked_ns[rank] == own_ns)
            places += lane
            places[unknown] = _NOWHERE
            placed.append(places)
        return placed

    def unfolded(self, placed: Spans) -> "KeyedSpans":
        def keys_and_times(start: Ints, end: Ints) -> tuple[Ints, Ints, Ints]:
            lane, start = np.divmod(start, self._width)
            end = end - lane * self._width
            if self._ranked_ns is None:
                start_ns = np.where(start == 0, -FOREVER_NS, start + self._low_ns)
                return self._keys[lane], start_ns, np.where(end == self._width - 1, FOREVER_NS, end + self._low_ns)
            return self._keys[lane], self._ranked_ns[start // 2], self._ranked_ns[end // 2]

        key, start_ns, end_ns = blocks.mapped_columns(keys_and_times, placed.start_ns, placed.end_ns)
        return KeyedSpans(key, start_ns, end_ns, placed.tag)


@dataclass(frozen=True)
class KeyedSpans:
    """`Spans` for each key, in order of key. Where a method takes `keys`, it has one for each time or interval."""

    key: Ints
    start_ns: Ints
    end_ns: Ints
    tag: NDArray[np.int32]

    @staticmethod
    def of(by_key: Mapping[int, Spans]) -> "KeyedSpans":
        parts = [(key, by_key[key]) for key in sorted(by_key)] or [(0, Spans.of())]
        pieces = ((key, spans[rows]) for key, spans in parts for rows in blocks.slices(len(spans)))
        return KeyedSpans(*blocks.joined_columns((np.full(len(own), key), *own.columns) for key, own in pieces))

    @staticmethod
    def union(keys: Ints, start_ns: Ints, end_ns: Ints, tag: Any = NO_TAG) -> "KeyedSpans":
        """As `Spans.union`, for each key."""
        if not len(keys):
            return KeyedSpans.of({})
        lanes = Lanes(keys, start_ns, end_ns)
        start, end = lanes.places(keys, start_ns, end_ns)
        return lanes.unfolded(Spans.union(start, end, tag))

    @staticmethod
    def cover(frame: pl.DataFrame, key: str = "thread") -> "KeyedSpans":
        return KeyedSpans.union(column(frame, key), column(frame, "start_ns"), column(frame, "end_ns"))

    @cached_property
    def _laid_out(self) -> tuple[Lanes, Spans]:
        lanes = Lanes(self.key, self.start_ns, self.end_ns)
        start, end = lanes.places(self.key, self.start_ns, self.end_ns)
        return lanes, Spans(start, end, self.tag)

    @cached_property
    def _reached_ns(self) -> Ints:
        return Spans(self.start_ns, self.end_ns, self.tag).reached_ns

    @cached_property
    def rows(self) -> dict[int, slice]:
        """For each key that has intervals."""
        firsts = blocks.true_rows(run_starts(self.key)).tolist()
        return dict(zip(self.key[firsts].tolist(), map(slice, firsts, [*firsts[1:], len(self)]), strict=False))

    def __len__(self) -> int:
        return len(self.key)

    def __getitem__(self, key: int) -> Spans:
        rows = self.rows.get(key, slice(0))
        return Spans(self.start_ns[rows], self.end_ns[rows], self.tag[rows])

    def replacing(self, by_key: Mapping[int, Spans]) -> "KeyedSpans":
        return KeyedSpans.of({key: self[key] for key in self.rows} | dict(by_key)) if by_key else self

    def where(self, rows: Flags | Ints) -> "KeyedSpans":
        return KeyedSpans(*(blocks.taken(own, rows) for own in (self.key, self.start_ns, self.end_ns, self.tag)))

    def __or__(self, other: "KeyedSpans") -> "KeyedSpans":
        arrays = ((own.key, own.start_ns, own.end_ns, own.tag) for own in (self, other))
        return KeyedSpans.union(*map(blocks.concatenated, *arrays))

    def __and__(self, spans: Spans) -> "KeyedSpans":
        """The parts of every key's intervals that lie in `spans`."""
        return self._cut_to(spans, *spans.met_by(self.start_ns, self.end_ns))

    def within(self, other: "KeyedSpans", keys: Ints) -> "KeyedSpans":
        """The parts of these intervals that lie in those of `other`, where they go by `keys`."""
        return self._cut_to(other, *other.met_by(keys, self.start_ns, self.end_ns))

    def _cut_to(self, other: "Spans | KeyedSpans", ours: Ints, theirs: Ints) -> "KeyedSpans":
        def cut(our: Ints, their: Ints) -> tuple[Any, ...]:
            start_ns = np.maximum(self.start_ns[our], other.start_ns[their])
            return self.key[our], start_ns, np.minimum(self.end_ns[our], other.end_ns[their]), self.tag[our]

        return KeyedSpans(*blocks.mapped_columns(cut, ours, theirs))

    def met_by(self, keys: Ints, start_ns: Ints, end_ns: Ints) -> tuple[Ints, Ints]:
        """As `Spans.met_by`."""
        if not len(self) or not len(keys):
            return np.empty(0, dtype=np.int64), np.empty(0, dtype=np.int64)
        lanes, placed = self._laid_out
        return placed.met_by(*lanes.places(keys, start_ns, end_ns))

    def parts_of(self, keys: Ints, spans: Spans) -> Spans:
        """The parts of `spans` that lie in the intervals of their keys, with the tags of `spans`."""
        given, ours = self.met_by(keys, spans.start_ns, spans.end_ns)
        start_ns = np.maximum(spans.start_ns[given], self.start_ns[ours])
        return Spans(start_ns, np.minimum(spans.end_ns[given], self.end_ns[ours]), spans.tag[given])

    def overlaps(self, keys: Ints, spans: Spans) -> tuple[NDArray[np.int32], Ints]:
        """Tags of these intervals, and how much of the `spans` of their keys lies in each. `spans` are one block."""
        tags, times_ns, others = [self.tag[:0]], [self.start_ns[:0]], []
        for key, rows in groups_or_whole(keys) if len(self) else ():
            if key not in self.rows:
                continue
            many = spans[rows]
            if len(own := self[key].clip(many.hull)) < len(many) > MANY_ROWS:  # search for the few among the many
                tags.append(own.tag)
                times_ns.append(many.covered_between(own.start_ns, own.end_ns))
            else:
                others.append(np.arange(*rows.indices(len(keys))) if isinstance(rows, slice) else rows)
        if others:
            few = spans[rows := np.concatenate(others)]
            given, ours = self.met_by(keys[rows], few.start_ns, few.end_ns)
            end_ns = np.minimum(few.end_ns[given], self.end_ns[ours])
            tags.append(self.tag[ours])
            times_ns.append(end_ns - np.maximum(few.start_ns[given], self.start_ns[ours]))
        return np.concatenate(tags), np.concatenate(times_ns)

    def _last_begun(self, keys: Ints, times_ns: Ints) -> tuple[Ints, Flags]:
        """For each time, the last row that is of an earlier key or has begun, or -1; and whether the time is in it."""
        lanes, placed = self._laid_out
        (places,) = lanes.places(keys, times_ns)
        rows = searched(placed.start_ns, places, "right") - 1
        return rows, (rows >= 0) & (places < placed.end_ns[rows])

    def contains(self, keys: Ints, times_ns: Ints) -> Flags:
        if not len(self):
            return np.zeros(len(keys), dtype=np.bool_)
        return blocks.mapped(lambda *block: self._last_begun(*block)[1], keys, times_ns)

    def tags_at(self, keys: Ints, times_ns: Ints, outside: int) -> NDArray[np.int32]:
        def tags(*block: Ints) -> NDArray[np.int32]:
            rows, inside = self._last_begun(*block)
            return np.where(inside, self.tag[rows], outside)

        return blocks.mapped(tags, keys, times_ns) if len(self) else blocks.full(len(keys), outside, np.int32)

    def covered_between(self, keys: Ints, start_ns: Ints, end_ns: Ints) -> Ints:
        """As `Spans.covered_between`."""
        if not len(self):
            return blocks.full(len(keys), 0)
        sums_ns = self._reached_ns

        def covered_before(own: Ints, times_ns: Ints) -> Ints:
            rows, inside = self._last_begun(own, times_ns)
            return np.where(rows >= 0, sums_ns[rows], 0) - np.where(inside, self.end_ns[rows] - times_ns, 0)

        return blocks.mapped(
            lambda own, first, last: covered_before(own, last) - covered_before(own, first), keys, start_ns, end_ns
        )
