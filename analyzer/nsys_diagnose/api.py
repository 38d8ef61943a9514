"""`diagnose` and `compare`: the library's entries, and all that the commands call."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nsys_diagnose.catalogue.matching import UserPatterns, any_of
from nsys_diagnose.cluster import read_on_cluster
from nsys_diagnose.comparison.gate import check_gate, check_regression
from nsys_diagnose.comparison.runs import compare_results
from nsys_diagnose.core.text import visible
from nsys_diagnose.model.errors import InputError, OptionError, refuse_if_forked
from nsys_diagnose.model.fixes import parse_fix
from nsys_diagnose.model.options import Gate, Job, parse_selection, texts, texts_by_name
from nsys_diagnose.model.redaction import REDACTED, redacted_errors
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.readers.inputs import read_here, shown_name
from nsys_diagnose.readers.memory import within_memory
from nsys_diagnose.readers.saved_result import saved_result
from nsys_diagnose.results import Comparison, Diagnosis, comparison_with_views, diagnosis_with_views
from nsys_diagnose.run import Request, diagnose_files

PathLike = str | os.PathLike[str]
MAX_TITLE_CHARS = 300  # a heading, not a description
MAX_MEMORY_GB = 10**6  # more is a number of bytes, given by mistake


def _one_line(text: str | None) -> str | None:
    return " ".join(visible(text).split())[:MAX_TITLE_CHARS] or None if text else None


def _guarded_errors(redact: bool, runs: Iterable[object], baseline: object = None) -> AbstractContextManager[None]:
    """With `redact`, errors number the inputs as the result does, and quote nothing."""
    labelled = [(f"input {number}", run) for number, run in enumerate(runs, 1)] + [("the baseline", baseline)]
    paths = [(label, Path(run)) for label, run in labelled if redact and isinstance(run, str | os.PathLike)]
    names = {name: label for label, path in paths for name in (path.name, shown_name(path))}
    return redacted_errors(redact, names | {str(path): label for label, path in paths})


def _memory_bytes(memory_gb: float | None) -> int | None:
    if memory_gb is not None and not (isinstance(memory_gb, int | float) and 0 < memory_gb < MAX_MEMORY_GB):
        raise OptionError(f"--memory-gb is {memory_gb!r}; give a positive number of gigabytes")
    return None if memory_gb is None else round(memory_gb * 10**9)


def diagnose(
    *inputs: PathLike | Diagnosis,
    window: str = "auto",
    step_marker: str | None = None,
    devices: str | int | Iterable[str | int] = (),
    data_patterns: str | Iterable[str] = (),
    collective_patterns: str | Iterable[str] = (),
    what_if: str | Iterable[str] = (),
    job: Job | None = None,
    gate: Gate | None = None,
    title: str | None = None,
    ticket: str | None = None,
    redact: bool = False,
    memory_gb: float | None = None,
    scheduler: str | None = None,
    progress: Callable[[str], object] = lambda stage: None,
) -> Diagnosis:
    """Diagnose traces from Nsight Systems or the PyTorch profiler, Nsight Compute files, or both.

    With a `gate`, the one input may also be a saved result or a `Diagnosis`. The options are those of the command.
    `progress` is called with a few words as each stage begins.
    Raises `InputError` for a file that cannot be used, and `OptionError` for an option that cannot.
    """
    if not inputs:
        raise InputError("there is no input; give a trace, an Nsight Compute file, or both")
    refuse_if_forked()
    guarded = partial(_guarded_errors, redact, inputs, gate and gate.baseline)
    listed = texts_by_name(devices=devices, data_patterns=data_patterns, collective_patterns=collective_patterns)
    with guarded():
        selection, job = parse_selection(window, step_marker, listed["devices"]), job or Job()
        fixes = tuple(map(parse_fix, texts(what_if)))
        user_patterns = UserPatterns(any_of(listed["data_patterns"]), any_of(listed["collective_patterns"]))
    naming_options = {
        "window": {"auto": "", "full": "full"}.get(selection.kind, window),
        "step-marker": step_marker,
        "data-pattern": "|".join(listed["data_patterns"]),
        "collective-pattern": "|".join(listed["collective_patterns"]),
        "what-if": " ".join(fix.shown(redact) for fix in fixes),
    }
    if redact:
        quoting = ["step-marker", "data-pattern", "collective-pattern", *(["window"] if selection.range_name else [])]
        naming_options |= {name: REDACTED for name in quoting if naming_options[name]} | {"redact": "true"}
    given = {**naming_options, "device": ",".join(selection.devices), **job._options()}
    options = {name: text for name, value in given.items() if (text := _one_line(value))}
    memory_bytes = _memory_bytes(memory_gb)
    read = partial(read_on_cluster, scheduler) if scheduler else read_here
    request = Request(selection, user_patterns, fixes, job, redact, options, _one_line(title), _one_line(ticket), read)

    gate = None if gate == Gate() else gate
    with guarded():
        saved = _saved_run(inputs, request) if gate else None
    if saved and "redact" not in saved.options:  # a baseline that is a trace is cut as this run was
        window, step_marker = saved.options.get("window", window), saved.options.get("step-marker", step_marker)
    baseline = None
    if gate and gate.baseline is not None:
        progress("Reading the baseline")
        with guarded():
            baseline = _result_of(gate.baseline, window=window, step_marker=step_marker, memory_gb=memory_gb, **listed)
    with guarded(), within_memory(memory_bytes), ExitStack() as scratch:
        diagnosis = saved or diagnosis_with_views(*diagnose_files(_paths(inputs), scratch, request, progress))
    if gate is None:
        return diagnosis
    return replace(diagnosis, gate=check_gate(gate, diagnosis, baseline, "redact" in diagnosis.options))


def _paths(inputs: tuple[PathLike | Diagnosis, ...]) -> list[Path]:
    paths = [Path(run) for run in inputs if not isinstance(run, DiagnosisFields)]
    if len(paths) < len(inputs):
        raise InputError("a Diagnosis is not a profile; give its trace, or give it alone with a gate")
    return paths


def _saved_run(inputs: tuple[PathLike | Diagnosis, ...], request: Request) -> Diagnosis | None:
    """The only input, if it is a result. Its events are gone, so no option can change it."""
    run = inputs[0]
    if len(inputs) > 1 or not (result := run if isinstance(run, DiagnosisFields) else saved_result(Path(run))):
        return None
    for name, value in request.options.items():
        if result.options.get(name) != value:
            raise OptionError(f"the result was saved without this --{name}; leave that out, or give the trace")
    saved = run if isinstance(run, Diagnosis) else diagnosis_with_views(result)
    return replace(saved, title=request.title or saved.title, ticket=request.ticket or saved.ticket)


def _result_of(run: PathLike | DiagnosisFields, **options: Any) -> DiagnosisFields:
    if isinstance(run, DiagnosisFields):
        return run
    # Without the events, which a comparison does not need and two large traces cannot afford.
    return saved_result(Path(run)) or replace(diagnose(run, **options), _detail=None)


def compare(
    before: PathLike | Diagnosis,
    after: PathLike | Diagnosis,
    *,
    items_per_step: tuple[float, float] | None = None,
    max_regression: float | None = None,
    gpu_hour_price: float | None = None,
    gpu_prices: Mapping[str, float] | None = None,
    currency: str | None = None,
    window: str = "auto",
    step_marker: str | None = None,
    devices: str | int | Iterable[str | int] = (),
    data_patterns: str | Iterable[str] = (),
    collective_patterns: str | Iterable[str] = (),
    title: str | None = None,
    ticket: str | None = None,
    redact: bool = False,
    memory_gb: float | None = None,
    progress: Callable[[str], object] = lambda stage: None,
) -> Comparison:
    """Compare two runs, each a trace, a saved JSON result or a `Diagnosis`.

    With `items_per_step` (before, after), throughput is compared. With `max_regression`, a share, the result has a
    `gate` as if `before` were the baseline. The options of `diagnose` apply to traces.
    """
    if max_regression is not None and not max_regression >= 0:
        raise OptionError("a limit on time must be positive")
    if items_per_step is not None and (
        len(items_per_step) != 2 or not all(math.isfinite(items) and 1e-6 <= items <= 1e15 for items in items_per_step)
    ):
        raise OptionError("--items-per-step takes two positive numbers: the earlier run's, then the later run's")
    listed = texts_by_name(devices=devices, data_patterns=data_patterns, collective_patterns=collective_patterns)
    job = Job(gpu_hour_price=gpu_hour_price, gpu_prices=gpu_prices or {}, currency=currency)
    options = {"window": window, "step_marker": step_marker, "memory_gb": memory_gb, "job": job, **listed}
    with _guarded_errors(redact, (before, after)):
        earlier, later = (_result_of(run, progress=progress, **options) for run in (before, after))
    comparison = compare_results(earlier, later, items_per_step, redact)
    gate = None if max_regression is None else check_regression(earlier, later, comparison, max_regression)
    return comparison_with_views(replace(comparison, gate=gate, title=_one_line(title), ticket=_one_line(ticket)))
