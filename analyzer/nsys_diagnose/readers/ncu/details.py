"""The details page and the summary: one row for each launch and metric, so millions of rows."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import polars as pl

from nsys_diagnose.core import parallel
from nsys_diagnose.readers.ncu.labels import metric_of
from nsys_diagnose.readers.ncu.launches import CELLS, NAME_KEYS, RawLaunch, RawLaunches, is_launch
from nsys_diagnose.readers.ncu.table import Lines

_IDENTITY = ("id", "process id", "kernel name", "grid size", "block size", "device")
_ABOUT_LAUNCH = (*_IDENTITY, *NAME_KEYS, "invocations", "average", "cc", "device name")
_ABOUT_METRIC = ("metric name", "metric unit", "body item label")


class _Block(NamedTuple):
    line_count: int
    launches: dict[int, tuple[int, dict[str, str]]]
    """By hash, the first line in the block, and its cells."""
    metrics: dict[int, tuple[str, str]]
    """By hash, name and unit."""
    cells: pl.DataFrame
    """launch and counter, as those hashes, and text."""


def _hashes(by_hash: Iterable[int]) -> pl.Series:
    return pl.Series(list(by_hash), dtype=pl.UInt64)


def _coded(name: str, codes: dict[int, int]) -> pl.Expr:
    return pl.col(name).replace_strict(_hashes(codes), list(codes.values()), return_dtype=CELLS[name])


def _distinct(rows: pl.DataFrame, hashed: str, keys: tuple[str, ...]) -> dict[int, tuple[int, dict[str, str]]]:
    keys = tuple(key for key in dict.fromkeys(keys) if key in rows.columns)
    firsts = rows.select(hashed, "line", *keys).filter(pl.col(hashed).is_first_distinct())
    return {
        number: (line, dict(zip(keys, ((cell or "").strip() for cell in cells), strict=True)))
        for number, line, *cells in firsts.iter_rows()
    }


def _read_block(delimiter: str, keys: list[str], lines: Lines) -> _Block:
    """Rows repeat a few launches and a few metrics, so only the first row of each is looked at."""
    wanted = {key: place for place, key in enumerate(keys) if key in (*_ABOUT_LAUNCH, *_ABOUT_METRIC, "metric value")}
    rows = lines.frame(delimiter, len(keys), wanted).with_row_index("line")
    which_launch = [key for key in (*_IDENTITY, "function name", "invocations") if key in wanted]
    rows = rows.with_columns(
        launch=pl.struct(which_launch).hash(), counter=pl.struct(key for key in _ABOUT_METRIC if key in wanted).hash()
    )
    launches = {key: first for key, first in _distinct(rows, "launch", _ABOUT_LAUNCH).items() if is_launch(first[1])}
    metrics = {
        key: (metric_of(label, row["metric unit"], row.get("body item label", "")) or label, row["metric unit"])
        for key, (_, row) in _distinct(rows, "counter", _ABOUT_METRIC).items()
        if (label := row["metric name"])
    }
    text = pl.col("metric value" if "metric value" in wanted else "average").str.strip_chars()
    cells = rows.select("launch", "counter", text=text).filter(
        pl.col("text").is_not_null(),
        pl.col("launch").is_in(_hashes(launches).implode()),
        pl.col("counter").is_in(_hashes(metrics).implode()),
    )
    measured = set(cells["launch"].unique())
    return _Block(rows.height, {key: first for key, first in launches.items() if key in measured}, metrics, cells)


def read_details(lines: Lines, first_line: int, delimiter: str, keys: list[str], found: RawLaunches) -> None:
    """Add the launches in the `lines` under a header with these `keys`."""
    if "metric value" not in keys and "average" not in keys:
        return
    numbers: dict[tuple[str | None, ...], int] = {}
    for block in parallel.each(partial(_read_block, delimiter, keys), lines.blocks()):
        launches = {}
        for key, (line, row) in block.launches.items():
            launches[key] = numbers.setdefault(tuple(map(row.get, _IDENTITY)), len(found.launches))
            if launches[key] == len(found.launches):
                found.launches.append(RawLaunch(first_line + line, row))
        if launches:
            counters = {key: found.counter(*metric) for key, metric in block.metrics.items()}
            coded = (_coded(name, codes) for name, codes in (("launch", launches), ("counter", counters)))
            found.parts.append(block.cells.with_columns(coded))
        first_line += block.line_count
