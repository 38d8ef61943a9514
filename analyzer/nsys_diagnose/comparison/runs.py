"""Compare two diagnoses."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from nsys_diagnose._version import __version__
from nsys_diagnose.comparison.noise import noise_of, ratio_margin
from nsys_diagnose.core import units
from nsys_diagnose.model.catalogue.kernel_names import short_names
from nsys_diagnose.model.causes import CAUSES, Cause
from nsys_diagnose.model.comparison import Change, ComparisonFields, FindingChange, Outcome, Prediction, RunSummary
from nsys_diagnose.model.redaction import Names
from nsys_diagnose.model.result import DiagnosisFields, Speedup

MIN_CHANGE = 0.02  # two runs of one program differ by up to this, which their steps' spread does not show
MAX_UNCHANGED = 0.05  # a larger difference that noise could explain is open, not absent
MIN_SHARED_KERNEL_TIME = 0.2  # runs that share less of their kernel time may be different programs
ADDRESSED_SHARE = 0.25  # a finding that lost this much of its cost was worked on
MAX_KERNELS = 200  # those that changed most


class _Run(NamedTuple):
    diagnosis: DiagnosisFields
    time_ns: float
    """Of a step, scaled to the earlier run's items; or of the window."""

    def scaled_ns(self, total_ns: float) -> int:
        """Scale a total over the window and all GPUs to one GPU and `time_ns`."""
        return round(total_ns * self.time_ns / max(sum(device.window_ns for device in self.diagnosis.devices), 1))

    @property
    def ledger_ns(self) -> dict[str, int]:
        devices = self.diagnosis.devices
        return {
            cause.value: self.scaled_ns(sum(device.ledger_ns.get(cause, 0) for device in devices)) for cause in Cause
        }

    @property
    def kernels_ns(self) -> Counter[str]:
        return Counter(
            {kernel.name: self.scaled_ns(kernel.total_ns) for kernel in self.diagnosis.kernels if kernel.count}
        )


def _why_not_comparable(before: DiagnosisFields, after: DiagnosisFields, by_items: bool) -> str | None:
    for name, run in (("earlier", before), ("later", after)):
        if not any(device.window_ns for device in run.devices):
            return f"the {name} run has no GPU work"
        if run.verdict.bottleneck == "inconclusive" and any(warning.code == "lost_events" for warning in run.warnings):
            return f"the {name} run lost many of its records"
    ranks = [{device.rank for device in run.devices} for run in (before, after)]
    if None not in ranks[0] | ranks[1] and (odd := sorted(ranks[0] ^ ranks[1], key=lambda rank: rank or 0)):
        return f"rank {odd[0]} is in only one of them"
    if len(before.devices) != len(after.devices):
        return f"one uses {units.count(len(before.devices), 'GPU')} and the other {len(after.devices)}"
    if (before.steps is None) != (after.steps is None):
        return f"only the {'earlier' if before.steps else 'later'} run has steps; give --step-marker"
    counts = [sum(device.kernel_count for device in run.devices) for run in (before, after)]
    if before.steps is None and by_items:
        return "items were given for a step, and neither has steps"
    if before.steps is None and counts[0] != counts[1]:
        return f"neither has steps, and their work may differ ({counts[0]:,} and {counts[1]:,} kernels)"
    return None


def _measured_speedup(before: _Run, after: _Run) -> tuple[Speedup, bool]:
    """The speed-up, and whether both runs have enough steps to give it a confidence interval."""
    ratio = before.time_ns / after.time_ns
    first, second = (noise_of(run.diagnosis.steps) if run.diagnosis.steps else None for run in (before, after))
    margin = ratio_margin(first, second) if first and second else 1.0
    speedup = Speedup(
        expected=round(ratio, 6), low=round(ratio / margin, 6), high=round(ratio * margin, 6), method="measured"
    )
    return speedup, bool(first and second)


def _redacted(*runs: DiagnosisFields) -> bool:
    return any("redact" in run.options for run in runs)


def _caveats(before: _Run, after: _Run, has_spread: bool) -> Iterator[str]:
    one, other = before.diagnosis, after.diagnosis
    for name, run in (("Before", one), ("After", other)):
        yield from (f"{name}: {warning.message}" for warning in run.warnings)
    if not has_spread:
        yield "Each run gives a single measurement, so there is no interval. Repeat the runs to see the noise."
    if {device.name for device in one.devices} != {device.name for device in other.devices}:
        yield "The runs used different models of GPU, so the change is not the program's alone."
    if one.options.get("window") != other.options.get("window"):
        yield "The two results were made with different windows."
    if one.steps and other.steps and one.steps.source != other.steps.source:
        yield "Steps come from NVTX in one run and from the kernels in the other: check that they mean the same."
    first_ns, second_ns = before.kernels_ns, after.kernels_ns
    shared = max(
        sum(times_ns[name] for name in first_ns & second_ns) / max(times_ns.total(), 1)
        for times_ns in (first_ns, second_ns)
    )
    if _redacted(one, other):
        yield "A saved result is redacted, so its kernels cannot be matched."
    elif shared < MIN_SHARED_KERNEL_TIME:
        yield "The runs share hardly any kernels: check that a step does the same work in both."


def _kernel_changes(before: _Run, after: _Run, names: Names) -> tuple[Change, ...]:
    if _redacted(before.diagnosis, after.diagnosis):
        return ()
    first_ns, second_ns = before.kernels_ns, after.kernels_ns
    shorts = short_names([*first_ns, *second_ns])
    ranked = sorted(shorts, key=lambda name: (-abs(first_ns[name] - second_ns[name]), -first_ns[name], name))
    return tuple(
        Change(name=names.of("kernel", shorts[name]), before_ns=first_ns[name], after_ns=second_ns[name])
        for name in ranked[:MAX_KERNELS]
    )


def _finding_changes(before: _Run, after: _Run) -> tuple[FindingChange, ...]:
    earlier, later = ({finding.id: finding for finding in run.diagnosis.findings} for run in (before, after))
    unchecked = {
        check.id for run in (before, after) for check in run.diagnosis.checks if check.status == "not_checkable"
    }

    def status(key: str) -> Literal["resolved", "remaining", "new", "not_checkable"]:
        if key in earlier and key in later:
            return "remaining"
        return "not_checkable" if key in unchecked else "resolved" if key in earlier else "new"

    return tuple(
        FindingChange(
            id=key,
            title=finding.title,
            status=status(key),
            before_ns=before.scaled_ns(earlier[key].cost_ns) if key in earlier else None,
            after_ns=after.scaled_ns(later[key].cost_ns) if key in later else None,
        )
        for key, finding in (earlier | {key: added for key, added in later.items() if key not in earlier}).items()
    )


def _prediction(before: DiagnosisFields, changes: tuple[FindingChange, ...]) -> Prediction | None:
    gains = {finding.id: finding.speedup for finding in before.findings if finding.speedup and finding.worth_fixing}
    saved_ns = {
        change.id: (change.before_ns or 0) - (change.after_ns or 0)
        for change in changes
        if change.id in gains and change.status != "not_checkable"
    }
    cost_ns = {change.id: change.before_ns or 0 for change in changes}
    addressed = [key for key in saved_ns if saved_ns[key] >= ADDRESSED_SHARE * cost_ns[key] > 0]
    if not addressed:
        return None
    # Gains never add, so several fixes have a prediction only if they are the first steps of the plan.
    keys = [max(addressed, key=saved_ns.__getitem__)]
    speedup = gains[keys[0]]
    for length, step in enumerate(before.plan, 1):
        planned = [planned_step.finding for planned_step in before.plan[:length]]
        if keys[0] in planned and set(planned) <= set(addressed):
            keys, speedup = planned, step.speedup
    removed = sum(saved_ns[key] for key in keys) / sum(cost_ns[key] for key in keys)
    return Prediction(findings=tuple(keys), speedup=speedup, removed_share=round(removed, 4))


def _outcome(speedup: Speedup, causes: tuple[Change, ...], basis: str) -> tuple[Outcome, str]:
    ratio, what = speedup.expected, {"step": "A step", "item": "Throughput", "window": "The run"}[basis]
    if speedup.low <= 1 <= speedup.high and max(ratio, 1 / ratio) > 1 + MAX_UNCHANGED:
        return (
            "inconclusive",
            f"The steps vary too much to tell: the mean gives {units.factor(ratio)}. Capture more steps.",
        )
    if speedup.low <= 1 <= speedup.high or max(ratio, 1 / ratio) < 1 + MIN_CHANGE:
        within = "" if ratio == 1 else f": {units.factor(ratio)} is within the noise"
        return "unchanged", f"{what} has not changed{within}."
    if ratio > 1:
        main = max(causes, key=lambda change: change.before_ns - change.after_ns)
        better = "higher" if basis == "item" else "faster"
        return "faster", f"{what} is {units.factor(ratio)} {better}, mostly by less {CAUSES[main.name].label}."
    main = max(causes, key=lambda change: change.after_ns - change.before_ns)
    worse = "lower" if basis == "item" else "slower"
    return "slower", f"{what} is {units.factor(1 / ratio)} {worse}, mostly by more {CAUSES[main.name].label}."


def _time_ns(run: DiagnosisFields) -> float:
    return (
        run.steps.mean_ns if run.steps else sum(device.window_ns for device in run.devices) / max(len(run.devices), 1)
    )


def _summary(run: _Run, items: float | None, names: Names) -> RunSummary:
    diagnosis = run.diagnosis
    return RunSummary(
        inputs=tuple(
            replace(source, name=names.of("input", source.name + source.sha256 * names.redact))
            for source in diagnosis.inputs
        ),
        options={} if names.redact else diagnosis.options,
        gpus=tuple(device.name or "unnamed GPU" for device in diagnosis.devices),
        bottleneck=diagnosis.verdict.bottleneck,
        step_count=diagnosis.steps.count if diagnosis.steps else None,
        time_ns=round(_time_ns(diagnosis)),
        items_per_step=items,
        ledger_ns=run.ledger_ns,
    )


def compare_results(
    earlier: DiagnosisFields,
    later: DiagnosisFields,
    items_per_step: tuple[float, float] | None = None,
    redact: bool = False,
) -> ComparisonFields:
    names, items = Names(redact), items_per_step or (1, 1)
    before, after = _Run(earlier, _time_ns(earlier)), _Run(later, _time_ns(later) * items[0] / items[1])
    reason = _why_not_comparable(earlier, later, items_per_step is not None)
    comparison = ComparisonFields(
        tool_version=__version__,
        title=None,
        ticket=None,
        outcome="not_comparable",
        summary=f"The runs are not comparable: {reason}.",
        speedup=None,
        basis="item" if items_per_step else "step" if earlier.steps and later.steps else "window",
        before=_summary(before, items_per_step and items[0], names),
        after=_summary(after, items_per_step and items[1], names),
        causes=(),
        kernels=(),
        findings=(),
        prediction=None,
        caveats=(),
    )
    if reason:
        return comparison
    first_ns, second_ns = before.ledger_ns, after.ledger_ns
    changes = [Change(name=cause, before_ns=first_ns[cause], after_ns=second_ns[cause]) for cause in first_ns]
    causes = tuple(
        sorted(
            (change for change in changes if change.before_ns or change.after_ns),
            key=lambda change: -abs(change.before_ns - change.after_ns),
        )
    )
    (speedup, has_spread), findings = _measured_speedup(before, after), _finding_changes(before, after)
    outcome, summary = _outcome(speedup, causes, comparison.basis)
    return replace(
        comparison,
        outcome=outcome,
        summary=summary,
        speedup=speedup,
        causes=causes,
        kernels=_kernel_changes(before, after, names),
        findings=findings,
        # Gains were predicted for the same work in a step: a larger batch spreads every cost, and fixes none.
        prediction=_prediction(earlier, findings)
        if outcome in ("faster", "unchanged") and items[0] == items[1]
        else None,
        caveats=tuple(_caveats(before, after, has_spread)),
    )
