"""Group a catalogue's runs into jobs, and find each job's lasting changes and what it could save."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import PurePosixPath
from statistics import median
from typing import Any

from nsys_diagnose.archive.catalogue import Catalogue
from nsys_diagnose.archive.changes import Shift, lasting_changes
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.core.units import SECOND

MIN_LIKENESS = 0.6  # of two runs' launches in a step, kernel by kernel; models that only share a library have far less
Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class JobRun:
    name: str
    report: str
    sha256: str
    date: str | None
    """In UTC, as ISO 8601."""
    is_dated_by_file: bool
    """Whether the trace has no date, so that it is its file's."""
    gpu: str | None
    gpu_count: int
    labels: dict[str, str]
    bottleneck: str
    step_ns: int | None
    ledger_ns: dict[str, int]
    """Of one step of one GPU or, with no steps, of its window."""


@dataclass(frozen=True, kw_only=True)
class LastingChange:
    run: str
    """The name of the first run at the new level."""
    place: int
    """Its place in `runs`."""
    step_ratio: float
    """After over before, from all the runs at each level."""
    cause: str
    comparison: str | None
    """The page that compares it with the run before."""


@dataclass(frozen=True, kw_only=True)
class JobTrend:
    name: str
    page: str
    runs: tuple[JobRun, ...]
    changes: tuple[LastingChange, ...]
    recoverable_share: float | None
    """Of its latest run's time."""
    gpu_hours_per_month: float | None
    cost_per_month: float | None
    saving_per_month: float | None


def _steps(row: Row) -> float:
    """Summed over GPUs. A window with no steps counts as one."""
    return float(row["window_ns"] / row["step_ns"] if row["step_ns"] else row["gpu_count"])


def _likeness(one: Mapping[str, float], other: Mapping[str, float]) -> float:
    shared = sum(min(one[name], other[name]) for name in one.keys() & other.keys())
    return shared / (sum(one.values()) + sum(other.values()) - shared) if shared else 0


def _by_launches(rows: list[Row], launches: dict[str, dict[str, int]]) -> list[list[Row]]:
    """A run joins the job whose latest run is most like it, so a job may change little by little."""
    jobs: list[list[Row]] = []
    latest: list[dict[str, float]] = []
    for row in rows:
        own = {name: count / _steps(row) for name, count in launches.get(row["key"], {}).items()}
        likeness, place = max(((_likeness(own, other), place) for place, other in enumerate(latest)), default=(0, 0))
        if likeness >= MIN_LIKENESS:
            jobs[place].append(row)
            latest[place] = own
        else:
            jobs.append([row])
            latest.append(own)
    return jobs


def _name_from_files(rows: list[Row]) -> str:
    """The first run's, without its ending, nor the date or the number in which the runs' names differ."""
    stems = [str(PurePosixPath(row["name"])).partition(".")[0] for row in rows]
    plain = re.sub(r"[-_ ]*\d{2,}(?:[-_T:]\d+)*|[-_ ]*\d+$", "", stems[0]).strip("/-_ ")
    return (plain if len(set(stems)) > 1 else stems[0]) or "job"


def group_runs(catalogue: Catalogue, redacted: bool) -> dict[str, list[Row]]:
    """By the job's name, in the order of capture. Copies of one capture count once."""
    usable = [row for row in catalogue.profiles() if row["status"] == "ok" and row["window_ns"]]
    usable.sort(key=lambda row: (row["captured_ns"] or row["modified_ns"] or 0, row["name"], row["key"]))
    rows = [copies[0] for copies in grouped((row["sha256"], row) for row in usable).values()]
    jobs = grouped((row["given_job"], row) for row in rows if row["given_job"])
    uses = Counter[str]()
    for runs in _by_launches([row for row in rows if not row["given_job"]], catalogue.amounts("kernels")):
        name = stem = "job" if redacted else _name_from_files(runs)
        while name in jobs:
            uses[stem] += 1
            name = f"{stem} ({uses[stem] + 1})"
        jobs[name] = runs
    return jobs


def job_run(row: Row, causes: Mapping[str, int]) -> JobRun:
    time_ns = row["captured_ns"] or row["modified_ns"]
    return JobRun(
        name=row["name"],
        report=row["report"],
        sha256=row["sha256"],
        date=datetime.fromtimestamp(time_ns // SECOND, UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if time_ns else None,
        is_dated_by_file=bool(time_ns and not row["captured_ns"]),
        gpu=row["gpu"],
        gpu_count=row["gpu_count"],
        labels=json.loads(row["labels"] or "{}"),
        bottleneck=row["bottleneck"],
        step_ns=row["step_ns"],
        ledger_ns={cause: round(own_ns / _steps(row)) for cause, own_ns in causes.items()},
    )


def _cause(runs: list[JobRun], shift: Shift) -> str:
    def moved_ns(cause: str) -> float:
        before, after = (median(run.ledger_ns.get(cause, 0) for run in runs[level]) for level in shift[:2])
        return (after - before) * (1 if shift.ratio > 1 else -1)

    return max(sorted({cause for run in runs for cause in run.ledger_ns}), key=moved_ns)


def changes_of(runs: list[JobRun]) -> Iterator[tuple[int, int, float, str]]:
    """The places of the last run before each change and of the first after it, its ratio and its cause.

    A window with no steps is as long as its capture happened to be, so only runs with steps count.
    """
    places = [place for place, run in enumerate(runs) if run.step_ns and run.bottleneck != "inconclusive"]
    timed = [runs[place] for place in places]
    for shift in lasting_changes([run.step_ns or 0 for run in timed]):
        yield places[shift.after.start - 1], places[shift.after.start], round(shift.ratio, 4), _cause(timed, shift)
