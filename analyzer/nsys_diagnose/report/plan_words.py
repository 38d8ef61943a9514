"""The plan's figures, so that a reader can get from the cards to each row."""

from typing import NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.model.result import DiagnosisFields, Finding, PlanStep
from nsys_diagnose.report import words


class Row(NamedTuple):
    step: PlanStep
    finding: Finding
    added: str
    so_far: str
    step_time: str
    """Empty without steps."""
    has_best_case: bool


def _row(step: PlanStep, finding: Finding, expected: float) -> Row:
    """Where a range would be too wide, a plan step holds the best case. The cards give the `expected` one."""
    most, is_ceiling = step.speedup.expected, step.speedup.method == "ceiling"
    has_best_case = is_ceiling and expected < most and units.factor(expected) != units.factor(most)
    if has_best_case:
        so_far = f"roughly {units.factor(expected)} (at most {units.factor(most)})"
        step_time = f"roughly {units.duration(step.step_ns * most / expected)}" if step.step_ns else ""
    else:
        so_far, step_time = words.gain_in_full(step.speedup), words.step_after(step.speedup, step.step_ns)
    added = "roughly " * is_ceiling + units.factor(step.added)
    return Row(step, finding, added, so_far, step_time, has_best_case)


def rows(diagnosis: DiagnosisFields) -> list[Row]:
    findings = {finding.id: finding for finding in diagnosis.findings}
    expected, made = 1.0, []
    for step in diagnosis.plan:
        expected *= step.added
        made.append(_row(step, findings[step.finding], expected))
    return made


def note(diagnosis: DiagnosisFields) -> str:
    text = (
        "What a fix adds is a factor on the time that the fixes before it leave, so it can differ from its gain alone."
    )
    if any(row.has_best_case for row in rows(diagnosis)):
        text += " \u201cAt most\u201d is the best case of every fix so far at once."
    return text


def in_a_line(diagnosis: DiagnosisFields) -> str:
    """Empty unless there are fixes to combine."""
    if len(made := rows(diagnosis)) < 2:
        return ""
    shown = words.first_findings(diagnosis)

    def name(finding: Finding) -> str:
        return f"fix {words.number(diagnosis, finding)}" + ("" if finding in shown else f" ({finding.title})")

    parts = [
        f"{name(made[0].finding)} gives {made[0].added}",
        *(f"{name(row.finding)} then adds {row.added}" for row in made[1:]),
    ]
    return f"The plan: {'; '.join(parts)}. Predicted speed-up, all together: {made[-1].so_far}."
