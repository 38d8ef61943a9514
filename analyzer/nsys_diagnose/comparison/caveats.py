"""What a comparison says of the work in a step, and what else its reader should know."""

from collections.abc import Iterator

from nsys_diagnose.comparison.alignment import is_one_loop
from nsys_diagnose.comparison.changes import (
    ScaledRun,
)
from nsys_diagnose.comparison.items import steps_are_tokens
from nsys_diagnose.comparison.pairing import has_opaque_graphs, is_redacted, shared_kernels, time_shares
from nsys_diagnose.comparison.workload import Workload
from nsys_diagnose.core import units
from nsys_diagnose.model.comparison import Work

MIN_COMPARED_SHARE = 0.8  # of the workload; with less, the rest could undo the change in the step
MIN_SHARED_KERNEL_TIME = 0.2  # runs that share less of their kernel time may be different programs
MAX_BATCH_RATIO = 256  # between two runs of one program


def _times(ratio: float) -> str:
    return f"{units.figure(ratio)}\N{MULTIPLICATION SIGN}" if ratio >= 1 else f"1/{units.figure(1 / ratio)}"


def work_in_words(work: Work, has_steps: bool) -> str:
    evidence = ", ".join(f"{measure.name} {_times(measure.ratio)}" for measure in work.measures)
    verb, amount = "may hold" if work.status == "doubtful" else "holds", _times(work.ratio)
    subject, other = ("a later step", "an earlier one") if has_steps else ("the later run", "the earlier")
    return f"{subject} {verb} {amount}{'' if work.ratio >= 1 else ' of'} the work of {other} ({evidence})"


def how_to_settle(work: Work) -> str:
    # A ratio of threads is no number of items unless it could be one of batches.
    times = max(work.ratio, 1 / work.ratio)
    is_batch_ratio = round(times, 3) % 1 == 0 and times <= MAX_BATCH_RATIO
    items = " ".join(f"{max(value, 1):.4g}" for value in (1 / work.ratio, work.ratio))
    example = f"as in --items-per-step {items}" if is_batch_ratio or len(work.measures) > 1 else "with --items-per-step"
    return f"Give the items in a step of each run, {example}, to compare throughput"


def work_caveats(work: Work | None, has_steps: bool) -> Iterator[str]:
    if work and work.status == "matched":
        yield (
            f"The steps were matched: {work_in_words(work, has_steps)}, so all times are for the work of an earlier "
            "step. If that ratio is wrong, --items-per-step sets it."
        )
    elif work and work.status == "doubtful":
        settle = f" {how_to_settle(work)}." if has_steps else ""
        yield f"The work was taken to be the same, but {work_in_words(work, has_steps)}.{settle}"


def run_caveats(before: ScaledRun, after: ScaledRun, has_spread: bool) -> Iterator[str]:
    one, other = before.diagnosis, after.diagnosis
    shared = [warning for warning in one.warnings if warning in other.warnings]
    for name, run in (("Before", one), ("After", other)):
        yield from (f"{name}: {warning.message}" for warning in run.warnings if warning not in shared)
    yield from (f"Both: {warning.message}" for warning in shared)
    if not has_spread:
        yield "Each run gives a single measurement, so there is no interval. Repeat the runs to see the noise."
    if len({run.capture.profiler_options for run in (one, other)} - {None}) > 1:
        yield "The runs were profiled with different options, and each option slows the host."
    if {device.name for device in one.devices} != {device.name for device in other.devices}:
        yield "The runs used different models of GPU, so the change is not the program's alone."
    if one.options.get("window") != other.options.get("window"):
        yield "The two results were made with different windows."
    if one.steps and other.steps and one.steps.source != other.steps.source and after.scale == 1:
        yield "Steps come from ranges in one run and from the kernels in the other: check that they mean the same."
    for name, run in (("earlier", one), ("later", other)):
        workload = Workload(run)
        if run.steps and workload.segments and not before.whole and not (one.program and other.program):
            share = workload.main_step_count * run.steps.mean_ns / workload.time_ns
            if share < MIN_COMPARED_SHARE:
                yield f"The compared loop is only {units.percent(share)} of the {name} run's workload."
    if one.steps and other.steps and one.program and other.program and not (is_one_loop(one) and is_one_loop(other)):
        steps = " to ".join(
            units.duration(run.mean_ns * scale) for run, scale in ((one.steps, 1), (other.steps, after.scale))
        )
        yield (
            "Times are for a step of the main loop with its share of the other loops, passes and pauses, at the "
            f"earlier run's numbers of steps. The main loop's own step went from {steps}."
        )
    if steps_are_tokens(one, other) and not (one.generation and other.generation):
        yield "One run generates tokens. The other makes as many steps at the same batch, so those count as tokens."
    if before.whole:
        yield "Only one run has steps, and both do the same work, so whole runs are compared, start-up included."
    if is_redacted(one, other):
        yield "A result is redacted, so its kernels cannot be matched."
    elif max(time_shares(shared_kernels(one, other), one, other)) < MIN_SHARED_KERNEL_TIME:
        hidden = has_opaque_graphs(one) or has_opaque_graphs(other)
        why = "Kernels inside graphs cannot be matched" if hidden else "The runs share hardly any kernels"
        yield f"{why}: check that {'a step does' if one.steps else 'they do'} the same work in both."
    elif not all(any(kernel.threads for kernel in run.kernels) for run in (one, other)):
        yield "A result has no grid sizes, so a larger batch could pass for slower kernels."
