"""`diagnose`: from input files to a `Diagnosis`."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from nsys_diagnose._version import __version__
from nsys_diagnose.errors import InputError
from nsys_diagnose.fixes import parse_fix
from nsys_diagnose.readers.inputs import kind_of, sha256_of, shown_name
from nsys_diagnose.readers.nsys import read_trace
from nsys_diagnose.result import Diagnosis, Input
from nsys_diagnose.rules.registry import run_rules
from nsys_diagnose.selection import parse_selection
from nsys_diagnose.study import Study
from nsys_diagnose.summary import capture, gains, tables, verdict
from nsys_diagnose.summary.detail import detail
from nsys_diagnose.summary.steps import steps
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
    progress: Callable[[str], object] = lambda stage: None,
) -> Diagnosis:
    """Diagnose an Nsight Systems export. The options are those of the command.

    `progress` is called with a few words as each stage begins.
    Raises `InputError` for a file that cannot be used, and `OptionError` for an option that cannot.
    """
    selection = parse_selection(window, step_marker, _texts(devices))
    fixes = tuple(map(parse_fix, _texts(what_if)))
    if len(inputs) != 1:
        raise InputError("give exactly one Nsight Systems export")
    path = Path(inputs[0])
    progress("Reading the trace")
    try:
        source = Input(
            name=shown_name(path), kind=kind_of(path), size_bytes=path.stat().st_size, sha256=sha256_of(path)
        )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error
    trace = read_trace(path)
    progress("Explaining idle time")
    timeline = build_timeline(trace)
    del trace
    progress("Finding steps")
    study = Study(timeline, choose_scopes(timeline, selection))
    progress("Predicting gains")
    asked = gains.what_if(study, fixes)
    checks, found = run_rules(study)
    ranked = gains.rank(study, found)
    progress("Summing up")
    options = {
        "window": "" if window == "auto" else window,
        "step-marker": step_marker,
        "device": ",".join(selection.devices),
        "what-if": " ".join(map(str, fixes)),
    }
    diagnosis = Diagnosis(
        tool_version=__version__,
        inputs=(source,),
        options={name: value for name, value in options.items() if value},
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
        kernels=tables.kernels(study),
        transfers=tables.transfers(study),
        nvtx_ranges=tables.nvtx_ranges(study),
        capture=capture.capture(study, checks),
        warnings=capture.warnings(study),
    )
    object.__setattr__(diagnosis, "_detail", detail(study, ranked.findings))
    return diagnosis
