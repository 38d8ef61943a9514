"""Frames that are as long as a trace: joined, filtered, sorted and renamed block by block, as in `blocks`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from nsys_diagnose.core import blocks, parallel, scratch
from nsys_diagnose.core.arrays import Flags, Ints, categories, column
from nsys_diagnose.core.scratch import Writer

Change = Callable[[pl.DataFrame], pl.DataFrame]
Place = Callable[[pl.DataFrame, int], pl.DataFrame]
"""Changes the rows of one of several frames, given its number."""


def frames_of(events: object) -> dict[str, pl.DataFrame]:
    """The attributes that are frames, by name."""
    return {name: value for name, value in vars(events).items() if isinstance(value, pl.DataFrame)}


def of_buffers(arrow_type: Any, count: int, *buffers: Any) -> pl.Series:
    """By way of a frame, since for an array polars imports `pyarrow.compute`, which takes 80 ms."""
    array = pa.Array.from_buffers(arrow_type, count, [None if own is None else pa.py_buffer(own) for own in buffers])
    return pl.DataFrame(pa.record_batch([array], ["values"])).to_series()


class _ColumnWriter:
    """Numbers and codes can go to a scratch file. Flags and nulls take a bit each, and stay in memory, as texts do."""

    def __init__(self, dtype: pl.DataType) -> None:
        self._dtype, self._values, self._parts = dtype, Writer(), list[pl.Series]()
        self._is_numbers = dtype.is_numeric() or dtype in (pl.Enum, pl.Categorical)

    def append(self, values: pl.Series) -> None:
        if not self._is_numbers:
            self._parts.append(values)
            return
        codes = values if self._dtype.is_numeric() else values.to_physical()
        has_nulls = codes.has_nulls()
        self._values.append((codes.fill_null(0) if has_nulls else codes).to_numpy())
        self._parts.append(codes.is_not_null())

    def series(self) -> pl.Series:
        whole = pl.concat(self._parts, rechunk=True)
        if not self._is_numbers:
            return whole
        values = self._values.array()
        if whole.all():
            series = pl.Series(values)
        else:
            known = pa.concat_arrays([whole.to_arrow()])  # a copy, since the bits of a slice can begin anywhere
            series = of_buffers(pa.from_numpy_dtype(values.dtype), len(values), known.buffers()[1], values)
        return series if self._dtype.is_numeric() else series.cat.to(self._dtype)


class FrameWriter:
    """Makes one frame of at least one part, all of one schema. Each of its columns is one array."""

    def __init__(self) -> None:
        self._waiting: list[pl.DataFrame] = []
        self._columns: dict[str, _ColumnWriter] = {}
        self._size_bytes = 0.0

    def append(self, part: pl.DataFrame) -> None:
        self._waiting.append(part)
        self._size_bytes += part.estimated_size()
        if self._size_bytes >= scratch.MIN_FILE_BYTES:
            self._columns = self._columns or {name: _ColumnWriter(dtype) for name, dtype in part.schema.items()}
            for values in pl.concat(self._waiting):
                self._columns[values.name].append(values)
            self._waiting = []

    def frame(self) -> pl.DataFrame:
        if not self._columns:
            return pl.concat(self._waiting).rechunk()
        return pl.DataFrame({name: writer.series() for name, writer in self._columns.items()})


def joined(parts: Iterable[pl.DataFrame]) -> pl.DataFrame:
    writer = FrameWriter()
    for part in parts:
        writer.append(part)
    return writer.frame()


def stacked(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """One after another."""
    parts = (frame[rows] for frame in frames for rows in blocks.slices(frame.height))
    return frames[0] if len(frames) == 1 else joined(parts)


def in_blocks(work: Callable[[pl.DataFrame], blocks.Result], frame: pl.DataFrame) -> Iterator[blocks.Result]:
    return blocks.each(lambda rows: work(frame[rows]), frame.height)


def mapped(change: Change, frame: pl.DataFrame) -> pl.DataFrame:
    """For a change that takes each row by itself."""
    return change(frame).rechunk() if blocks.is_one(frame.height) else joined(in_blocks(change, frame))


def with_columns(frame: pl.DataFrame, *changes: pl.Expr, **named: pl.Expr) -> pl.DataFrame:
    """The other columns are not copied."""
    return frame.with_columns(mapped(lambda part: part.select(*changes, **named), frame))


def filtered(frame: pl.DataFrame, *conditions: pl.Expr, **values: Any) -> pl.DataFrame:
    wanted = pl.all_horizontal(*conditions, *(pl.col(name) == value for name, value in values.items()))
    if blocks.is_one(frame.height):
        return frame.filter(wanted).rechunk() if frame.height else frame
    return taken(frame, blocks.mapped(lambda part: part.select(wanted.fill_null(False)).to_series().to_numpy(), frame))


def taken(frame: pl.DataFrame, rows: Ints | Flags | slice) -> pl.DataFrame:
    """`frame[rows]`, for row numbers, flags or a slice."""
    if isinstance(rows, slice):
        return frame[rows]
    if rows.dtype == np.bool_:
        return frame if rows.all() else taken(frame, blocks.true_rows(rows))
    parts = blocks.row_parts(rows, frame.height)
    return frame[rows] if len(parts) == 1 else joined(parallel.streamed(frame.__getitem__, parts))


def sorted_by(frame: pl.DataFrame, key: str) -> pl.DataFrame:
    """By a column of integers. Ties keep their order."""
    keys = column(frame, key)
    return frame if blocks.ascends(keys) else joined(blocks.in_sorted_parts(frame.__getitem__, keys))


def totals(frame: pl.DataFrame, keys: Sequence[str], *sums: pl.Expr, first: Change = lambda part: part) -> pl.DataFrame:
    """Grouped after the `first` change, in no set order. The sums, or minima or maxima, must also hold of sums."""
    parts = list(in_blocks(lambda part: first(part).group_by(keys).agg(sums), frame))
    return pl.concat(parts).group_by(keys).agg(sums) if len(parts) > 1 else parts[0]


def counts(frame: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """The distinct `keys`, each with its `len`, in no set order."""
    return totals(frame.select(keys), keys, pl.col("len").sum(), first=lambda part: part.group_by(keys).len())


def _recoded(names: pl.Series, dtype: pl.Enum) -> pl.Series:
    """Convert to another Enum by mapping the few distinct names, not millions of strings."""
    assert isinstance(names.dtype, pl.Enum)
    return names.dtype.categories.cast(dtype, strict=False).gather(names.to_physical()).alias(names.name)


def names_in_use(names: pl.Series) -> list[str]:
    """Of an Enum column, in the order of their codes."""
    texts = categories(names)
    return [texts[code] for code in blocks.distinct(names.to_physical().to_numpy())]


def concat_events(frames: list[pl.DataFrame], place: Place = lambda part, _: part) -> pl.DataFrame:
    """With one Enum of the names in use, and sorted by start_ns if there is one. Ties keep their order."""
    whole = appended(frames, place)
    return sorted_by(whole, "start_ns") if "start_ns" in whole.columns else whole


def appended(frames: list[pl.DataFrame], place: Place = lambda part, _: part) -> pl.DataFrame:
    """With one Enum of the names in use."""
    keys = [key for key in ("name", "label") if isinstance(frames[0].schema.get(key), pl.Enum)]
    dtypes = {key: pl.Enum(sorted({name for frame in frames for name in names_in_use(frame[key])})) for key in keys}

    def placed(number: int, part: pl.DataFrame) -> pl.DataFrame:
        return place(part, number).with_columns(_recoded(part[key], dtype) for key, dtype in dtypes.items())

    return joined(part for number, frame in enumerate(frames) for part in in_blocks(partial(placed, number), frame))


def renamed(names: pl.Series, rename: Callable[[str], str]) -> pl.Series:
    """An Enum column with other names. `rename` is called once for each distinct one."""
    new = pl.Series(names.name, list(map(rename, categories(names))), pl.String)
    return new.cast(pl.Enum(new.unique().sort())).gather(names.to_physical())
