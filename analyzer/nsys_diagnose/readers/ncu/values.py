"""One launch's metrics as numbers in base units. What is missing is None, never zero."""

from pathlib import Path

from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers.ncu.csv_file import EXPORT_AGAIN, RawLaunch
from nsys_diagnose.readers.ncu.numbers import Numbers, is_count, is_time, scale

MAX_VALUE = 1e30  # no counter comes near; beyond it, products overflow


def product(*factors: float | None) -> float | None:
    result = 1.0
    for factor in factors:
        if factor is None:
            return None
        result *= factor
    return result


def total(*terms: float | None) -> float | None:
    return None if None in terms else sum(term or 0 for term in terms)


def first(*values: float | None) -> float | None:
    return next((value for value in values if value is not None), None)


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


class Values:
    def __init__(self, path: Path, raw: RawLaunch, numbers: Numbers) -> None:
        self._path, self.raw, self._numbers = path, raw, numbers
        self.clock_hz = self("sm__cycles_elapsed.avg.per_second", "gpc__cycles_elapsed.avg.per_second") or None
        self.time_s = self("gpu__time_duration.sum") or ratio(self("sm__cycles_elapsed.avg"), self.clock_hz) or None

    def number(self, name: str, text: str, unit: str = "", whole: bool = False) -> float | None:
        try:
            value = self._numbers.read(text, whole)
            if value is not None and name.startswith("gpu__time_duration") and not is_time(unit):
                raise ValueError("has no unit of time")
            if value is not None and not 0 <= value < MAX_VALUE:
                return None  # ncu prints negative numbers for counters that overflowed
            return None if value is None else value * scale(unit)
        except ValueError as error:
            where = f"the launch on line {self.raw.line}"
            raise InputError(f"{self._path}: {name} of {where}, {text[:40]!r}, {error}; {EXPORT_AGAIN}") from None

    def __call__(self, *names: str) -> float | None:
        """The first of these metrics that has a value."""
        for name in names:
            text, unit = self.raw.cells.get(name, ("", ""))
            counted = name.startswith(("launch__grid", "launch__block", "device__")) or (
                name.endswith(".sum") and is_count(unit)
            )
            # A summary's average of counts is no count.
            if (value := self.number(name, text, unit, counted and "average" not in self.raw.columns)) is not None:
                return value
        return None

    def share(self, *names: str) -> float | None:
        return ratio(self(*names), 100)

    def summed(self, *names: str) -> float | None:
        """A counter's total over the launch, from whichever of its total and its rates the report has."""
        clock_hz = self("smsp__cycles_elapsed.avg.per_second") or self.clock_hz
        return first(
            self(*(f"{name}.sum" for name in names)),
            product(self(*(f"{name}.sum.per_second" for name in names)), self.time_s),
            product(self(*(f"{name}.sum.per_cycle_elapsed" for name in names)), clock_hz, self.time_s),
        )
