"""Wording of projections, of the decision and of costs."""

from typing import NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.model.decision import BeforeAndAfter, Decision, Option, WorkCost
from nsys_diagnose.model.result import DiagnosisFields, WhatIf
from nsys_diagnose.model.speedup import BOUNDING_METHODS
from nsys_diagnose.report import finding_words, plan_words

MIN_READABLE_SUM = 0.01
_STEPS = ((1, "a step"), (10**3, "a thousand steps"), (10**6, "a million steps"))
NOTE = (
    "The host and its loader stay as recorded. A loader that keeps up now is taken to keep up then, unless the trace "
    "shows its pace. A GPU on top of the plan is set against the fixed job on today's GPU. Below its break-even price, "
    "it does the work for less."
)
UNITS = {
    "step": "a step",
    "million_tokens": "a million tokens",
    "million_samples": "a million samples",
    "million_items": "a million items",
    "window": "the analysed window",
    "run": "the run",
}


def long_duration(time_ns: float) -> str:
    for name, size_ns in (("days", 24 * units.HOUR), ("hours", units.HOUR), ("minutes", 60 * units.SECOND)):
        if time_ns >= 2 * size_ns:
            return f"{units.figure(time_ns / size_ns)} {name}"
    return units.duration(time_ns)


def readable_steps(step_cost: float) -> tuple[int, str]:
    """How many steps make a sum that can be read."""
    return next((own for own in _STEPS if own[0] * step_cost >= MIN_READABLE_SUM), _STEPS[-1])


def _steps(cost: WorkCost | None) -> tuple[int, str]:
    return readable_steps(cost.per_step.after_plan if cost and cost.per_step else 1)


def priced_units(cost: WorkCost) -> dict[str, BeforeAndAfter]:
    tokens = "a million output tokens" if cost.tokens_source == "trace" else UNITS["million_tokens"]
    (count, steps), step = _steps(cost), cost.per_step
    amounts = {
        steps: step and BeforeAndAfter(now=step.now * count, after_plan=step.after_plan * count),
        tokens: cost.per_million_tokens,
        UNITS["million_samples"]: cost.per_million_samples,
        UNITS["run"]: cost.per_run,
    }
    return {name: amount for name, amount in amounts.items() if amount}


def cost_in_a_line(diagnosis: DiagnosisFields) -> str:
    """Empty unless a price or the run's length was given."""
    cost, run_ns = diagnosis.cost, diagnosis.decision.run_ns if diagnosis.decision else None
    amounts = priced_units(cost) if cost else {}

    def listed(when: str) -> str:
        parts = [
            f"{units.money(getattr(own, when), cost.currency if cost else None)} for {name}"
            for name, own in amounts.items()
        ]
        return ", ".join([*parts, *([f"{long_duration(getattr(run_ns, when))} in all"] if run_ns else [])])

    if not (amounts or run_ns):
        return ""
    rough = "roughly " * any(step.speedup.method in BOUNDING_METHODS for step in diagnosis.plan)
    count = len(diagnosis.devices)
    part = f", for {count:,} of the job's {cost.job_gpu_count:,} GPUs" if cost and cost.job_gpu_count > count else ""
    return f"Now{part}: {listed('now')}." + f" After the plan: {rough}{listed('after_plan')}." * bool(diagnosis.plan)


def first_lines(diagnosis: DiagnosisFields) -> list[str]:
    return list(filter(None, [diagnosis.decision.summary if diagnosis.decision else "", cost_in_a_line(diagnosis)]))


def _known(share: float | None) -> str:
    if share is None:
        return ""
    if not share:
        return "These rest on no kernel's FLOPs or bytes, only on its family and its grid where the trace shows them."
    return f"Shapes or counters cover {units.percent(share)} of the kernels' time."


def what_if_notes(what_if: WhatIf) -> list[str]:
    efficiency = what_if.scaling_efficiency
    scales = f"It scales at {units.percent(min(efficiency, 1))}." if efficiency else ""
    unaffected = (f"Nothing in the window is affected by {change}." for change in what_if.without_effect)
    return list(filter(None, [*unaffected, scales, *what_if.notes, _known(what_if.known_share)]))


class Row(NamedTuple):
    name: str
    gain: str
    limit: str
    cost: str
    wins: bool


def _cost(diagnosis: DiagnosisFields, option: Option) -> str:
    currency = diagnosis.cost.currency if diagnosis.cost else None
    if option.unit_cost:
        is_step = diagnosis.decision and diagnosis.decision.unit == "step"
        return units.money(option.unit_cost * (_steps(diagnosis.cost)[0] if is_step else 1), currency)
    if option.break_even_price:
        return f"even at {units.money(option.break_even_price, currency)} an hour"
    return f"even at {units.factor(option.break_even_ratio)} the price" if option.break_even_ratio else ""


def _name(option: Option) -> str:
    return option.label + ", on top of the plan" * option.after_plan


def rows(diagnosis: DiagnosisFields, decision: Decision) -> list[Row]:
    def gain(option: Option) -> str:
        if option.kind == "fix" and diagnosis.plan:
            return plan_words.rows(diagnosis)[-1].so_far
        if option.speedup is None:
            return "not predicted"
        further = "a further " * option.after_plan
        return f"{further}{units.factor(option.speedup.expected)} ({finding_words.gain_range(option.speedup)})"

    return [
        Row(
            _name(own) + " (does not fit)" * (own.fits is False),
            gain(own),
            plan_words.path_after(own),
            _cost(diagnosis, own),
            own.kind == decision.winner != "gpu",
        )
        for own in decision.options
    ]


def cost_heading(decision: Decision, cost: WorkCost | None) -> str:
    if decision.unit == "step":
        return f"Cost of {_steps(cost)[1]}"
    return f"Cost of {UNITS[decision.unit]}" if decision.unit else "Cost of the work"


def notes(diagnosis: DiagnosisFields, decision: Decision) -> list[str]:
    """Each once, with the options that it is for."""
    predicted = {own.label for own in decision.options if own.speedup and not own.after_plan}
    by_note = grouped(
        (note, own.label + " on top of the plan" * (own.after_plan and not own.speedup))
        for own in decision.options
        for note in own.notes
        if own.speedup or not own.after_plan or own.label in predicted
    )
    known = next((own.known_share for own in reversed(decision.options) if own.known_share is not None), None)
    lines = [f"{', '.join(dict.fromkeys(labels))}: {note}" for note, labels in by_note.items()]
    counted = [str(number) for number, own in enumerate(diagnosis.findings, 1) if own.id in decision.after_fixes]
    if 0 < len(counted) < len(diagnosis.plan) and any(own.after_plan and own.speedup for own in decision.options):
        lines.append(
            f"\u201cOn top of the plan\u201d counts only {'fixes' if counted[1:] else 'fix'} {' and '.join(counted)}: "
            "the trace does not show how far the rest would work."
        )
    if decision.largest_batch and decision.largest_batch >= 1:
        is_split = any(own.memory and own.memory.persistent_bytes is not None for own in diagnosis.devices)
        room = units.factor(float(f"{decision.largest_batch:.2g}"))
        lines.append(
            f"This GPU's memory has room for about {room} today's batch if all "
            f"{'that a step allocates' if is_split else 'of its peak'} grows with it, and for more if not. That keeps "
            "a margin for the allocator and for CUDA's own."
        )
    return list(filter(None, [_known(known), *lines]))
