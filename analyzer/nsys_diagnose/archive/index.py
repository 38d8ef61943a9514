"""The catalogue's views: the index page, CSV and Parquet."""

import csv
import io
from pathlib import Path
from typing import Any

import polars as pl

from nsys_diagnose._version import __version__
from nsys_diagnose.archive.catalogue import PROFILE_COLUMNS, Catalogue
from nsys_diagnose.archive.jobs import JobTrend
from nsys_diagnose.catalogue.kernel_names import short_names
from nsys_diagnose.report.files import write_outputs
from nsys_diagnose.report.page import render_page

TOP_KERNELS = 40
_EXPORTED = [name for name in PROFILE_COLUMNS if name != "signature"]


def _cell(value: Any) -> Any:
    """A spreadsheet would run a text that begins like a formula; an apostrophe keeps it text."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _csv(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    # Every text is quoted, so that a semicolon in a name starts no cell where that is the list separator.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        [_EXPORTED, *([_cell(row[name]) for name in _EXPORTED] for row in rows)]
    )
    return text.getvalue()


def _parquet(rows: list[dict[str, Any]]) -> bytes:
    data = io.BytesIO()
    pl.DataFrame(rows, schema={name: PROFILE_COLUMNS[name] for name in _EXPORTED}).write_parquet(data)
    return data.getvalue()


def write_index(
    catalogue: Catalogue, jobs: list[JobTrend], folder: Path, title: str | None, redacted: bool, currency: str
) -> None:
    rows, kernels = catalogue.profiles(), catalogue.top_kernels(TOP_KERNELS)
    done, names = [row for row in rows if row["status"] == "ok"], [kernel["name"] for kernel in kernels]
    shorts = {name: name for name in names} if redacted else short_names(names)
    page = render_page(
        "index.html.j2",
        ("index.js",),
        charts=False,
        title=title or "GPU profiles",
        version=__version__,
        profiles=done,
        jobs=jobs,
        currency=currency,
        failures=[row for row in rows if row["status"] != "ok"],
        recoverable_ns=sum(row["recoverable_ns"] or 0 for row in done),
        analysed_ns=sum(row["window_ns"] or 0 for row in done if row["recoverable_ns"] is not None),
        stale=[row["name"] for row in done if "stale_export" in (row["warnings"] or "")],
        priced=any(row["saving_per_gpu_hour"] is not None for row in done),
        redacted=redacted,
        causes=catalogue.cause_totals(),
        kernels=[{**kernel, "short_name": shorts[kernel["name"]]} for kernel in kernels],
    )
    write_outputs(
        {folder / "index.html": page, folder / "profiles.csv": _csv(rows), folder / "profiles.parquet": _parquet(rows)}
    )
