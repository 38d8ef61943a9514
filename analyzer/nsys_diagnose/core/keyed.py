"""Intervals of many owners at once, such as threads, so that no loop need run over the owners."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose.core.arrays import MANY_ROWS, Flags, Ints, column, groups, run_starts
from nsys_diagnose.core.intervals import FOREVER_NS, NO_TAG, Spans

_NOWHERE = -1  # before the first lane


class Lanes:
    """One axis on which each key has a lane of its own, so that one search or sort serves all keys.

    Any time keeps its order with those that the lanes were made for, and those can be read back from their places.
    """

    def __init__(self, keys: Ints, *times_ns: Ints) -> None:
        """None of the arrays may be empty."""
        self._keys = np.unique(keys[run_starts(keys)])
        self._low_ns = min(int(own.min()) for own in times_ns) - 1
        self._high_ns = max(int(own.max()) for own in times_ns) + 1
        self._width = self._high_ns - self._low_ns + 1
        self._ranked_ns: Ints | None = None
        if self._width * len(self._keys) > FOREVER_NS:  # lanes this long would overflow, so times give way to ranks
            ranked_ns = np.sort(np.concatenate([*times_ns, [self._high_ns]]))
            self._ranked_ns = ranked_ns[run_starts(ranked_ns)]
            self._width = 2 * len(self._ranked_ns)

    def places(self, keys: Ints, *times_ns: Ints) -> list[Ints]:
        lane = np.searchsorted(self._keys[:-1], keys)
        unknown, placed = np.flatnonzero(self._keys[lane] != keys), []
        lane *= self._width
        for own_ns in times_ns:
            places = np.clip(own_ns, self._low_ns, self._high_ns)
            if self._ranked_ns is None:
                places -= self._low_ns
            else:
                rank = np.searchsorted(self._ranked_ns, places)
                places = 2 * rank + (self._ranked_ns[rank] == places)
            places += lane
            places[unknown] = _NOWHERE
            placed.append(places)
        return placed

    def unfolded(self, placed: Spans) -> "KeyedSpans":
        lane, start = np.divmod(placed.start_ns, self._width)
        end = placed.end_ns - lane * self._width
        if self._ranked_ns is None:
            return KeyedSpans(self._keys[lane], start + self._low_ns, end + self._low_ns, placed.tag)
        return KeyedSpans(self._keys[lane], self._ranked_ns[start // 2], self._ranked_ns[end // 2], placed.tag)


@dataclass(frozen=True)
class KeyedSpans:
    """`Spans` for each key, in order of key. Where a method takes `keys`, it has one for each time or interval."""

    key: Ints
    start_ns: Ints
    end_ns: Ints
    tag: NDArray[np.int32]

    @staticmethod
    def of(by_key: Mapping[int, Spans]) -> "KeyedSpans":
        keys = sorted(by_key)
        parts = [by_key[key] for key in keys] or [Spans.of()]
        return KeyedSpans(
            np.repeat(np.array(keys, dtype=np.int64), [len(by_key[key]) for key in keys]),
            *(np.concatenate([getattr(part, name) for part in parts]) for name in ("start_ns", "end_ns", "tag")),
        )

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
    def rows(self) -> dict[int, slice]:
        """For each key that has intervals."""
        firsts = np.flatnonzero(run_starts(self.key)).tolist()
        return dict(zip(self.key[firsts].tolist(), map(slice, firsts, [*firsts[1:], len(self)]), strict=False))

    def __len__(self) -> int:
        return len(self.key)

    def __getitem__(self, key: int) -> Spans:
        rows = self.rows.get(key, slice(0))
        return Spans(self.start_ns[rows], self.end_ns[rows], self.tag[rows])

    def replacing(self, by_key: Mapping[int, Spans]) -> "KeyedSpans":
        return KeyedSpans.of({key: self[key] for key in self.rows} | dict(by_key)) if by_key else self

    def where(self, rows: Flags | Ints) -> "KeyedSpans":
        return KeyedSpans(self.key[rows], self.start_ns[rows], self.end_ns[rows], self.tag[rows])

    def __or__(self, other: "KeyedSpans") -> "KeyedSpans":
        arrays = ((own.key, own.start_ns, own.end_ns, own.tag) for own in (self, other))
        return KeyedSpans.union(*map(np.concatenate, zip(*arrays, strict=True)))

    def __and__(self, spans: Spans) -> "KeyedSpans":
        """The parts of every key's intervals that lie in `spans`."""
        return self._cut_to(spans, *spans.met_by(self.start_ns, self.end_ns))

    def within(self, other: "KeyedSpans", keys: Ints) -> "KeyedSpans":
        """The parts of these intervals that lie in those of `other`, where they go by `keys`."""
        return self._cut_to(other, *other.met_by(keys, self.start_ns, self.end_ns))

    def _cut_to(self, other: "Spans | KeyedSpans", ours: Ints, theirs: Ints) -> "KeyedSpans":
        start_ns = np.maximum(self.start_ns[ours], other.start_ns[theirs])
        return KeyedSpans(self.key[ours], start_ns, np.minimum(self.end_ns[ours], other.end_ns[theirs]), self.tag[ours])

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

    def time_in(self, keys: Ints, spans: Spans) -> Ints:
        """For each of these intervals, how much of the `spans` of its key lies in it."""
        times_ns, others = np.zeros(len(self), dtype=np.int64), []
        for key, rows in groups(keys) if len(self) else ():
            if (own := self.rows.get(key)) is None:
                continue
            if len(rows) > max(own.stop - own.start, MANY_ROWS):  # search for the few among the many
                many = spans if len(rows) == len(spans) else spans[rows]
                times_ns[own] = many.covered_between(self.start_ns[own], self.end_ns[own])
            else:
                others.append(rows)
        if others:
            few = spans[rows := np.concatenate(others)]
            given, ours = self.met_by(keys[rows], few.start_ns, few.end_ns)
            end_ns = np.minimum(few.end_ns[given], self.end_ns[ours])
            np.add.at(times_ns, ours, end_ns - np.maximum(few.start_ns[given], self.start_ns[ours]))
        return times_ns

    def _last_begun(self, keys: Ints, times_ns: Ints) -> tuple[Ints, Flags]:
        """For each time, the last row that is of an earlier key or has begun, or -1; and whether the time is in it."""
        lanes, placed = self._laid_out
        (places,) = lanes.places(keys, times_ns)
        rows = np.searchsorted(placed.start_ns, places, "right") - 1
        return rows, (rows >= 0) & (places < placed.end_ns[rows])

    def contains(self, keys: Ints, times_ns: Ints) -> Flags:
        return self._last_begun(keys, times_ns)[1] if len(self) else np.zeros(len(keys), dtype=np.bool_)

    def tags_at(self, keys: Ints, times_ns: Ints, outside: int) -> NDArray[np.int32]:
        if not len(self):
            return np.full(len(keys), outside, dtype=np.int32)
        rows, inside = self._last_begun(keys, times_ns)
        return np.where(inside, self.tag[rows], outside)

    def covered_between(self, keys: Ints, start_ns: Ints, end_ns: Ints) -> Ints:
        """As `Spans.covered_between`."""
        if not len(self):
            return np.zeros(len(keys), dtype=np.int64)
        # This sum may wrap around, over endless intervals or many keys, which leaves its differences right.
        sums_ns = np.append(np.cumsum(self.end_ns - self.start_ns), 0)

        def covered_before(times_ns: Ints) -> Ints:
            rows, inside = self._last_begun(keys, times_ns)
            covered_ns: Ints = sums_ns[rows] - inside * (self.end_ns[rows] - times_ns)
            return covered_ns

        return covered_before(end_ns) - covered_before(start_ns)
