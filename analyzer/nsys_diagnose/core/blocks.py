"""Work on arrays that are as long as a trace, one block of rows at a time.

No temporary is longer than a block, and long results go through `scratch`. Results never depend on the block size.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import DTypeLike, NDArray

from nsys_diagnose.core import parallel
from nsys_diagnose.core.scratch import Writer

Array = NDArray[Any]
Result = TypeVar("Result")

MANY_ROWS = 10_000  # about where polars has made up for the 0.4 ms that each of its queries costs
MAX_SCATTERED_ROWS = 500  # each maps 64 KiB of every column
MAX_SCANS = 24  # of one block; so many take about as long as sorting it
BLOCK_ROWS = 200_000  # temporaries of this length are reused, where those of a whole trace are fresh memory each time


def is_one(row_count: int) -> bool:
    return row_count < 2 * BLOCK_ROWS


def slices(row_count: int) -> list[slice]:
    """At least one, and all of about the same length."""
    count = max(row_count // BLOCK_ROWS, 1)
    return [slice(*edges) for edges in pairwise(row_count * number // count for number in range(count + 1))]


def each(work: Callable[[slice], Result], row_count: int) -> Iterator[Result]:
    """`work` on the rows of each block, side by side. Results come in order."""
    return parallel.streamed(work, slices(row_count))


def joined_columns(parts: Iterable[Sequence[Array]]) -> list[Array]:
    """Each part has a piece of every column. There is at least one part."""
    writers: list[Writer] = []
    for part in parts:
        writers = writers or [Writer() for _ in part]
        for writer, piece in zip(writers, part, strict=True):
            writer.append(piece)
    return [writer.array() for writer in writers]


def joined(parts: Iterable[Array]) -> Array:
    return joined_columns((part,) for part in parts)[0]


def concatenated(*arrays: Array) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    if is_one(sum(map(len, arrays))):
        return np.concatenate(arrays)
    dtype = np.result_type(*arrays)
    return joined(values[rows].astype(dtype, copy=False) for values in arrays for rows in slices(len(values)))


def _over(work: Callable[..., Result], columns: Sequence[Any]) -> Iterator[Result]:
    return each(lambda rows: work(*(values[rows] for values in columns)), len(columns[0]))


def mapped(work: Callable[..., Any], *columns: Any) -> Array:
    """`work` on the same rows of each column, which is anything that can be sliced. It may drop or add rows."""
    return np.asarray(work(*columns)) if is_one(len(columns[0])) else joined(_over(work, columns))


def mapped_columns(work: Callable[..., Sequence[Array]], *columns: Any) -> Sequence[Array]:
    """As `mapped`, for work that gives several arrays."""
    return work(*columns) if is_one(len(columns[0])) else joined_columns(_over(work, columns))


def summed(work: Callable[..., Array], *columns: Any) -> int:
    return sum(_over(lambda *block: int(work(*block).sum()), columns))


def any_of(test: Callable[..., Array], *columns: Any) -> bool:
    return any(test(*(values[rows] for values in columns)).any() for rows in slices(len(columns[0])))


def rows_where(test: Callable[..., Array], *columns: Any) -> NDArray[np.int64]:
    def in_block(rows: slice) -> Array:
        return np.flatnonzero(test(*(values[rows] for values in columns))) + int(rows.start)

    return joined(each(in_block, len(columns[0])))


def true_rows(flags: Array) -> NDArray[np.int64]:
    return rows_where(np.asarray, flags)


def last_true(flags: Array) -> int:
    """-1 if there is none."""
    for rows in reversed(slices(len(flags))):
        if len(found := np.flatnonzero(flags[rows])):
            return int(rows.start + found[-1])
    return -1


def row_parts(rows: Array, row_count: int) -> list[Array]:
    """Row numbers in parts to take at once. Taking a row maps the pages around it, so even a few come in parts."""
    count = max(len(slices(len(rows))), min(len(slices(row_count // 4)), len(rows) // MAX_SCATTERED_ROWS))
    return np.array_split(rows, count) if count > 1 else [rows]


def taken(values: Array, rows: Array | slice) -> Array:
    """`values[rows]`, for row numbers, flags or a slice."""
    if isinstance(rows, slice):
        return values[rows]
    if rows.dtype == np.bool_:
        return mapped(lambda block, kept: block[kept], values, rows)
    parts = row_parts(rows, len(values))
    return np.asarray(values[rows]) if len(parts) == 1 else joined(parallel.streamed(values.__getitem__, parts))


def full(row_count: int, value: Any, dtype: DTypeLike = np.int64) -> Array:
    return mapped(lambda rows: np.full(len(rows), value, dtype), range(row_count))


def counting(row_count: int) -> NDArray[np.int64]:
    return mapped(lambda rows: np.arange(rows.start, rows.stop), range(row_count))


def accumulated(operation: np.ufunc, values: Any, term: Callable[[Any], Array] = np.asarray, first: Any = ()) -> Array:
    """The running sum, maximum or minimum of `first` and the `term` of `values`. Floats add up in one order too."""

    def running() -> Iterator[Array]:
        carried = first
        for rows in slices(len(values)):
            part = term(values[rows])
            totals = operation.accumulate(np.append(np.array(carried, part.dtype), part), dtype=part.dtype)
            yield totals[1:] if rows.start else totals
            carried = totals[-1:]

    return joined(running())


def maxima_before(values: Array, least: int) -> Callable[[slice], Array]:
    """For the rows of any block: the highest of `least` and all values before each row."""
    edges = slices(len(values))
    highest = np.maximum.accumulate([least, *(values[rows].max() for rows in edges[:-1])])
    carried = dict(zip((rows.start for rows in edges), highest, strict=True))
    return lambda rows: np.maximum.accumulate(np.append(carried[rows.start], values[rows]))[:-1]


def distinct(values: Array) -> Array:
    """In ascending order."""

    def in_block(block: Array) -> Array:
        changes = block[np.append(True, block[1:] != block[:-1])] if len(block) else block
        # A copy, since polars keeps room for all the rows behind the few that it returns.
        return pl.Series(changes).unique().to_numpy().copy() if len(changes) > MANY_ROWS else changes

    return np.unique(np.concatenate([*_over(in_block, [values])]))


def ranked(values: Array, rank: int) -> int:
    """The integer that sorting would put at this place."""
    if is_one(len(values)):
        return int(np.partition(values, rank)[rank])
    low, high = int(values.min()), int(values.max())
    # A sample's neighbouring quantiles are usually the bounds, and halving finds the rest.
    sample = np.sort(values[:: len(values) // MANY_ROWS + 1])
    near = sample.take(rank * len(sample) // len(values) + np.array([-2, 2]) * math.isqrt(len(sample)), mode="clip")
    guesses = near.tolist()
    while low < high:
        middle = min(max(guesses.pop(), low), high - 1) if guesses else (low + high) // 2
        count = sum(np.count_nonzero(values[rows] <= middle) for rows in slices(len(values)))
        low, high = (low, middle) if count > rank else (middle + 1, high)
    return low


def median(values: Array) -> float:
    """Of integers, of which there is at least one."""
    return float(np.mean([ranked(values, rank) for rank in {(len(values) - 1) // 2, len(values) // 2}]))


def ascends(values: Array) -> bool:
    return not any_of(np.less, values[1:], values[:-1])


def cut_points(*columns: Array) -> Array:
    """Ascending values, between each two of which about a block of the columns' values lie."""
    stride = max(BLOCK_ROWS // 100, 1)
    return np.unique(np.sort(np.concatenate([values[::stride] for values in columns]))[:: BLOCK_ROWS // stride][1:])


def in_sorted_parts(work: Callable[[NDArray[np.int64]], Result], keys: Array) -> Iterator[Result]:
    """`work` on the stable order that sorts integer `keys`, in parts of about a block.

    Equal keys are in one part. Each part looks only at the blocks that reach into it, which are few for events that are
    nearly in order. A block that reaches into many, as where ranks are interleaved, is sorted once and then searched.
    """
    if is_one(len(keys)):
        return iter([work(np.argsort(keys, kind="stable"))])
    blocks, cuts = slices(len(keys)), cut_points(keys)
    lowest, highest, is_sorted = map(
        np.array, zip(*_over(lambda own: (own.min(), own.max(), ascends(own)), [keys]), strict=True)
    )
    wide = np.flatnonzero(~is_sorted & (cuts.searchsorted(highest) - cuts.searchsorted(lowest) > MAX_SCANS)).tolist()

    def in_order(block: int) -> tuple[Array, Array]:
        order = np.argsort(keys[blocks[block]], kind="stable")
        return keys[blocks[block]][order], order.astype(np.int32)

    wide_keys, wide_rows = joined_columns(parallel.streamed(in_order, wide)) if wide else (keys, keys)
    ends = np.cumsum([0, *(blocks[block].stop - blocks[block].start for block in wide)])
    places = dict(zip(wide, map(slice, ends, ends[1:]), strict=True))

    def rows_in(block: int, first: int, last: int) -> Array:
        own = wide_keys[places[block]] if block in places else keys[blocks[block]]
        if block not in places and not is_sorted[block]:
            return np.flatnonzero((own >= first) & (own <= last))
        begin, end = own.searchsorted(first), own.searchsorted(last, "right")
        return wide_rows[places[block]][begin:end].astype(np.int64) if block in places else np.arange(begin, end)

    def part(number: int) -> Result:
        first = cuts[number - 1] if number else lowest.min()
        last = cuts[number] - 1 if number < len(cuts) else highest.max()
        reaching = np.flatnonzero((lowest <= last) & (highest >= first)).tolist()
        found = (blocks[block].start + rows_in(block, first, last) for block in reaching)
        rows = np.concatenate([np.empty(0, dtype=np.int64), *found])
        return work(rows[np.argsort(keys[rows], kind="stable")])

    return parallel.streamed(part, range(int(cuts[0] == lowest.min()), len(cuts) + 1))


def sorting_order(keys: Array) -> NDArray[np.int64] | None:
    """The stable order that sorts integer `keys`, or None if they are sorted, so that nothing need be copied."""
    return None if ascends(keys) else joined(in_sorted_parts(np.asarray, keys))


def in_order(keys: Array) -> Array:
    return keys if ascends(keys) else joined(in_sorted_parts(keys.__getitem__, keys))
