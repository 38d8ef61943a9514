"""Find the table in an Nsight Compute CSV, whatever its layout and whatever was printed around it."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from nsys_diagnose.model.errors import InputError
from nsys_diagnose.readers.formats import EXPORT
from nsys_diagnose.readers.ncu.labels import metric_of
from nsys_diagnose.readers.text import decode

MAX_CSV_BYTES = 1 << 30  # a full set of metrics for some 20,000 launches
EXPORT_AGAIN = "export it again with: LC_ALL=C ncu --import REPORT.ncu-rep --csv --page raw --print-units base"
_DELIMITERS = ",;\t|"
_NAME_KEYS = ("original demangled name", "demangled name", "kernel name", "function name", "mangled name")
_GUI_HEADER = re.compile(r'^[\s,;"]*ID"?\s*[,;\t|]\s*"?\d+', re.I)


@dataclass
class RawLaunch:
    """One launch, or in a summary several alike, as text."""

    line: int
    columns: dict[str, str]
    """The cells that say which launch it is, by their heading in lower case."""
    cells: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Value and unit, by metric name."""

    @property
    def name(self) -> str:
        return next((self.columns[key] for key in _NAME_KEYS if self.columns.get(key)), "")


def _cells(line: str, delimiter: str) -> list[str]:
    """Each line is parsed alone, so that a stray quote in program output cannot swallow the rows after it."""
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _key(heading: str) -> str:
    return re.sub(r"[\s_]+", " ", heading.strip('\ufeff" ')).lower()


def _header(line: str) -> tuple[str, list[str]] | None:
    if not re.search(r"(kernel|function)[\s_]+name", line[:2000], re.I):
        return None
    for delimiter in _DELIMITERS:
        cells = _cells(line, delimiter)
        keys = set(map(_key, cells))
        if keys & {"kernel name", "function name"} and keys & {"id", "invocations"}:
            return delimiter, cells
    return None


def _tables(lines: list[str]) -> Iterator[tuple[list[str], list[tuple[int, list[str]]]]]:
    """Each header with its numbered rows. Files get concatenated, so there can be several."""
    headers = [(number, header) for number, line in enumerate(lines) if (header := _header(line))]
    for (number, (delimiter, headings)), end in zip(
        headers, [*(number for number, _ in headers[1:]), len(lines)], strict=False
    ):
        rows = ((index + 1, _cells(lines[index], delimiter)) for index in range(number + 1, end))
        yield headings, [(line_number, cells) for line_number, cells in rows if any(cells)]


def _is_launch(row: dict[str, str]) -> bool:
    counter = row.get("id", row.get("invocations", ""))
    return bool(re.fullmatch(r"\d[\d,. \u202f\xa0]*", counter) and (row.get("kernel name") or row.get("function name")))


def _long_layout(keys: list[str], rows: list[tuple[int, list[str]]]) -> list[RawLaunch]:
    """The details page and the summary: one row for each launch and metric."""
    launches: dict[tuple[str | None, ...], RawLaunch] = {}
    identity = ("id", "process id", "kernel name", "grid size", "block size", "device")
    for number, cells in rows:
        row = dict(zip(keys, cells, strict=False))
        if not _is_launch(row):
            continue
        launch = launches.setdefault(tuple(map(row.get, identity)), RawLaunch(number, row))
        label, unit, value = (
            row.get("metric name"),
            row.get("metric unit", ""),
            row.get("metric value", row.get("average")),
        )
        if label and value is not None:
            metric = metric_of(label, unit, row.get("body item label", "")) or label
            if not launch.cells.get(metric, ("",))[0]:
                launch.cells[metric] = (value, unit)
    return [launch for launch in launches.values() if launch.cells]


def _wide_layout(path: Path, headings: list[str], rows: list[tuple[int, list[str]]]) -> list[RawLaunch]:
    """The raw page: a row of units, then one row for each launch."""
    keys = list(map(_key, headings))
    named = [(number, dict(zip(keys, cells, strict=False)), cells) for number, cells in rows]
    in_headings = [re.fullmatch(r"(.*?)\s*\[(.*)\]", heading) for heading in headings]
    unit_rows = [cells for _, row, cells in named if not row.get("id") and not row.get("kernel name")]
    if named and not unit_rows and not any(in_headings):
        raise InputError(f"{path} has no row of units under its header, so its numbers cannot be read; {EXPORT_AGAIN}")
    units = (unit_rows[0] if unit_rows else []) + [""] * len(headings)
    metrics = [
        (match[1].lower(), match[2]) if match else (heading.lower(), unit)
        for heading, match, unit in zip(headings, in_headings, units, strict=False)
    ]
    return [
        RawLaunch(
            number,
            row,
            {metric: (cell, unit) for (metric, unit), cell in zip(metrics, cells, strict=False) if "_" in metric},
        )
        for number, row, cells in named
        if _is_launch(row)
    ]


def _gui_layout(lines: list[str]) -> list[RawLaunch]:
    """The GUI's export: one row for each metric, as `name [unit]`, and one column for each launch."""
    first = next((number for number, line in enumerate(lines) if _GUI_HEADER.match(line)), None)
    if first is None:
        return []
    delimiter = max(_DELIMITERS, key=lines[first].count)
    margin = list(map(_key, _cells(lines[first], delimiter))).index("id")
    launches = [RawLaunch(first + 1, {}) for cell in _cells(lines[first], delimiter)[margin + 1 :] if cell]
    for line in lines[first:]:
        heading, *values = _cells(line, delimiter)[margin:] or [""]
        name, _, unit = heading.removesuffix("]").partition(" [")
        for launch, value in zip(launches, values, strict=False):
            if "__" in name or name.startswith("memory_"):
                launch.cells[name] = (value, unit)
            else:
                launch.columns[_key(name)] = value
    return [launch for launch in launches if launch.name]


def _no_launches_error(path: Path, lines: list[str]) -> InputError:
    complaints = [line for line in lines if re.match(r"==(ERROR|WARNING)==", line)]
    if any("ERR_NVGPUCTRPERM" in line for line in complaints):
        return InputError(f"{path} holds no launches: ncu may not read counters; run it with that permission")
    if complaints:
        return InputError(f"{path} holds no launches, only ncu's complaint ({complaints[0][:120]!r}); profile again")
    if any(re.search(r"kernel name", line, re.I) for line in lines[:50]):
        return InputError(f"{path} has no launches in a layout that ncu writes; {EXPORT_AGAIN}")
    return InputError(
        f"{path} is not an SQLite file, a PyTorch profiler trace or an ncu CSV; make one with: {EXPORT} REPORT.nsys-rep"
    )


def read_csv(path: Path, shown: Path) -> list[RawLaunch]:
    """`shown` is the path that the user gave, which differs for a compressed file."""
    if path.stat().st_size > MAX_CSV_BYTES:
        raise InputError(f"{shown} is over {MAX_CSV_BYTES >> 30} GiB; export fewer launches with ncu's --launch-count")
    lines = re.split(r"\r\n|\r|\n", decode(path.read_bytes()))
    launches: list[RawLaunch] = []
    for headings, rows in _tables(lines):
        keys = list(map(_key, headings))
        if "metric name" in keys and "metric unit" not in keys:
            raise InputError(f"{shown} has no Metric Unit column, so its numbers cannot be read; {EXPORT_AGAIN}")
        if rows and rows[-1][0] == len(lines) and lines[-1].startswith('"') and lines[-1].count('"') % 2:
            raise InputError(f"{shown} is cut off in the middle of line {len(lines)}; copy it again")
        launches += _long_layout(keys, rows) if "metric name" in keys else _wide_layout(shown, headings, rows)
    if launches := launches or _gui_layout(lines):
        return launches
    raise _no_launches_error(shown, lines)
