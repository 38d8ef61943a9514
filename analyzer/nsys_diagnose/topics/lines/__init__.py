"""The lines of the user's code that cost most."""

from functools import partial
from typing import Protocol

from nsys_diagnose.findings.rule import Section, TraceNeeds
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.topics.lines.costs import LineCosts


class LineNeeds(TraceNeeds, Protocol):
    line_costs: LineCosts | None


def section(run: LineNeeds) -> Section:
    return partial(DiagnosisFields, lines=run.line_costs.table(run.window.total_ns) if run.line_costs else ())
