"""Wording of the plan, so that a reader can get from the cards to each row."""

from typing import NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.decision import Option
from nsys_diagnose.model.ledger import MINOR_SHARE
from nsys_diagnose.model.result import DiagnosisFields, Finding, PlanStep, WhatIf
from nsys_diagnose.model.speedup import BOUNDING_METHODS
from nsys_diagnose.report import finding_words
from nsys_diagnose.report.assets import label

SHOWN_CAUSES = 3


class Row(NamedTuple):
    step: PlanStep
    finding: Finding
    added: str
    so_far: str
    step_time: str
    """Empty without steps."""
    has_best_case: bool


def path_after(change: PlanStep | WhatIf | Option) -> str:
    """The main parts of the critical path. Results of 0.1 have only the bottleneck."""
    if not (change.next_bottleneck and change.next_path):
        return label(change.next_bottleneck) if change.next_bottleneck else ""
    shown = [own for own in change.next_path.items() if own[1] >= MINOR_SHARE][:SHOWN_CAUSES]
    shown = shown or list(change.next_path.items())[:1]
    text = ", ".join(f"{label(cause)} {units.percent(share)}" for cause, share in shown)
    is_behind = shown[0][0] == Cause.COMPUTE != change.next_bottleneck
    return text + f"; faster kernels would soon meet {label(change.next_bottleneck)}" * is_behind


def _row(step: PlanStep, finding: Finding) -> Row:
    """Where a range would be too wide, a plan step holds the best case. The cards give the expected one."""
    expected, best = units.factor(step.expected_so_far), units.factor(step.speedup.expected)
    is_ceiling = step.speedup.method == "ceiling"
    added = ("roughly " if is_ceiling else "") + units.factor(step.added)
    if is_ceiling and step.expected_so_far < step.speedup.expected and expected != best:
        step_time = f"roughly {units.duration(step.expected_step_ns)}" if step.expected_step_ns else ""
        return Row(step, finding, added, f"roughly {expected} (at most {best})", step_time, has_best_case=True)
    step_time = finding_words.step_after(step.speedup, step.step_ns)
    return Row(step, finding, added, finding_words.gain_in_full(step.speedup), step_time, has_best_case=False)


def rows(diagnosis: DiagnosisFields) -> list[Row]:
    findings = {finding.id: finding for finding in diagnosis.findings}
    return [_row(step, findings[step.finding]) for step in diagnosis.plan]


def note(diagnosis: DiagnosisFields) -> str:
    text = (
        "What a fix adds is a factor on the time that the fixes before it leave, so it can differ from its gain alone."
    )
    if any(step.speedup.method in BOUNDING_METHODS for step in diagnosis.plan):
        text += " \u201cAt most\u201d has every fix so far at the top of its range."
    if any(row.has_best_case for row in rows(diagnosis)):
        text += " \u201cRoughly\u201d is the likely gain where a range would be too wide."
    return text


def in_a_line(diagnosis: DiagnosisFields) -> str:
    """The plan as a sentence. Empty unless there are fixes to combine."""
    if len(made := rows(diagnosis)) < 2:
        return ""
    shown = finding_words.first_findings(diagnosis)

    def name(finding: Finding) -> str:
        return f"fix {finding_words.number(diagnosis, finding.id)}" + (
            "" if finding in shown else f" ({finding.title})"
        )

    parts = [
        f"{name(made[0].finding)} gives {made[0].added}",
        *(f"{name(row.finding)} then adds {row.added}" for row in made[1:]),
    ]
    return f"The plan: {'; '.join(parts)}. Predicted speed-up, all together: {made[-1].so_far}."
