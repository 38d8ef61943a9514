"""`diagnose` and `compare`: the library's entries, and all that the commands call."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nsys_diagnose import pipeline
from nsys_diagnose.comparison.gate import judge
from nsys_diagnose.comparison.runs import compare_results
from nsys_diagnose.core.text import visible
from nsys_diagnose.model.catalogue.matching import UserPatterns, any_of
from nsys_diagnose.model.errors import InputError, OptionError, refuse_if_forked
from nsys_diagnose.model.fixes import parse_fix
from nsys_diagnose.model.gate import Gate
from nsys_diagnose.model.job import Job
from nsys_diagnose.model.redaction import REDACTED, redacted_errors
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.model.selection import parse_selection, texts
from nsys_diagnose.pipeline import Request
from nsys_diagnose.readers.inputs import shown_name
from nsys_diagnose.readers.saved_result import saved_result
from nsys_diagnose.results import Comparison, Diagnosis, comparison_with_views, diagnosis_with_views

PathLike = str | os.PathLike[str]
MAX_TITLE_CHARS = 300  # a heading, not a description


def _one_line(text: str | None) -> str | None:
    return " ".join(visible(text).split())[:MAX_TITLE_CHARS] or None if text else None


def _guarded_errors(redact: bool, runs: Iterable[object], baseline: object = None) -> AbstractContextManager[None]:
    """With `redact`, errors number the inputs as the result does, and quote nothing."""
    labelled = [(f"input {number}", run) for number, run in enumerate(runs, 1)] + [("the baseline", baseline)]
    paths = [(label, Path(run)) for label, run in labelled if redact and isinstance(run, str | os.PathLike)]
    names = {name: label for label, path in paths for name in (path.name, shown_name(path))}
    return redacted_errors(redact, names | {str(path): label for label, path in paths})


def diagnose(
    *inputs: PathLike,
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
    progress: Callable[[str], object] = lambda stage: None,
) -> Diagnosis:
    """Diagnose traces from Nsight Systems or the PyTorch profiler, Nsight Compute files, or both.

    The options are those of the command. `progress` is called with a few words as each stage begins.
    Raises `InputError` for a file that cannot be used, and `OptionError` for an option that cannot.
    """
    if not inputs:
        raise InputError("there is no input; give a trace, an Nsight Compute file, or both")
    refuse_if_forked()
    guarded = partial(_guarded_errors, redact, inputs, gate and gate.baseline)
    data_patterns, collective_patterns = texts(data_patterns), texts(collective_patterns)
    with guarded():
        selection, job = parse_selection(window, step_marker, texts(devices)), job or Job()
        fixes = tuple(map(parse_fix, texts(what_if)))
        user_patterns = UserPatterns(any_of(data_patterns), any_of(collective_patterns))
    naming_options = {
        "window": "" if window == "auto" else window,
        "step-marker": step_marker,
        "data-pattern": "|".join(data_patterns),
        "collective-pattern": "|".join(collective_patterns),
        "what-if": " ".join(fix.shown(redact) for fix in fixes),
    }
    if redact:
        quoting = ["step-marker", "data-pattern", "collective-pattern", *(["window"] if selection.range_name else [])]
        naming_options |= {name: REDACTED for name in quoting if naming_options[name]} | {"redact": "true"}
    given = {**naming_options, "device": ",".join(selection.devices), **job._options()}
    options = {name: text for name, value in given.items() if (text := _one_line(value))}
    request = Request(selection, user_patterns, fixes, job, redact, options, _one_line(title), _one_line(ticket))

    baseline = None
    if gate and gate.baseline is not None:
        progress("Reading the baseline")
        alike = {
            "data_patterns": data_patterns,
            "collective_patterns": collective_patterns,
            "devices": selection.devices,
        }
        with guarded():
            baseline = _result_of(gate.baseline, window=window, step_marker=step_marker, **alike)
    with guarded(), ExitStack() as scratch:
        diagnosis = diagnosis_with_views(*pipeline.run([Path(path) for path in inputs], scratch, request, progress))
    if gate is None or gate == Gate():
        return diagnosis
    comparison = compare_results(baseline, diagnosis, redact=redact) if baseline else None
    return replace(diagnosis, gate=judge(gate, diagnosis, comparison))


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
    window: str = "auto",
    step_marker: str | None = None,
    devices: str | int | Iterable[str | int] = (),
    data_patterns: str | Iterable[str] = (),
    collective_patterns: str | Iterable[str] = (),
    title: str | None = None,
    ticket: str | None = None,
    redact: bool = False,
    progress: Callable[[str], object] = lambda stage: None,
) -> Comparison:
    """Compare two runs, each a trace, a saved JSON result or a `Diagnosis`.

    With `items_per_step` (before, after), throughput is compared. The options of `diagnose` apply to traces.
    """
    if items_per_step is not None and (
        len(items_per_step) != 2 or not all(math.isfinite(items) and 1e-6 <= items <= 1e15 for items in items_per_step)
    ):
        raise OptionError("--items-per-step takes two positive numbers: the earlier run's, then the later run's")
    options = {
        "window": window,
        "step_marker": step_marker,
        "devices": texts(devices),
        "data_patterns": texts(data_patterns),
        "collective_patterns": texts(collective_patterns),
    }
    with _guarded_errors(redact, (before, after)):
        earlier, later = (_result_of(run, progress=progress, **options) for run in (before, after))
    comparison = compare_results(earlier, later, items_per_step, redact)
    return comparison_with_views(replace(comparison, title=_one_line(title), ticket=_one_line(ticket)))
