"""Diagnose every profile of an archive that has changed since the last run."""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from nsys_diagnose._version import __version__
from nsys_diagnose.archive import pools
from nsys_diagnose.archive.catalogue import Catalogue, open_catalogue
from nsys_diagnose.archive.discovery import CATALOGUE_NAME, Item, find_items
from nsys_diagnose.archive.index import write_index
from nsys_diagnose.archive.supervisor import Outcome
from nsys_diagnose.core.text import printable
from nsys_diagnose.core.units import SECOND
from nsys_diagnose.model.catalogue.matching import any_of
from nsys_diagnose.model.errors import InputError, OptionError, OutputError, refuse_if_forked
from nsys_diagnose.model.job import Job
from nsys_diagnose.model.selection import parse_selection, texts

DEFAULT_TIMEOUT_S = 1800.0  # far more than a trace that fits in memory takes
DEFAULT_MEMORY_SHARE = 0.75  # of what is free at the start
WORKER_BYTES = 300 * 10**6  # with its libraries loaded
BYTES_PER_FILE_BYTE = 3  # at the peak of an analysis
PACKING_RATIO = 12  # a compressed export or a report, against the plain export
_INDEX_FILES = ("index.html", "profiles.csv", "profiles.parquet")


@dataclass(frozen=True, kw_only=True)
class BatchResult:
    index: Path
    analysed: int
    """In this run, with or without success."""
    skipped: int
    """Unchanged since an earlier run."""
    failures: dict[str, str]
    """The reason, by the profile's name."""


def _text(value: object) -> str:
    """File names need not be valid Unicode, and SQLite and pages need that."""
    return printable(str(value))


def _signature(item: Item, options: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([__version__, options, item.stamps]).encode()).hexdigest()


def _task(item: Item, reports: Path, options: dict[str, Any]) -> pools.Task:
    plain = re.search(r"\.(sqlite3?|db|csv)$", item.paths[0].name)
    size_bytes = sum(size for _, size, _ in item.stamps) * (1 if plain else PACKING_RATIO)
    outputs = {kind: str(reports / f"{item.key}.{kind}") for kind in ("html", "json")}
    payload = {"paths": list(map(str, item.paths)), "options": options, **outputs}
    return pools.Task(item.key, payload, WORKER_BYTES + BYTES_PER_FILE_BYTE * size_bytes)


def _record(catalogue: Catalogue, item: Item, signature: str, outcome: Outcome, price: float | None) -> None:
    row = {"key": item.key, "name": _text(item.name), "path": _text(item.paths[0]), "signature": signature}
    if "error" in outcome:
        # The page may be shared, so it names the file and not the folders above it.
        error = _text(outcome["error"].replace(f"{item.paths[0].parent}{os.sep}", ""))
        catalogue.record(
            row | {"status": "failed", "error": error, "signature": signature * outcome["settled"]}, {}, []
        )
        return
    cost = price * outcome["row"]["recoverable_ns"] / (3600 * SECOND) if price else None
    done = {"status": "ok", "report": f"reports/{item.key}.html", "recoverable_cost": cost}
    catalogue.record(row | done | outcome["row"], outcome["causes"], outcome["kernels"])


def _prepare(folder: Path) -> Path:
    try:
        if not (folder / CATALOGUE_NAME).exists() and (
            taken := [name for name in _INDEX_FILES if (folder / name).exists()]
        ):
            raise OutputError(
                f"{folder / taken[0]} is not from an earlier batch, and would be lost; choose another folder"
            )
        (folder / "reports").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"cannot make the folder {folder}: {error.strerror}; choose another") from error
    return folder / "reports"


def _limits(jobs: int | None, memory_gb: float | None, timeout_s: float) -> pools.Limits:
    if not all(0 < value < 10**6 for value in (jobs, memory_gb, timeout_s) if value is not None):
        raise OptionError("--jobs, --memory-gb and --timeout-s must be positive numbers")
    memory_bytes = memory_gb * 10**9 if memory_gb else DEFAULT_MEMORY_SHARE * psutil.virtual_memory().available
    return pools.Limits(jobs or os.cpu_count() or 1, round(memory_bytes), timeout_s)


def _is_current(row: dict[str, Any] | None, signature: str, reports: Path) -> bool:
    if row is None or row["signature"] != signature:
        return False
    return row["status"] != "ok" or all((reports / f"{row['key']}.{kind}").exists() for kind in ("html", "json"))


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
    title: str | None = None,
    progress: Callable[[str], object] = lambda stage: None,
) -> BatchResult:
    """Write a report for each profile under `paths`, with an index and a catalogue, into the folder `output`.

    A profile that fails is listed in the result, and raises nothing. The options are those of the command.
    """
    options: dict[str, Any] = {
        "window": window,
        "step_marker": step_marker,
        "devices": texts(devices),
        "data_patterns": texts(data_patterns),
        "collective_patterns": texts(collective_patterns),
        "job": asdict(Job(gpu_hour_price=None if gpu_hour_price is None else float(gpu_hour_price))),
    }
    refuse_if_forked()
    # A mistake in an option is one error now, not one for each profile.
    parse_selection(window, step_marker, options["devices"])
    any_of([*options["data_patterns"], *options["collective_patterns"]])
    limits, folder = _limits(jobs, memory_gb, timeout_s), Path(os.path.realpath(output))
    progress("Finding profiles")
    if not (items := {item.key: item for item in find_items(map(Path, paths), folder)}):
        raise InputError("there is no profile under those paths; give folders with .sqlite, .nsys-rep or ncu files")
    with ExitStack() as stack:
        client = stack.enter_context(closing(pools.connect(scheduler))) if scheduler else None
        reports = _prepare(folder)
        catalogue = stack.enter_context(open_catalogue(folder / CATALOGUE_NAME))
        earlier = {row["key"]: row for row in catalogue.profiles()}
        for key in earlier.keys() - items.keys():
            if earlier[key]["status"] != "ok":  # results outlive their profiles, but failures need not
                catalogue.forget(key)
        signatures = {key: _signature(item, options) for key, item in items.items()}
        tasks = [
            _task(item, reports, options)
            for key, item in items.items()
            if not _is_current(earlier.get(key), signatures[key], reports)
        ]
        outcomes = pools.run_on_cluster(client, tasks, limits) if client else pools.run_locally(tasks, limits)
        try:
            for count, (key, outcome) in enumerate(outcomes, 1):
                _record(catalogue, items[key], signatures[key], outcome, gpu_hour_price)
                progress(f"{count:,} of {len(tasks):,} profiles")
        finally:
            outcomes.close()
            for leftover in reports.glob(".nsys-diagnose-*.tmp"):  # of workers that were killed while writing
                leftover.unlink(missing_ok=True)
        write_index(catalogue, folder, title and _text(title))
        failures = {row["name"]: row["error"] for row in catalogue.profiles() if row["status"] != "ok"}
    return BatchResult(
        index=Path(output) / "index.html", analysed=len(tasks), skipped=len(items) - len(tasks), failures=failures
    )
