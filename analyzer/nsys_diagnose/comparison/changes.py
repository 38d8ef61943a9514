"""What changed, by cause, by kernel and by finding; which of it is noise; and what had been predicted."""

import math
import statistics
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from nsys_diagnose.catalogue.kernel_names import short_names
from nsys_diagnose.comparison.alignment import TRIMMED_STEPS, step_count, time_for_a_step_ns
from nsys_diagnose.comparison.pairing import Pair, is_redacted, with_replacements
from nsys_diagnose.comparison.workload import Workload, hiding_places
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.comparison import Change, FindingChange, Prediction, Trend
from nsys_diagnose.model.redaction import Names
from nsys_diagnose.model.result import DiagnosisFields, Finding

MIN_CHANGE = 0.02  # two runs of one program differ by up to this, which their steps' spread does not show
BATCHES = 10  # neighbouring steps are not independent, so the spread is taken between runs of them
# Student's t for a 95% interval, by degrees of freedom from 1.
_T = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23, 2.20, 2.18, 2.16, 2.14, 2.13, 2.12, 2.11, 2.10)

MIN_STEP_SHARE = MIN_CHANGE / 10  # of the longer step; it takes ten such changes to make one that can be measured
MIN_LAUNCHES = 3  # with fewer, none can be told to be the outlier
MAX_KERNELS = 200  # those that changed most

ADDRESSED_SHARE = 0.25  # a finding that lost this much of its cost was worked on
MOSTLY_GONE_SHARE = 0.75  # what is left is less than a change that would count as work on it
GONE_SHARE = 0.99
_ABOUT_GRIDS = ("small-grid", "partial-warps")


@dataclass(frozen=True)
class ScaledRun:
    """A run's times, in the unit that both runs are compared in."""

    diagnosis: DiagnosisFields
    other: DiagnosisFields
    """The run that it is compared with."""
    is_later: bool = False
    scale: float = 1.0
    """How many of its steps do the work of one step of the earlier run."""
    whole: bool = False
    """Whether the unit is the whole run, with what comes before and after the window."""

    @cached_property
    def _ledgers_ns(self) -> list[dict[str, int]]:
        devices = self.diagnosis.devices
        outside = [ledger for device in devices for ledger in (device.before_ns, device.after_ns)] if self.whole else []
        return [device.ledger_ns for device in devices] + outside

    @cached_property
    def _total_ns(self) -> int:
        return max(sum(sum(ledger.values()) for ledger in self._ledgers_ns), 1)

    @cached_property
    def time_ns(self) -> float:
        if self.whole:
            return self._total_ns / len(self.diagnosis.devices)
        run = self.diagnosis
        if run.steps is None:
            return Workload(run).window_ns / max(len(run.devices), 1) * self.scale
        if not (run.program and self.other.program and self.other.steps):
            return run.steps.mean_ns * self.scale  # a result of version 0.1 has only its main loop
        return time_for_a_step_ns(run, self.other if self.is_later else run, self.scale)

    @property
    def step_count(self) -> float:
        """Its main loop's steps, counted in steps of the earlier run."""
        return step_count(self.diagnosis) / self.scale

    def batch_means_ns(self, cause: str | None) -> list[float]:
        """The mean step, or one cause in it, for runs of steps. Empty with fewer than two steps.

        A periodic stall is a pattern, so each run holds whole periods. A kernel that the other run lacks is a change.
        """
        if (steps := self.diagnosis.steps) is None:
            return []
        known = {kernel.short_name for kernel in self.other.kernels}
        new = [slow.first for slow in steps.slow if slow.kernel and slow.kernel not in known and not slow.every]
        series = [own for own in steps.series if not any(0 <= first - own.first < own.count for first in new)]
        period = next((slow.every for slow in steps.slow if slow.every), 1) if len(series) == steps.count else 1
        period = period if len(series) >= 3 * period else 1
        size = max(len(series) // BATCHES // period, 1) * period
        return [
            sum(step.ledger_ns.get(cause, 0) if cause else sum(step.ledger_ns.values()) for step in batch)
            / sum(step.count for step in batch)
            for batch in (series[first : first + size] for first in range(0, len(series) - size + 1, size))
        ]

    def scaled_ns(self, total_ns: float) -> int:
        """Scale a total over all GPUs to one GPU and `time_ns`."""
        return round(total_ns * self.time_ns / self._total_ns)

    @cached_property
    def ledger_ns(self) -> dict[str, int]:
        return {
            cause.value: self.scaled_ns(sum(ledger.get(cause, 0) for ledger in self._ledgers_ns)) for cause in Cause
        }


def drift_alike(before: ScaledRun, after: ScaledRun) -> bool:
    """Whether both runs make the same steps, which get faster or slower in both, as a solver's do when it settles."""
    first, second = (run.diagnosis.steps and run.diagnosis.steps.drift for run in (before, after))
    if not (first and second) or abs(before.step_count - after.step_count) > TRIMMED_STEPS:
        return False
    return (first.late_ns > first.early_ns) == (second.late_ns > second.early_ns)


def margins(before: ScaledRun, after: ScaledRun, cause: str | None = None) -> tuple[float, float] | None:
    """What bounds the change in the step, or in one cause, with 95% confidence: as a time, and as a share of a step."""
    first_ns, second_ns = ([own * run.scale for own in run.batch_means_ns(cause)] for run in (before, after))
    if min(len(first_ns), len(second_ns)) < 2:
        return None
    samples = [(first_ns, before.time_ns), (second_ns, after.time_ns)]
    if drift_alike(before, after) and len(first_ns) == len(second_ns):  # so each step is held against its like
        ratio = 1 if cause else sum(second_ns) / sum(first_ns)
        samples = [([two - one * ratio for one, two in zip(first_ns, second_ns, strict=True)], after.time_ns)]
    as_times = [(statistics.variance(own) / len(own), len(own) - 1) for own, _ in samples]
    as_shares = [
        (variance / step_ns**2, freedom) for (variance, freedom), (_, step_ns) in zip(as_times, samples, strict=True)
    ]
    return _welch(as_times), _welch(as_shares)


def _welch(means: list[tuple[float, int]]) -> float:
    """The margin of a difference of means, each with its variance and its degrees of freedom."""
    if not (variance := sum(own for own, _ in means)):
        return 0.0
    freedom = variance**2 / sum(own**2 / degrees for own, degrees in means)
    return _T[min(max(int(freedom), 1), len(_T)) - 1] * math.sqrt(variance)


def _change(name: str, before_ns: int, after_ns: int, step_ns: float, noise_ns: float = 0) -> Change:
    least_ns = max(MIN_CHANGE * max(before_ns, after_ns), MIN_STEP_SHARE * step_ns, noise_ns)
    return Change(name=name, before_ns=before_ns, after_ns=after_ns, is_noise=abs(before_ns - after_ns) <= least_ns)


def _largest_first(change: Change) -> tuple[int, int, str]:
    return -abs(change.before_ns - change.after_ns), -change.before_ns, change.name


def cause_changes(before: ScaledRun, after: ScaledRun) -> tuple[Change, ...]:
    step_ns = max(before.time_ns, after.time_ns)
    changes = [
        _change(cause, before_ns, after.ledger_ns[cause], step_ns, (margins(before, after, cause) or (0,))[0])
        for cause, before_ns in before.ledger_ns.items()
        if before_ns or after.ledger_ns[cause]
    ]
    return tuple(sorted(changes, key=_largest_first))


def _kernel_change(name: str, pair: Pair, before: ScaledRun, after: ScaledRun) -> Change:
    """A change that one launch accounts for is noise: a kernel that has changed is slower or faster in every step."""
    step_ns = max(before.time_ns, after.time_ns)
    before_ns, after_ns = before.scaled_ns(pair.before.time_ns), after.scaled_ns(pair.after.time_ns)
    change = _change(name, before_ns, after_ns, step_ns)
    run, slow, fast = (after, pair.after, pair.before) if after_ns > before_ns else (before, pair.before, pair.after)
    if not (slow.longest_ns and fast.longest_ns) or min(slow.launches, step_count(run.diagnosis)) < MIN_LAUNCHES:
        return change
    outlier_ns = run.scaled_ns(max(slow.longest_ns - fast.longest_ns, 0))
    least_ns, most_ns = sorted((before_ns, after_ns))
    return replace(change, is_noise=_change(name, least_ns, max(most_ns - outlier_ns, least_ns), step_ns).is_noise)


def kernel_changes(before: ScaledRun, after: ScaledRun, names: Names) -> tuple[Change, ...]:
    pairs = with_replacements(before.diagnosis, after.diagnosis, (before.step_count, after.step_count))
    shorts = short_names(name for pair in pairs for name in (pair.name, pair.later_name) if name)
    changes = [(_kernel_change(shorts[pair.name], pair, before, after), pair) for pair in pairs]

    def shown(pair: Pair) -> str:
        sides = zip(filter(None, (pair.name, pair.later_name)), pair.others, strict=False)
        listed = (names.of("kernel", shorts[name]) + (f" and {more} more" if more else "") for name, more in sides)
        return " \N{RIGHTWARDS ARROW} ".join(listed)

    ranked = sorted(changes, key=lambda item: _largest_first(item[0]))[:MAX_KERNELS]
    return tuple(replace(change, name=shown(pair)) for change, pair in ranked)


def _unreported_ns(run: ScaledRun, finding: Finding, reported_ns: int) -> int | None:
    """The cost, in a run that does not report it, of a finding that costs `reported_ns` in the other."""
    check = next((check for check in run.diagnosis.checks if check.id == finding.id), None)
    if check is None:
        return None
    if check.status == "not_checkable":
        # A stall has gone if there is too little host code left to hide it.
        others = hiding_places(run.diagnosis, finding.cause) if finding.id == "data-stall" else ()
        most_ns = sum(run.ledger_ns[cause] for cause in (finding.cause, Cause.UNEXPLAINED, *others))
        return most_ns if others and most_ns <= (1 - MOSTLY_GONE_SHARE) * reported_ns else None
    return None if check.cost_ns is None else run.scaled_ns(check.cost_ns)


def _trend(before_ns: int, after_ns: int) -> Trend:
    if after_ns * (1 - ADDRESSED_SHARE) > before_ns:
        return "grown"
    removed = 1 - after_ns / before_ns if before_ns else 0
    if removed >= MOSTLY_GONE_SHARE:
        return "gone" if removed >= GONE_SHARE else "mostly_gone"
    return "reduced" if removed >= ADDRESSED_SHARE else "unchanged"


def _keeps_its_grids(finding: Finding, before: DiagnosisFields, after: DiagnosisFields) -> bool:
    """Whether the finding is about launch shapes, and the later run launches its kernels in the same ones."""
    operations = {instance.operation for instance in finding.instances}
    first, second = (
        {
            (own.short_name, shape.grid, shape.block)
            for own in run.kernels
            if own.short_name in operations
            for shape in own.shapes
        }
        for run in (before, after)
    )
    return finding.id in _ABOUT_GRIDS and bool(first) and first == second and not is_redacted(before, after)


def _finding_change(
    before: ScaledRun, after: ScaledRun, earlier: Finding | None, later: Finding | None
) -> FindingChange:
    finding = earlier or later
    assert finding
    before_ns = before.scaled_ns(earlier.cost_ns) if earlier else None
    after_ns = after.scaled_ns(later.cost_ns) if later else None
    unreported_ns = None
    if before_ns is None or after_ns is None:
        unreported_ns = _unreported_ns(before if before_ns is None else after, finding, before_ns or after_ns or 0)
    first_ns, second_ns = (unreported_ns if cost_ns is None else cost_ns for cost_ns in (before_ns, after_ns))
    trend = None if first_ns is None or second_ns is None else _trend(first_ns, second_ns)
    same_grids = bool(earlier) and _keeps_its_grids(finding, before.diagnosis, after.diagnosis)
    trend = "unchanged" if same_grids and trend in ("gone", "mostly_gone", "reduced") else trend
    status: Literal["resolved", "remaining", "new", "not_checkable"] = "remaining"
    if trend is None:
        status = "not_checkable"
    elif before_ns is None:
        status = "new"
    elif after_ns is None and trend in ("gone", "mostly_gone"):
        status = "resolved"
    return FindingChange(
        id=finding.id,
        title=finding.title,
        status=status,
        before_ns=before_ns,
        after_ns=after_ns,
        trend=trend,
        unreported_ns=unreported_ns,
        removed_share=round(1 - second_ns / first_ns, 4) if first_ns and second_ns is not None else None,
        same_grids=same_grids,
        later_title=later.title if later and later.title != finding.title else None,
    )


def finding_changes(before: ScaledRun, after: ScaledRun) -> tuple[FindingChange, ...]:
    earlier, later = ({finding.id: finding for finding in run.diagnosis.findings} for run in (before, after))
    # A loader's stall is one finding, whose id depends on whether the job has the CPUs to remove it.
    stalls = [[key for key, own in found.items() if own.cause == Cause.DATA_STALL] for found in (earlier, later)]
    if len(stalls[0]) == len(stalls[1]) == 1 and stalls[0][0] not in later and stalls[1][0] not in earlier:
        later[stalls[0][0]] = later.pop(stalls[1][0])
    return tuple(_finding_change(before, after, earlier.get(key), later.get(key)) for key in earlier | later)


def main_precision(run: DiagnosisFields) -> str | None:
    return run.program.precision.value.upper() if run.program and run.program.precision else None


def prediction(
    before: DiagnosisFields, after: DiagnosisFields, changes: tuple[FindingChange, ...], gain_ns: float
) -> Prediction | None:
    """`gain_ns` is the time that the step has lost in all."""
    gains = {finding.id: finding.speedup for finding in before.findings if finding.speedup and finding.worth_fixing}
    saved_ns = {
        change.id: (change.before_ns or 0) - (change.after_ns or change.unreported_ns or 0)
        for change in changes
        if change.id in gains and change.status != "not_checkable" and not change.same_grids
    }
    cost_ns = {change.id: change.before_ns or 0 for change in changes}
    # Narrower numbers shrink most costs by up to half, whether or not anyone worked on them.
    precisions = {main_precision(before), main_precision(after)} - {None}
    least_share = MOSTLY_GONE_SHARE if len(precisions) > 1 else ADDRESSED_SHARE
    addressed = [key for key in saved_ns if saved_ns[key] >= least_share * cost_ns[key] > 0]
    # A small cost that happened to shrink beside the real change is not what was worked on.
    if not addressed or sum(saved_ns[key] for key in addressed) < ADDRESSED_SHARE * gain_ns:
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
