"""Write each job's page, the comparisons at its changes, and trends.json."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from nsys_diagnose._version import __version__
from nsys_diagnose.archive.catalogue import Catalogue
from nsys_diagnose.archive.changes import MIN_LASTING_RUNS
from nsys_diagnose.archive.jobs import JobTrend, LastingChange, Row, changes_of, group_runs, job_run
from nsys_diagnose.comparison.runs import compare_results
from nsys_diagnose.hardware.lookup import model_price
from nsys_diagnose.model.errors import InputError, OptionError, OutputError, listed
from nsys_diagnose.model.options import DEFAULT_CURRENCY, Job
from nsys_diagnose.model.trace import Gpu
from nsys_diagnose.readers.saved_result import saved_result
from nsys_diagnose.report.files import write_outputs
from nsys_diagnose.report.html import render_comparison
from nsys_diagnose.report.page import render_page

FORMAT_VERSION = 1
FOLDER = "jobs"
_OUR_PAGE = re.compile(r"(job|change)-[0-9a-f]{16}\.html")


class Fleet(NamedTuple):
    """What the user says of the jobs."""

    prices: Job
    gpu_hours: Mapping[str, float]
    """In a month, by the job's name."""


def price_for(row: Row, prices: Job) -> float | None:
    """A model's own price goes before the one for all."""
    return model_price(Gpu("", 0, name=row["gpu"]), prices) or prices.gpu_hour_price


def _page_name(kind: str, text: str) -> str:
    return f"{FOLDER}/{kind}-{hashlib.sha256(text.encode()).hexdigest()[:16]}.html"


def _comparison(folder: Path, before: Row, after: Row, redacted: bool) -> str | None:
    """None if a result has been deleted from the reports."""
    name = _page_name("change", str([(row["key"], row["sha256"], row["signature"]) for row in (before, after)]))
    if (folder / name).exists():
        return name
    with suppress(InputError):
        one, other = (saved_result((folder / row["report"]).with_suffix(".json")) for row in (before, after))
        if one and other:
            write_outputs({folder / name: render_comparison(compare_results(one, other, None, redacted))})
            return name
    return None


def _trend(
    name: str, rows: list[Row], causes: dict[str, dict[str, int]], folder: Path, fleet: Fleet, redacted: bool
) -> JobTrend:
    runs, latest = [job_run(row, causes.get(row["key"], {})) for row in rows], rows[-1]
    changes = tuple(
        LastingChange(
            run=runs[place].name,
            place=place,
            step_ratio=ratio,
            cause=cause,
            comparison=_comparison(folder, rows[before], rows[place], redacted),
        )
        for before, place, ratio, cause in changes_of(runs)
    )
    share = None if latest["recoverable_ns"] is None else latest["recoverable_ns"] / latest["window_ns"]
    hours, price = fleet.gpu_hours.get(name), price_for(latest, fleet.prices)
    cost = hours * price if hours and price else None
    return JobTrend(
        name=name,
        page=_page_name("job", name),
        runs=tuple(runs),
        changes=changes,
        recoverable_share=share,
        gpu_hours_per_month=hours,
        cost_per_month=cost,
        saving_per_month=cost * share if cost and share is not None else None,
    )


def write_trends(catalogue: Catalogue, folder: Path, fleet: Fleet, redacted: bool) -> list[JobTrend]:
    """The jobs, those that could save most first."""
    groups, causes = group_runs(catalogue, redacted), catalogue.amounts("causes")
    catalogue.name_jobs({row["key"]: name for name, rows in groups.items() for row in rows})
    try:
        (folder / FOLDER).mkdir(exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot make the folder {folder / FOLDER}: {error.strerror}; choose another") from error
    jobs = [_trend(name, rows, causes, folder, fleet, redacted) for name, rows in groups.items()]
    jobs.sort(
        key=lambda job: (-(job.saving_per_month or 0), -(job.cost_per_month or 0), -len(job.changes), -len(job.runs))
    )
    for job in jobs:
        page = render_page(
            "job.html.j2",
            (),
            charts=False,
            job=job,
            min_runs=2 * MIN_LASTING_RUNS,
            version=__version__,
            in_archive=True,
        )
        write_outputs({folder / job.page: page})
    document = {"schema_version": FORMAT_VERSION, "currency": fleet.prices.currency or DEFAULT_CURRENCY, "jobs": jobs}
    write_outputs({folder / "trends.json": msgspec.json.format(msgspec.json.encode(document), indent=1) + b"\n"})
    wanted = {name for job in jobs for name in (job.page, *(change.comparison for change in job.changes))}
    for path in (folder / FOLDER).iterdir():
        if _OUR_PAGE.fullmatch(path.name) and f"{FOLDER}/{path.name}" not in wanted:
            path.unlink()
    return jobs


def refuse_unknown_jobs(jobs: list[JobTrend], fleet: Fleet) -> None:
    if unknown := sorted(fleet.gpu_hours.keys() - {job.name for job in jobs}):
        present = listed([job.name for job in jobs]) or "none"
        raise OptionError(
            f"the index is written, but --gpu-hours names no job called {unknown[0]!r}; there are {present}"
        )
