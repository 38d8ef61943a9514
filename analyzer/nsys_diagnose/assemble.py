"""From a study to its `Diagnosis`."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nsys_diagnose import parallel
from nsys_diagnose._version import __version__
from nsys_diagnose.detail import Excerpt
from nsys_diagnose.fixes import Fix
from nsys_diagnose.job import Job
from nsys_diagnose.readers.inputs import Loaded
from nsys_diagnose.result import Diagnosis, Ranks
from nsys_diagnose.rules.registry import run_rules
from nsys_diagnose.selection import Selection
from nsys_diagnose.study import Study
from nsys_diagnose.summary import capture, gains, kernels, tables, verdict
from nsys_diagnose.summary.excerpts import detail, overviews, zooms
from nsys_diagnose.summary.ranks import ranks
from nsys_diagnose.summary.steps import steps
from nsys_diagnose.summary.utilisation import utilisation
from nsys_diagnose.summary.warnings import trace_warnings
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


def _straggler(job: Ranks | None) -> str | None:
    return job.straggler.device if job and job.straggler else None


def assemble(study: Study, loaded: Loaded, shifts: list[Shift], request: Request, progress: Progress) -> Diagnosis:
    progress("Predicting gains")

    def draw_overviews() -> list[Excerpt]:
        ranges.result()  # these two tasks take the most memory, so they do not run together
        return overviews(study, _straggler(across.result()))

    # Redacted names are numbered as they are first used, so only one thread gives the same numbers every time.
    with parallel.threads(1 if study.names.redact else parallel.MAX_ANALYSIS_THREADS) as pool:
        # Nearly every later task needs the replay or the kernels' names, which must not be made twice.
        replay, named = pool.submit(gains.replay_check, study), pool.submit(lambda: study.framework)
        ranges, across = pool.submit(tables.nvtx_ranges, study), pool.submit(ranks, study, shifts)
        replay_check, framework = replay.result(), named.result()
        asked = pool.submit(gains.what_if, study, request.fixes).result()
        whole_runs = pool.submit(draw_overviews)
        checks, found = run_rules(study, pool)
        ranking = pool.submit(gains.rank, study, found, request.job.gpu_hour_price)
        devices, phases = pool.submit(tables.devices, study), pool.submit(verdict.phases, study)
        step_times, transfers = pool.submit(steps, study), pool.submit(tables.transfers, study)
        ranked = ranking.result()
        progress("Summing up")
        evidence = pool.submit(zooms, study, ranked.findings)
        ladder, ladder_warnings = pool.submit(utilisation, study, request.job, ranked).result()
        excerpts = [*whole_runs.result(), *evidence.result()]
    diagnosis = Diagnosis(
        tool_version=__version__,
        title=request.title,
        ticket=request.ticket,
        inputs=tuple(
            replace(source, name=f"input {number}") if study.names.redact else source
            for number, source in enumerate(loaded.inputs, 1)
        ),
        options=request.options,
        framework=framework,
        verdict=verdict.verdict(study, request.selection),
        devices=devices.result(),
        steps=step_times.result(),
        phases=phases.result(),
        ranks=across.result(),
        findings=ranked.findings,
        checks=checks,
        plan=ranked.plan,
        not_worth_doing=ranked.not_worth_doing,
        what_if=asked,
        replay=replay_check,
        kernels=kernels.kernels(study),
        counter_coverage=kernels.coverage(study),
        roofline=kernels.roofline_of(study),
        utilisation=ladder,
        transfers=transfers.result(),
        nvtx_ranges=ranges.result(),
        capture=capture.capture(study, checks),
        warnings=(*trace_warnings(study), *loaded.warnings, *kernels.mismatch_warnings(study), *ladder_warnings),
    )
    object.__setattr__(diagnosis, "_detail", detail(study, excerpts))
    return diagnosis
