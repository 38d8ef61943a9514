"""The metrics of all launches as numbers in base units, an array for each. What is missing is NaN, never zero."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, reduce
from pathlib import Path

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Flags, Floats, column, groups
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers.ncu.csv_file import EXPORT_AGAIN
from nsys_diagnose.readers.ncu.launches import CELLS, RawLaunches
from nsys_diagnose.readers.ncu.numbers import Numbers, is_count, is_time, scale

MAX_VALUE = 1e30  # no counter comes near; beyond it, products overflow
_COUNTS = ("launch__grid", "launch__block", "device__")


def first(*values: Floats | float) -> Floats:
    return np.asarray(reduce(lambda found, other: np.where(np.isnan(found), other, found), values))


def only(wanted: Flags, values: Floats) -> Floats:
    return np.where(wanted, values, np.nan)


def nonzero(values: Floats) -> Floats:
    return only(values != 0, values)


def ratio(part: Floats, whole: Floats) -> Floats:
    return part / nonzero(whole)


class Values:
    """A cell that cannot be read is an error only where its value is asked for, of a launch that is `used`."""

    def __init__(self, path: Path, raw: RawLaunches) -> None:
        self._path, self.launches = path, raw.launches
        self.used: Flags = np.ones(len(self.launches), dtype=np.bool_)
        self._cells = pl.concat([CELLS.to_frame(), *raw.parts], rechunk=True)
        self._counters = list(raw.counters)
        self._empty = (self._cells["text"] == "").to_numpy()
        self._rows = defaultdict(list)
        for counter, rows in groups(column(self._cells, "counter")):
            self._rows[self._counters[counter][0]].append(rows)
        self.names = list(self._rows)
        """Of the metrics that any launch has."""
        self._numbers = Numbers(self.cells(lambda name: "version" not in name)["text"])
        # A summary's average of counts is no count.
        self._averaged = np.array(["average" in launch.columns for launch in self.launches])
        self._read: dict[str, tuple[Floats, dict[int, str]]] = {}

    def cells(self, wanted: Callable[[str], bool]) -> pl.DataFrame:
        """The launch and text of the cells of some metrics."""
        flags = np.array([wanted(name) for name, _ in self._counters], dtype=np.bool_)
        return self._cells.filter(flags[column(self._cells, "counter")])

    def _cells_of(self, name: str) -> pl.DataFrame:
        """For each launch that has the metric, its first cell that is not empty."""
        rows = np.sort(np.concatenate(self._rows[name]))
        rows = rows[np.argsort(self._empty[rows], kind="stable")]
        return self._cells[rows[np.unique(column(self._cells, "launch")[rows], return_index=True)[1]]]

    def has(self, name: str) -> Flags:
        """Whether each launch has a cell for the metric, even an empty one."""
        flags = np.zeros(len(self.launches), dtype=np.bool_)
        for rows in self._rows.get(name, ()):
            flags[column(self._cells, "launch")[rows]] = True
        return flags

    def texts(self, name: str) -> dict[int, str]:
        """By launch."""
        return dict(self._cells_of(name).select("launch", "text").iter_rows()) if name in self._rows else {}

    def _parsed(self, name: str, unit: str, texts: pl.Series, whole: Flags) -> tuple[Floats, dict[int, str]]:
        """The values, and by row why a text cannot be read. `whole` marks the texts that are counts."""
        numbers, errors = self._numbers.read_plain(texts), {}
        unusual = np.flatnonzero(np.isnan(numbers))
        for row, text in zip(unusual.tolist(), texts.gather(unusual), strict=True):
            try:
                number = self._numbers.read(text, bool(whole[row]))
                numbers[row] = np.nan if number is None else number
            except ValueError as error:
                errors[row] = str(error)
        usable = (numbers >= 0) & (numbers < MAX_VALUE)  # ncu prints negative numbers for counters that overflowed
        try:
            if name.startswith("gpu__time_duration") and not is_time(unit):
                raise ValueError("has no unit of time")
            numbers = only(usable, numbers) * scale(unit)
        except ValueError as error:
            errors |= dict.fromkeys(np.flatnonzero(usable).tolist(), str(error))
            numbers[:] = np.nan
        return numbers, {row: f"{texts[row][:40]!r}, {why}" for row, why in errors.items()}

    def _refuse(self, name: str, errors: dict[int, str], wanted: Flags) -> None:
        if (launch := min((launch for launch in errors if wanted[launch]), default=None)) is not None:
            where = f"the launch on line {self.launches[launch].line}"
            raise InputError(f"{self._path}: {name} of {where}, {errors[launch]}; {EXPORT_AGAIN}")

    def _metric(self, name: str) -> tuple[Floats, dict[int, str]]:
        """As `_parsed`, by launch."""
        if name not in self._read:
            cells, values, errors = self._cells_of(name), np.full(len(self.launches), np.nan), dict[int, str]()
            for counter, rows in groups(column(cells, "counter")):
                unit, launch = self._counters[counter][1], column(cells, "launch")[rows]
                counted = name.startswith(_COUNTS) or (name.endswith(".sum") and is_count(unit))
                values[launch], unread = self._parsed(
                    name, unit, cells["text"][rows], counted & ~self._averaged[launch]
                )
                errors |= {int(launch[row]): why for row, why in unread.items()}
            self._read[name] = values, errors
        return self._read[name]

    def __call__(self, *names: str, unless: Floats | None = None) -> Floats:
        """For each launch, the first of these metrics that has a value. Not for those that have one in `unless`."""
        found = np.full(len(self.launches), np.nan)
        wanted = self.used if unless is None else self.used & np.isnan(unless)
        for name in names:
            if name in self._rows:
                values, errors = self._metric(name)
                self._refuse(name, errors, wanted)
                found, wanted = np.where(wanted, values, found), wanted & np.isnan(values)
        return found

    def invocations(self) -> Floats:
        """How many launches each row of a summary stands for."""
        texts = pl.Series([launch.columns.get("invocations", "1") for launch in self.launches], dtype=pl.String)
        values, errors = self._parsed("Invocations", "", texts, np.ones(len(texts), dtype=np.bool_))
        self._refuse("Invocations", errors, self.used)
        return values

    @cached_property
    def clock_hz(self) -> Floats:
        return nonzero(self("sm__cycles_elapsed.avg.per_second", "gpc__cycles_elapsed.avg.per_second"))

    @cached_property
    def time_s(self) -> Floats:
        time_s = nonzero(self("gpu__time_duration.sum"))
        return first(time_s, nonzero(ratio(self("sm__cycles_elapsed.avg", unless=time_s), self.clock_hz)))

    def share(self, *names: str, unless: Floats | None = None) -> Floats:
        return self(*names, unless=unless) / 100

    def summed(self, *names: str) -> Floats:
        """A counter's total over the launch, from whichever of its total and its rates the report has."""
        clock_hz = first(nonzero(self("smsp__cycles_elapsed.avg.per_second")), self.clock_hz)
        return first(
            self(*(f"{name}.sum" for name in names)),
            self(*(f"{name}.sum.per_second" for name in names)) * self.time_s,
            self(*(f"{name}.sum.per_cycle_elapsed" for name in names)) * clock_hz * self.time_s,
        )
