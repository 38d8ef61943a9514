"""Compare two diagnoses."""

import math
from dataclasses import replace

from nsys_diagnose._version import __version__
from nsys_diagnose.comparison.alignment import is_one_loop
from nsys_diagnose.comparison.caveats import how_to_settle, run_caveats, work_caveats, work_in_words
from nsys_diagnose.comparison.changes import (
    MIN_CHANGE,
    ScaledRun,
    cause_changes,
    finding_changes,
    kernel_changes,
    margins,
    prediction,
)
from nsys_diagnose.comparison.costs import cost_changes
from nsys_diagnose.comparison.differences import differences
from nsys_diagnose.comparison.identity import why_another_program
from nsys_diagnose.comparison.items import batches_of
from nsys_diagnose.comparison.pairing import is_redacted
from nsys_diagnose.comparison.work import (
    does_the_whole_loop,
    have_work_in_common,
    keeps_a_measure,
    shows_nothing_alike,
    weigh_work,
)
from nsys_diagnose.core import units
from nsys_diagnose.model.causes import CAUSES, Cause
from nsys_diagnose.model.comparison import Change, ComparisonFields, Outcome, RunSummary, Work
from nsys_diagnose.model.redaction import Names
from nsys_diagnose.model.result import DataWarning, DiagnosisFields
from nsys_diagnose.model.speedup import Speedup

MAX_UNCHANGED = 0.05  # a larger difference that noise could explain is open, not absent
ENOUGH_STEPS = 100  # with as many, more of them do not settle what these have not
_IF_THE_SAME = "If a step does the same work in both, give --items-per-step 1 1"
_BY_BATCH = "The traces show different batches, so an item is one sample of a batch. --items-per-step overrides that."
# By the basis of the comparison: what is faster or slower, and what has not changed.
_SUBJECTS = {
    "step": ("A step", "Step time"),
    "item": ("Throughput", "Throughput"),
    "workload": ("The workload", "The workload's time"),
    "window": ("The run", "Run time"),
    "work": ("The same work", "The time for the same work"),
}


def _by_code(code: str) -> DataWarning:
    message = f"Its report has the warning {code}, whose text is withheld because it can hold names."
    return DataWarning(code=code, message=message)


def without_sentences(run: DiagnosisFields) -> DiagnosisFields:
    """The run without the sentences that a comparison quotes, since nobody can tell which of their words are names.

    Kernels and ranges keep their names, for matching. Those reach a comparison only through `Names`.
    """
    rule_names = {check.id: check.name for check in run.checks}
    codes = dict.fromkeys(warning.code for warning in run.warnings)
    return replace(
        run,
        # Also in a redacted run, or the same finding would seem to have other advice in the other run.
        findings=tuple(replace(finding, title=rule_names.get(finding.id, finding.id)) for finding in run.findings),
        warnings=run.warnings if is_redacted(run) else tuple(map(_by_code, codes)),
    )


def _why_not_comparable(before: DiagnosisFields, after: DiagnosisFields, by_items: bool) -> str | None:
    for name, run in (("earlier", before), ("later", after)):
        if not any(device.window_ns for device in run.devices):
            return f"the {name} run has no GPU work"
        if run.verdict.bottleneck == "inconclusive" and any(warning.code == "lost_events" for warning in run.warnings):
            return f"the {name} run lost many of its records"
    if (before.sampling or after.sampling) and not (before.steps and after.steps):
        return "a run was saved from a sample, whose length says nothing without steps; diagnose its trace again"
    ranks = [{device.rank for device in run.devices} for run in (before, after)]
    if None not in ranks[0] | ranks[1] and (odd := sorted(ranks[0] ^ ranks[1], key=lambda rank: rank or 0)):
        return f"rank {odd[0]} is in only one of them"
    if len(before.devices) != len(after.devices):
        return f"one uses {units.count(len(before.devices), 'GPU')} and the other {len(after.devices)}"
    if not by_items and (unlike := why_another_program(before, after)):
        return unlike
    if (before.steps is None) != (after.steps is None):
        looping, single = (before, after) if before.steps else (after, before)
        if by_items or not does_the_whole_loop(looping, single):
            return f"only the {'earlier' if before.steps else 'later'} run has steps; give --step-marker"
    elif before.steps is None and by_items:
        return "items were given for a step, and neither has steps"
    elif before.steps is None and not have_work_in_common(before, after):
        counts = [sum(device.kernel_count for device in run.devices) for run in (before, after)]
        return f"neither has steps, and they share no work ({counts[0]:,} and {counts[1]:,} kernels)"
    return None


def _hangs_on(work: Work, speedup: float) -> bool:
    """Whether the later run is faster if the work is the same and slower if it is not, or the reverse."""
    low, high = sorted((speedup, speedup * work.ratio))
    return low < 1 / (1 + MIN_CHANGE) and high > 1 + MIN_CHANGE


def _measured_speedup(before: ScaledRun, after: ScaledRun) -> tuple[Speedup, bool]:
    """The speed-up, and whether both runs have enough steps to give it a confidence interval."""
    ratio = before.time_ns / after.time_ns
    spread = margins(before, after)
    factor = math.exp(spread[1]) if spread else 1.0
    low, high = round(ratio / factor, 6), round(ratio * factor, 6)
    return Speedup(expected=round(ratio, 6), low=low, high=high, method="measured"), spread is not None


def _how_to_tell(before: DiagnosisFields, after: DiagnosisFields) -> str:
    steps = [run.steps for run in (before, after) if run.steps]
    if any(own.drift for own in steps):
        return "They drift within a run, so compare the same steps of both."
    if min(own.count for own in steps) < ENOUGH_STEPS:
        return "Capture more steps."
    return "They vary in long stretches: see the slow steps of each report, or repeat the runs."


def _outcome(
    speedup: Speedup, causes: tuple[Change, ...], basis: str, runs: tuple[ScaledRun, ScaledRun]
) -> tuple[Outcome, str]:
    ratio, (what, figure) = speedup.expected, _SUBJECTS[basis]
    is_noise = speedup.low <= 1 <= speedup.high
    if is_noise and max(ratio, 1 / ratio) > 1 + MAX_UNCHANGED:
        mean, remedy = units.factor(ratio), _how_to_tell(*(run.diagnosis for run in runs))
        return "inconclusive", f"The steps vary too much to tell: the mean gives {mean}. {remedy}"
    if is_noise or max(ratio, 1 / ratio) < 1 + MIN_CHANGE:
        within = "" if ratio == 1 else f": {units.factor(ratio)} is within the noise"
        return "unchanged", f"{figure} has not changed{within}."
    if ratio > 1:
        main = max(causes, key=lambda change: change.before_ns - change.after_ns)
        better = "higher" if basis == "item" else "faster"
        return "faster", f"{what} is {units.factor(ratio)} {better}, mostly by less {CAUSES[main.name].label}."
    main = max(causes, key=lambda change: change.after_ns - change.before_ns)
    worse = "lower" if basis == "item" else "slower"
    return "slower", f"{what} is {units.factor(1 / ratio)} {worse}, mostly by more {CAUSES[main.name].label}."


def _summary(run: ScaledRun, items: float | None, names: Names) -> RunSummary:
    diagnosis = run.diagnosis
    return RunSummary(
        inputs=tuple(
            replace(source, name=names.of("input", source.name + source.sha256 if names.redact else source.name))
            for source in diagnosis.inputs
        ),
        options={} if names.redact else diagnosis.options,
        gpus=tuple(device.name or "unnamed GPU" for device in diagnosis.devices),
        bottleneck=diagnosis.verdict.bottleneck,
        step_count=diagnosis.steps.count if diagnosis.steps else None,
        time_ns=round(run.time_ns / run.scale),
        items_per_step=items,
        ledger_ns=run.ledger_ns,
    )


def compare_results(
    earlier: DiagnosisFields,
    later: DiagnosisFields,
    items_per_step: tuple[float, float] | None = None,
    redact: bool = False,
) -> ComparisonFields:
    if redact:
        earlier, later = without_sentences(earlier), without_sentences(later)
    names, has_steps = Names(redact), bool(earlier.steps and later.steps)
    batches = None if items_per_step else batches_of(earlier, later)
    reason = _why_not_comparable(earlier, later, items_per_step is not None)
    items_per_step = items_per_step or (None if reason else batches)
    whole = not reason and (earlier.steps is None) != (later.steps is None)
    work = None if reason or items_per_step or whole else weigh_work(earlier, later)
    if work and work.status == "different":
        reason = work_in_words(work, has_steps) + (f". {how_to_settle(work)}" if has_steps else "")
    elif work and work.status != "matched" and shows_nothing_alike(earlier, later):
        reason = f"their steps share no kernels, and differ greatly in their launches. {_IF_THE_SAME}"
    items = items_per_step or (1, work.ratio if work and work.status == "matched" else 1)
    before, after = ScaledRun(earlier, later, whole=whole), ScaledRun(later, earlier, True, items[0] / items[1], whole)
    is_open = work and work.status == "doubtful" and not reason and not keeps_a_measure(earlier, later)
    if work and is_open and _hangs_on(work, before.time_ns / after.time_ns):
        settle = f". {how_to_settle(work)}" if has_steps else ""
        reason = f"{work_in_words(work, has_steps)}, and which run is faster depends on that{settle}"
    comparison = ComparisonFields(
        tool_version=__version__,
        title=None,
        ticket=None,
        outcome="not_comparable",
        summary=f"The runs are not comparable: {reason}.",
        speedup=None,
        basis="item" if items_per_step else "step" if has_steps else "window",
        before=_summary(before, items_per_step and items[0], names),
        after=_summary(after, items_per_step and items[1], names),
        causes=(),
        kernels=(),
        findings=(),
        prediction=None,
        caveats=(),
        work=work,
        differences=tuple(differences(before, after)),
        costs=(),
    )
    if reason:
        return comparison
    causes, findings = cause_changes(before, after), () if whole else finding_changes(before, after)
    speedup, has_spread = _measured_speedup(before, after)
    subject = (
        "workload"
        if comparison.basis == "step" and not (is_one_loop(earlier) and is_one_loop(later))
        else comparison.basis
    )
    is_matched = work is not None and work.status == "matched"
    outcome, summary = _outcome(speedup, causes, "work" if is_matched else subject, (before, after))
    if outcome == "unchanged" and all(any(own.id == "paced-loop" for own in run.findings) for run in (earlier, later)):
        compute = " to ".join(units.duration(run.ledger_ns[Cause.COMPUTE]) for run in (before, after))
        summary += (
            f" Something outside paces both runs, so faster work only adds slack: a step's compute went from {compute}."
        )
    # Gains were predicted for the same work in a step: a larger batch spreads every cost, and fixes none.
    is_predicted = outcome in ("faster", "unchanged") and (items[0] == items[1] or (is_matched and items[1] < 1))
    return replace(
        comparison,
        outcome=outcome,
        summary=summary,
        speedup=speedup,
        costs=tuple(cost_changes(earlier, later, comparison.before, speedup)),
        causes=causes,
        kernels=() if whole else kernel_changes(before, after, names),
        findings=findings,
        prediction=prediction(earlier, later, findings, before.time_ns - after.time_ns) if is_predicted else None,
        caveats=(*[_BY_BATCH] * bool(batches), *work_caveats(work, has_steps), *run_caveats(before, after, has_spread)),
    )
