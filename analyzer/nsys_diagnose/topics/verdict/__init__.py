"""The verdict, and the findings in order of their gain."""

from functools import partial

from nsys_diagnose.findings.rule import Section
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.topics.verdict.verdict import verdict_on
from nsys_diagnose.topics.verdict.what_if import WhatIfNeeds, answer_what_if, replay_check


def section(run: WhatIfNeeds) -> Section:
    return partial(
        DiagnosisFields,
        what_if=answer_what_if(run, run.fixes),
        verdict=verdict_on(run),
        findings=run.gains.findings,
        plan=run.gains.plan,
        not_worth_doing=run.gains.not_worth_doing,
        replay=replay_check(run.window, run.replay),
    )
