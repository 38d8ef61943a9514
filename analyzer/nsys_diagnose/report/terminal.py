"""The few lines that the command prints."""

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from nsys_diagnose.core.text import sentence_case
from nsys_diagnose.model.comparison import ComparisonFields
from nsys_diagnose.model.result import DiagnosisFields, GateResult
from nsys_diagnose.report import (
    comparison_words,
    decision_words,
    finding_words,
    plan_words,
    serving_words,
    table_words,
    words,
)


def _first_findings(diagnosis: DiagnosisFields) -> Iterator[Text]:
    """Whole sentences, which can be copied into a message."""
    for finding in finding_words.first_findings(diagnosis):
        condition = f", if {finding_words.condition(finding)}" if finding.speedup else ""
        number, cost = finding_words.number(diagnosis, finding.id), finding_words.cost(diagnosis, finding)
        yield Text.assemble(f"{number}. ", (finding.title, "bold"), f" ({cost})")
        yield Text(f"   {sentence_case(finding_words.labelled_gain(diagnosis, finding))}{condition}.")
        if place := finding_words.own_code(finding):
            yield Text(f"   At {place}", "dim")


def _say(console: Console, *lines: str | None, style: str = "") -> None:
    """Through `Text`, so that brackets in a name are never read as markup. Empty lines are left out."""
    for line in filter(None, lines):
        console.print(Text(line, style))


def _passed(gate: GateResult | None) -> str:
    """A failure goes to standard error instead."""
    return " ".join(["Gate passed.", *gate.notes]) if gate and gate.passed else ""


def print_summary(console: Console, diagnosis: DiagnosisFields) -> None:
    verdict, ranks = diagnosis.verdict, diagnosis.ranks
    console.print(Text.assemble((f"{words.badge(diagnosis)}. ", "bold"), verdict.summary))
    if diagnosis.devices:
        _say(console, f"Program: {diagnosis.program.summary}" if diagnosis.program else "", style="dim")
        _say(console, f"Analysed window: {verdict.window}{words.step_in_a_line(diagnosis)}", style="dim")
    if whole_run := words.run_in_a_line(diagnosis):
        _say(console, f"{words.whole_run_title(diagnosis)}: {whole_run}", style="dim")
    if generation := serving_words.lines(diagnosis):
        _say(console, *generation)
        _say(console, serving_words.evidence(diagnosis), style="dim")
    _say(console, words.duty_cycle(diagnosis), ranks.summary if ranks and ranks.straggler else None)
    for warning in diagnosis.warnings:
        console.print(Text.assemble(("Warning: ", "yellow"), warning.message))
    if finding_words.first_findings(diagnosis):
        console.print("", *_first_findings(diagnosis), "", sep="\n")
    _say(console, plan_words.in_a_line(diagnosis), finding_words.few_steps(diagnosis))
    _say(console, *decision_words.first_lines(diagnosis))
    _say(console, *table_words.asked_for(diagnosis))
    if what_if := diagnosis.what_if:
        _say(console, f"What if {' and '.join(what_if.changes)}: {finding_words.gain_in_full(what_if.speedup)}")
        _say(console, *decision_words.what_if_notes(what_if))
    _say(console, _passed(diagnosis.gate))
    if not diagnosis.devices and not diagnosis.kernels and diagnosis.capture.command:
        console.print(Text(f"Capture again with: {diagnosis.capture.command}"), soft_wrap=True)
        _say(console, *diagnosis.capture.cautions)


def print_comparison(console: Console, comparison: ComparisonFields) -> None:
    _say(console, comparison.summary, style="bold")
    _say(console, *comparison_words.outcome_lines(comparison))
    for difference in comparison.differences:
        console.print(Text.assemble((f"{difference.name}: ", "dim"), f"{difference.before} \u2192 {difference.after}"))
    for caveat in comparison.caveats:
        console.print(Text.assemble(("Note: ", "yellow"), caveat))
    _say(console, _passed(comparison.gate))
