"""Put frames of events from several sources into one, and change their names."""

from collections.abc import Callable

import polars as pl

from nsys_diagnose.core.arrays import categories, column, sorting_order


def frames_of(events: object) -> dict[str, pl.DataFrame]:
    """The attributes that are frames, by name."""
    return {name: value for name, value in vars(events).items() if isinstance(value, pl.DataFrame)}


def _recoded(names: pl.Series, dtype: pl.Enum) -> pl.Series:
    """Convert to another Enum by mapping the few distinct names, not millions of strings."""
    assert isinstance(names.dtype, pl.Enum)
    return names.dtype.categories.cast(dtype, strict=False).gather(names.to_physical()).alias(names.name)


def concat_events(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """With one Enum of the names in use, and sorted by start_ns if there is one. Ties keep their order."""
    for key in [key for key in ("name", "label") if isinstance(frames[0].schema.get(key), pl.Enum)]:
        dtype = pl.Enum(sorted({name for frame in frames for name in frame[key].unique()}))
        frames = [frame.with_columns(_recoded(frame[key], dtype)) for frame in frames]
    whole = pl.concat(frames)
    order = sorting_order(column(whole, "start_ns")) if "start_ns" in whole.columns else None
    return (whole if order is None else whole[order]).rechunk()


def renamed(names: pl.Series, rename: Callable[[str], str]) -> pl.Series:
    """An Enum column with other names. `rename` is called once for each distinct one."""
    new = pl.Series(names.name, list(map(rename, categories(names))), pl.String)
    return new.cast(pl.Enum(new.unique().sort())).gather(names.to_physical())
