"""Diagnose every profile of an archive that has changed since the last run."""

import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from nsys_diagnose._version import __version__
from nsys_diagnose.archive import pools
from nsys_diagnose.archive.catalogue import Catalogue, open_catalogue
from nsys_diagnose.archive.discovery import CATALOGUE_NAME, Item, find_items
from nsys_diagnose.archive.index import write_index
from nsys_diagnose.archive.jobs import Row
from nsys_diagnose.archive.pools import TaskResult
from nsys_diagnose.archive.trends import Fleet, price_for, refuse_unknown_jobs, write_trends
from nsys_diagnose.catalogue.matching import any_of
from nsys_diagnose.cluster import build_id, connect
from nsys_diagnose.core import machine
from nsys_diagnose.core.paths import without_folders
from nsys_diagnose.core.text import printable
from nsys_diagnose.core.units import HOUR
from nsys_diagnose.hardware.lookup import gpu_named
from nsys_diagnose.model.errors import InputError, OptionError, OutputError, refuse_if_forked
from nsys_diagnose.model.options import DEFAULT_CURRENCY, Job, parse_selection, texts_by_name
from nsys_diagnose.model.redaction import redacted_errors
from nsys_diagnose.report.files import write_outputs

DEFAULT_TIMEOUT_S = 1800.0  # far more than a trace that fits in memory takes
WORKER_BYTES = 300 * 10**6  # with its libraries loaded
BYTES_PER_FILE_BYTE = 3  # at the peak of an analysis
PACKING_RATIO = 12  # a compressed export or a report, against the plain export
_INDEX_FILES = ("index.html", "profiles.csv", "profiles.parquet", "trends.json")


@dataclass(frozen=True, kw_only=True)
class BatchResult:
    index: Path
    analysed: int
    """The profiles that were diagnosed in this run, with or without success."""
    skipped: int
    """The profiles that are unchanged since an earlier run."""
    failures: dict[str, str]
    """The reason, by the profile's name."""


def _report_files(reports: Path, key: str) -> dict[str, Path]:
    return {kind: reports / f"{Path(key).name}.{kind}" for kind in ("html", "json")}


def _signature(item: Item, options: dict[str, Any]) -> str:
    names = [] if item.redacted else [printable(item.name), *(printable(path.name) for path in item.paths)]
    return hashlib.sha256(json.dumps([build_id(), options, item.stamps, names]).encode()).hexdigest()


def _task(item: Item, reports: Path, options: dict[str, Any]) -> pools.Task:
    plain = re.search(r"\.(sqlite3?|db|csv)$", item.paths[0].name)
    size_bytes = item.size_bytes * (1 if plain else PACKING_RATIO)
    outputs = {kind: str(path) for kind, path in _report_files(reports, item.key).items()}
    titled = options | {"title": item.name} if item.redacted else options
    payload = {"paths": list(map(str, item.paths)), "options": titled, **outputs}
    return pools.Task(item.key, payload, WORKER_BYTES + BYTES_PER_FILE_BYTE * size_bytes)


def _money(job: Job, row: dict[str, Any]) -> dict[str, Any]:
    if not (price := price_for(row, job)):
        return {}
    recoverable_ns, window_ns = row["recoverable_ns"], row["window_ns"]
    return {
        "recoverable_cost": None if recoverable_ns is None else price * recoverable_ns / HOUR,
        "saving_per_gpu_hour": None if recoverable_ns is None else price * recoverable_ns / window_ns,
        "currency": job.currency or DEFAULT_CURRENCY,
    }


def _record(catalogue: Catalogue, item: Item, signature: str, outcome: TaskResult, job: Job, tags: Row) -> None:
    """`tags` has the job's name and the labels."""
    # File names need not be valid Unicode, and SQLite and pages need that.
    path = None if item.redacted else printable(str(item.paths[0]))
    row: dict[str, Any] = {"key": item.key, "name": printable(item.name), "path": path, "signature": signature}
    row |= {"tool_version": __version__, "is_current": 1}
    if "error" in outcome:
        # The page may be shared, so it names the file and not the folders above it.
        error = outcome["nameless_error" if item.redacted else "error"].replace(f"{item.paths[0].parent}{os.sep}", "")
        # With no signature, the next run tries the profile again.
        row |= {"status": "failed", "error": printable(without_folders(error))}
        catalogue.record(row if outcome["settled"] else row | {"signature": ""}, {}, [])
        return
    done = {"status": "ok", "report": f"reports/{item.key}.html", **_money(job, outcome["row"])}
    catalogue.record(
        row | done | tags | {"modified_ns": item.modified_ns} | outcome["row"], outcome["causes"], outcome["kernels"]
    )


def _remove_report(reports: Path, key: str) -> None:
    for path in _report_files(reports, key).values():
        with suppress(OSError):
            path.unlink()


def _forget(catalogue: Catalogue, reports: Path, key: str) -> None:
    catalogue.forget(key)
    _remove_report(reports, key)


def _set_aside(catalogue: Catalogue, reports: Path, item: Item, row: Row) -> None:
    """Keeps the result of what a path held under its content's key, in an order that a kill cannot spoil."""
    key = item.key_of(row["sha256"])
    old, new = _report_files(reports, item.key), _report_files(reports, key)
    try:
        write_outputs({new[kind]: old[kind].read_bytes() for kind in old if old[kind].is_file()})
    except OSError as error:
        raise OutputError(
            f"cannot read an earlier report in {reports}: {error.strerror}; check its permissions"
        ) from error
    catalogue.move(item.key, key)
    _remove_report(reports, item.key)


def _times(row: Row) -> tuple[object, ...] | None:
    """Compressing or exporting a profile changes its hash. No two captures agree to the nanosecond."""
    return (
        tuple(row[name] for name in ("gpu", "gpu_count", "window_ns", "step_ns", "idle_share"))
        if row["window_ns"]
        else None
    )


def _superseded(rows: list[Row]) -> list[str]:
    """The keys of the earlier results whose profile has a current one: anew, under another path, or in another form."""
    done = [row for row in rows if row["status"] == "ok"]
    current = [row for row in done if row["is_current"]]
    hashes = {own for row in current for own in (row["sha256"], *(row["other_sha256s"] or "").split())}
    dated = {(_times(row), date) for row in current if _times(row) for date in (row["captured_ns"], None)}
    return [
        row["key"]
        for row in done
        if not row["is_current"] and (row["sha256"] in hashes or (_times(row), row["captured_ns"]) in dated)
    ]


def _tags(job_name: str | None, labels: Mapping[str, str], redact: bool) -> Row:
    if redact and (job_name or labels):
        raise OptionError("--job and --label would put names into a redacted batch; leave them out")
    shown = {printable(str(key)): printable(str(value)) for key, value in labels.items()}
    return {"given_job": printable(job_name) if job_name else None, "labels": json.dumps(shown) if shown else None}


def _prepare(folder: Path, redact: bool) -> Path:
    try:
        is_new = not (folder / CATALOGUE_NAME).exists()
        if is_new and (taken := next((folder / name for name in _INDEX_FILES if (folder / name).exists()), None)):
            raise OutputError(f"{taken} is not from an earlier batch, and would be lost; choose another folder")
        if is_new and redact and any((folder / "reports").glob("*")):
            raise OutputError(f"{folder / 'reports'} holds files that may not be redacted; choose another folder")
        (folder / "reports").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot make the folder {folder}: {error.strerror}; choose another") from error
    return folder / "reports"


def _limits(jobs: int | None, memory_gb: float | None, timeout_s: float) -> pools.Limits:
    if not all(0 < value < 10**6 for value in (jobs, memory_gb, timeout_s) if value is not None):
        raise OptionError("--jobs, --memory-gb and --timeout-s must be positive numbers")
    memory_bytes = math.ceil(memory_gb * 10**9) if memory_gb else None
    return pools.Limits(jobs or machine.usable_cpus(), memory_bytes, timeout_s)


def _is_current(row: dict[str, Any] | None, signature: str, reports: Path) -> bool:
    if row is None or row["signature"] != signature:
        return False
    return row["status"] != "ok" or all(map(Path.exists, _report_files(reports, row["key"]).values()))


def batch(
    *paths: str | os.PathLike[str],
    output: str | os.PathLike[str],
    jobs: int | None = None,
    memory_gb: float | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    scheduler: str | None = None,
    window: str = "auto",
    step_marker: str | None = None,
    devices: str | int | Iterable[str | int] = (),
    data_patterns: str | Iterable[str] = (),
    collective_patterns: str | Iterable[str] = (),
    gpu_hour_price: float | None = None,
    gpu_prices: Mapping[str, float] | None = None,
    currency: str | None = None,
    gpu_hours: Mapping[str, float] | None = None,
    job_name: str | None = None,
    labels: Mapping[str, str] | None = None,
    title: str | None = None,
    redact: bool = False,
    progress: Callable[[str], object] = lambda stage: None,
) -> BatchResult:
    """Write a report for each profile under `paths`, with an index and a catalogue, into the folder `output`.

    A profile that fails is listed in the result, and raises nothing. The options are those of the command.
    """
    price = None if gpu_hour_price is None else float(gpu_hour_price)
    job, tags = (
        Job(gpu_hour_price=price, gpu_prices=dict(gpu_prices or {}), currency=currency),
        _tags(job_name, labels or {}, redact),
    )
    fleet = Fleet(job, gpu_hours or {})
    if not all(0 < hours < math.inf for hours in fleet.gpu_hours.values()):
        raise OptionError("--gpu-hours takes a job's name and a positive number, as in nightly=720")
    for name in job.gpu_prices:
        gpu_named(name)
    listed = texts_by_name(devices=devices, data_patterns=data_patterns, collective_patterns=collective_patterns)
    options = {"window": window, "step_marker": step_marker, "job": asdict(job), "redact": redact, **listed}
    refuse_if_forked()
    limits, folder = _limits(jobs, memory_gb, timeout_s), Path(os.path.realpath(output))
    with redacted_errors(redact, {os.path.realpath(path): f"path {number}" for number, path in enumerate(paths, 1)}):
        # A mistake in an option is one error now, not one for each profile.
        parse_selection(window, step_marker, listed["devices"])
        any_of([*listed["data_patterns"], *listed["collective_patterns"]])
        progress("Finding profiles")
        found = find_items(map(Path, paths), folder)
    found = [item.numbered(number) for number, item in enumerate(found, 1)] if redact else found
    if not (items := {item.key: item for item in found}):
        raise InputError("there is no profile under those paths; give folders with .sqlite, .nsys-rep or ncu files")
    with ExitStack() as stack:
        client = stack.enter_context(closing(connect(scheduler))) if scheduler else None
        reports = _prepare(folder, redact)
        catalogue = stack.enter_context(open_catalogue(folder / CATALOGUE_NAME, redact))
        earlier = {row["key"]: row for row in catalogue.profiles()}
        for key in earlier.keys() - items.keys():
            if earlier[key]["status"] != "ok":  # results outlive their profiles, but failures need not
                catalogue.forget(key)
        signatures = {key: _signature(item, options) for key, item in items.items()}
        current = {key for key in items if _is_current(earlier.get(key), signatures[key], reports)}
        tasks = [_task(item, reports, options) for key, item in items.items() if key not in current]
        if redact:  # a number may have passed to another profile, so only what is current can stay
            for key in earlier.keys() - current:
                _forget(catalogue, reports, key)
        for key in (
            key for key in (earlier.keys() & items.keys()) - current if not redact and earlier[key]["status"] == "ok"
        ):
            _set_aside(catalogue, reports, items[key], earlier[key])
        # A run keeps the name and the labels that it first came with.
        first_tags = {row["sha256"]: {name: row[name] for name in tags if row[name]} for row in earlier.values()}
        catalogue.mark_current(current)
        outcomes = pools.run_on_cluster(client, tasks, limits) if client else pools.run_locally(tasks, limits)
        try:
            for count, (key, outcome) in enumerate(outcomes, 1):
                own = first_tags.get(outcome["row"]["sha256"], tags) if "row" in outcome else {}
                _record(catalogue, items[key], signatures[key], outcome, job, {"given_job": tags["given_job"]} | own)
                if "error" in outcome:  # a worker may have written half of its report
                    _remove_report(reports, key)
                progress(f"{count:,} of {len(tasks):,} profiles")
        finally:
            outcomes.close()
            for leftover in reports.glob(".nsys-diagnose-*.tmp"):  # of workers that were killed while writing
                leftover.unlink(missing_ok=True)
        for key in _superseded(catalogue.profiles()):
            _forget(catalogue, reports, key)
        trends = write_trends(catalogue, folder, fleet, redact)
        write_index(catalogue, trends, folder, title and printable(title), redact, job.currency or DEFAULT_CURRENCY)
        refuse_unknown_jobs(trends, fleet)
        failures = {row["name"]: row["error"] for row in catalogue.profiles() if row["status"] != "ok"}
    return BatchResult(index=Path(output) / "index.html", analysed=len(tasks), skipped=len(current), failures=failures)
