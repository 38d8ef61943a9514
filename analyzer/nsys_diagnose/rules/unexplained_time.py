"""Idle time for which the trace holds no evidence. It is never spread over the other causes."""

from nsys_diagnose.causes import Cause
from nsys_diagnose.rules.base import Draft, Rule, fact
from nsys_diagnose.study import Study, reasons_of


def _draft(study: Study) -> Draft:
    return Draft(
        title="Capture again to explain the rest",
        seen=f"The trace cannot account for {study.amount(study.time_ns(Cause.UNEXPLAINED))}.",
        why="The records that would give this time a cause are missing or disagree. The GPU may even have been busy.",
        facts=tuple(
            fact(reason.text[0].upper() + reason.text[1:], study.amount(study.time_ns(reason)))
            for reason in reasons_of(Cause.UNEXPLAINED)
            if study.time_ns(reason)
        ),
        actions=(
            "Capture with `--trace=cuda`, from before the first launch of interest.",
            "End the capture with `cudaDeviceSynchronize()` and `cudaProfilerStop()`, so that all records are flushed.",
        ),
        confirm="In the new report, unexplained time should be under 1%.",
    )


RULE = Rule("unexplained-time", "Unexplained time", Cause.UNEXPLAINED, _draft)
