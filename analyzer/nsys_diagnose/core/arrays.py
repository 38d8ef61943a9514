"""Small tools for integer columns that can be millions of rows long."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import DTypeLike, NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
FEW_KEYS = 12  # up to this many, a pass over the rows for each key is quicker than one sort or search
MANY_ROWS = 100_000  # below this, finding out whether the keys are few costs more than it saves
MAX_TABLE_KEYS = 2**24  # a table with a place for every key in a range this long is still small


def column(frame: pl.DataFrame, name: str) -> Ints:
    """A column without nulls as an array, shared with the frame where possible. An Enum gives its codes."""
    return frame[name].to_physical().to_numpy()


def categories(names: pl.Series) -> list[str]:
    """The values that an Enum column can hold, in the order of their codes."""
    assert isinstance(names.dtype, pl.Enum)
    return names.dtype.categories.to_list()


def among(values: NDArray[Any], wanted: Iterable[int]) -> Flags:
    """`np.isin` for a handful of wanted values, without its sort."""
    flags = np.zeros(len(values), dtype=np.bool_)
    for value in wanted:
        flags |= values == int(value)
    return flags


def sorting_order(values: NDArray[Any]) -> Ints | None:
    """The stable order that sorts `values`, or None if they are sorted already, so that nothing need be copied."""
    return np.argsort(values, kind="stable") if (values[1:] < values[:-1]).any() else None


def run_starts(values: NDArray[Any]) -> Flags:
    """Marks the first of each run of equal values."""
    flags = np.ones(len(values), dtype=np.bool_)
    flags[1:] = values[1:] != values[:-1]
    return flags


def groups(keys: NDArray[Any]) -> list[tuple[int, Ints]]:
    """Each distinct key with the rows that have it, both in ascending order."""
    if not len(keys):
        return []
    if keys.min() == keys.max():
        return [(int(keys[0]), np.arange(len(keys)))]
    if len(keys) >= MANY_ROWS and len(distinct := pl.Series(keys).unique().sort()) <= FEW_KEYS:
        return [(key, np.flatnonzero(keys == key)) for key in distinct]
    order = np.argsort(keys, kind="stable")
    return [(int(keys[rows[0]]), rows) for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)]


def translated(keys: NDArray[Any], mapping: Mapping[int, int], default: int, dtype: DTypeLike) -> NDArray[Any]:
    """Each key's value in `mapping`, or `default`."""
    if len(mapping) <= FEW_KEYS:
        values = np.full(len(keys), default, dtype)
        for key, value in mapping.items():
            np.copyto(values, value, where=keys == key)
        return values
    known = np.array(sorted(mapping), dtype=np.int64)
    listed = np.array([mapping[key] for key in known.tolist()], dtype)
    if int(known[-1]) - int(known[0]) < MAX_TABLE_KEYS:
        below = known[0] - 1
        table = np.full(known[-1] - below + 2, default, dtype)  # keys outside the range clip to the spare ends
        table[known - below] = listed
        return np.asarray(table.take(keys - below, mode="clip"))
    places = np.minimum(np.searchsorted(known, keys), len(known) - 1)
    return np.where(known[places] == keys, listed[places], default).astype(dtype)
