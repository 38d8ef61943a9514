"""From a study to its `Diagnosis`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nsys_diagnose._version import __version__
from nsys_diagnose.fixes import Fix
from nsys_diagnose.job import Job
from nsys_diagnose.readers.inputs import Loaded
from nsys_diagnose.result import Diagnosis
from nsys_diagnose.rules.registry import run_rules
from nsys_diagnose.selection import Selection
from nsys_diagnose.study import Study
from nsys_diagnose.summary import capture, gains, kernels, tables, verdict
from nsys_diagnose.summary.detail import detail
from nsys_diagnose.summary.ranks import ranks
from nsys_diagnose.summary.steps import steps
from nsys_diagnose.summary.utilisation import utilisation
from nsys_diagnose.timeline.alignment import Shift

Progress = Callable[[str], object]


@dataclass(frozen=True)
class Request:
    selection: Selection
    fixes: tuple[Fix, ...]
    job: Job
    options: dict[str, str]
    """As they are to be recorded in the result."""
    title: str | None
    ticket: str | None


def assemble(study: Study, loaded: Loaded, shifts: list[Shift], request: Request, progress: Progress) -> Diagnosis:
    progress("Predicting gains")
    asked = gains.what_if(study, request.fixes)
    checks, found = run_rules(study)
    ranked = gains.rank(study, found, request.job.gpu_hour_price)
    progress("Summing up")
    ladder, ladder_warnings = utilisation(study, request.job, ranked)
    across = ranks(study, shifts)
    diagnosis = Diagnosis(
        tool_version=__version__,
        title=request.title,
        ticket=request.ticket,
        inputs=tuple(
            replace(source, name=f"input {number}") if study.names.redact else source
            for number, source in enumerate(loaded.inputs, 1)
        ),
        options=request.options,
        framework=study.framework,
        verdict=verdict.verdict(study, request.selection),
        devices=tables.devices(study),
        steps=steps(study),
        phases=verdict.phases(study),
        ranks=across,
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
    object.__setattr__(
        diagnosis,
        "_detail",
        detail(study, ranked.findings, across.straggler.device if across and across.straggler else None),
    )
    return diagnosis
