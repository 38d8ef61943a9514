"""`diagnose`: from input files to a `Diagnosis`."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from nsys_diagnose._version import __version__
from nsys_diagnose.errors import InputError
from nsys_diagnose.fixes import Fix, parse_fix
from nsys_diagnose.job import Job
from nsys_diagnose.readers.inputs import Loaded, load
from nsys_diagnose.readers.nsys import read_trace
from nsys_diagnose.readers.parquet_folder import ParquetFolder
from nsys_diagnose.result import Diagnosis
from nsys_diagnose.rules.registry import run_rules
from nsys_diagnose.selection import Selection, parse_selection
from nsys_diagnose.study import Study
from nsys_diagnose.summary import capture, gains, kernels, tables, verdict
from nsys_diagnose.summary.detail import detail
from nsys_diagnose.summary.steps import steps
from nsys_diagnose.summary.utilisation import utilisation
from nsys_diagnose.timeline.build import build_timeline
from nsys_diagnose.timeline.windows import choose_scopes


def _texts(values: str | int | Iterable[str | int]) -> tuple[str, ...]:
    return (str(values),) if isinstance(values, str | int) else tuple(map(str, values))


def diagnose(
    *inputs: str | os.PathLike[str],
    window: str = "auto",
    step_marker: str | None = None,
    devices: str | int | Iterable[str | int] = (),
    what_if: str | Iterable[str] = (),
    job: Job | None = None,
    progress: Callable[[str], object] = lambda stage: None,
) -> Diagnosis:
    """Diagnose an Nsight Systems export, Nsight Compute files, or both. The options are those of the command.

    `progress` is called with a few words as each stage begins.
    Raises `InputError` for a file that cannot be used, and `OptionError` for an option that cannot.
    """
    selection = parse_selection(window, step_marker, _texts(devices))
    fixes = tuple(map(parse_fix, _texts(what_if)))
    if not inputs:
        raise InputError("there is no input; give an Nsight Systems export, an Nsight Compute file, or both")
    job = job or Job()
    options = {
        "window": "" if window == "auto" else window,
        "step-marker": step_marker,
        "device": ",".join(selection.devices),
        "what-if": " ".join(map(str, fixes)),
        **job._options(),
    }
    with ExitStack() as scratch:
        progress("Reading the inputs")
        loaded = load(map(Path, inputs), scratch)
        if len(loaded.traces) > 1:
            raise InputError("there are several traces; give one")
        progress("Explaining idle time")
        timeline = build_timeline(loaded.traces.pop() if loaded.traces else read_trace(ParquetFolder(None)))
        progress("Finding steps")
        study = Study(timeline, choose_scopes(timeline, selection), loaded.profiles)
        return _diagnosis(
            study, loaded, selection, fixes, job, {name: value for name, value in options.items() if value}, progress
        )


def _diagnosis(
    study: Study,
    loaded: Loaded,
    selection: Selection,
    fixes: tuple[Fix, ...],
    job: Job,
    options: dict[str, str],
    progress: Callable[[str], object],
) -> Diagnosis:
    progress("Predicting gains")
    asked = gains.what_if(study, fixes)
    checks, found = run_rules(study)
    ranked = gains.rank(study, found, job.gpu_hour_price)
    progress("Summing up")
    ladder, ladder_warnings = utilisation(study, job, ranked)
    diagnosis = Diagnosis(
        tool_version=__version__,
        inputs=tuple(loaded.inputs),
        options=options,
        framework=study.framework,
        verdict=verdict.verdict(study, selection),
        devices=tables.devices(study),
        steps=steps(study),
        phases=verdict.phases(study),
        findings=ranked.findings,
        checks=checks,
        plan=ranked.plan,
        not_worth_doing=ranked.not_worth_doing,
        what_if=asked,
        replay=gains.replay_check(study),
        kernels=kernels.kernels(study),
        counter_coverage=kernels.coverage(study),
        roofline=kernels.roofline_of(study),
        utilisation=ladder,
        transfers=tables.transfers(study),
        nvtx_ranges=tables.nvtx_ranges(study),
        capture=capture.capture(study, checks),
        warnings=(*capture.warnings(study), *loaded.warnings, *kernels.mismatch_warnings(study), *ladder_warnings),
    )
    object.__setattr__(diagnosis, "_detail", detail(study, ranked.findings))
    return diagnosis
