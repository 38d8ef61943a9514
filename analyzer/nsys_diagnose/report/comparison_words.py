"""Wording for the views of a comparison."""

from collections.abc import Iterable

from nsys_diagnose.core import units
from nsys_diagnose.model.comparison import Change, ComparisonFields, FindingChange
from nsys_diagnose.model.speedup import BOUNDING_METHODS, Speedup
from nsys_diagnose.report.decision_words import UNITS, readable_steps
from nsys_diagnose.report.finding_words import gain, gain_in_full, gain_range


def difference(change: Change) -> str:
    time_ns = change.after_ns - change.before_ns
    return ("+" if time_ns > 0 else "\N{MINUS SIGN}") + units.duration(abs(time_ns)) if time_ns else "none"


def notable(changes: Iterable[Change]) -> list[Change]:
    return [change for change in changes if not change.is_noise]


def finding_status(change: FindingChange) -> str:
    if change.trend is None:
        return change.status.replace("_", " ")
    if change.status == "new":
        return "new" if change.trend == "grown" else "newly reported, but no larger"
    if change.same_grids and change.trend == "unchanged":
        return "remaining: the grids have not changed"
    removed = f"{units.percent(change.removed_share or 0)} of its cost has gone"
    if change.status == "resolved":
        return "resolved" if change.trend == "gone" else f"resolved: {removed}"
    text = {"unchanged": "remaining", "grown": "worse", "reduced": f"reduced: {removed}"}.get(
        change.trend, f"mostly fixed: {removed}"
    )
    return text if change.after_ns is not None else f"{text}, and now under the threshold"


def finding_title(change: FindingChange) -> str:
    return f"{change.title} (now: {change.later_title})" if change.later_title else change.title


def finding_costs(change: FindingChange) -> list[tuple[int | None, str]]:
    """Before and after, each with its text."""
    costs_ns = [change.unreported_ns if cost_ns is None else cost_ns for cost_ns in (change.before_ns, change.after_ns)]
    return [
        (cost_ns, "not known" if cost_ns is None else units.duration(cost_ns) if cost_ns else "none")
        for cost_ns in costs_ns
    ]


def basis(comparison: ComparisonFields) -> str:
    """What the times of causes, kernels and findings are for."""
    if not comparison.speedup:
        return ""
    if comparison.basis == "step":
        matched = comparison.work and comparison.work.status == "matched"
        return "for the work of an earlier step" if matched else "for one step"
    return "for the same items" if comparison.basis == "item" else "for the analysed window"


def _held(predicted: Speedup, measured: Speedup) -> str:
    if measured.low > predicted.high:
        return "The gain is more than was predicted."
    if predicted.method in BOUNDING_METHODS:
        return "The gain is within that bound."
    return "The gain falls short of the prediction." if measured.high < predicted.low else "The prediction held."


def outcome_lines(comparison: ComparisonFields) -> list[str]:
    """What was measured, and what had been predicted."""
    if (speedup := comparison.speedup) is None:
        return []
    before, after = (
        f"{units.figure(run.items_per_step / run.time_ns * units.SECOND)} items/s"
        if run.items_per_step
        else units.duration(run.time_ns)
        for run in (comparison.before, comparison.after)
    )
    if (work := comparison.work) and work.status == "matched":
        after = f"{units.duration(comparison.after.time_ns / work.ratio)} for the same work"
    interval = f" (95% interval {gain_range(speedup)})" if speedup.low < speedup.high else ""
    lines = [f"From {before} to {after}: {gain(speedup)}{interval}."]
    for cost in comparison.costs:
        count, unit = readable_steps(min(cost.before, cost.after)) if cost.unit == "step" else (1, UNITS[cost.unit])
        was, now = (units.money(amount * count, cost.currency) for amount in (cost.before, cost.after))
        lines.append(f"The cost of {unit} goes from {was} to {now}.")
    if prediction := comparison.prediction:
        titles = " and ".join(
            f"\u201c{finding.title}\u201d" for finding in comparison.findings if finding.id in prediction.findings
        )
        removed = units.percent(prediction.removed_share)
        lines.append(
            f"For {titles}, {gain_in_full(prediction.speedup)} had been predicted; {removed} of that cost has gone."
        )
        lines[-1] += f" {_held(prediction.speedup, speedup)}"
    return lines
