"""Idle time for which the trace holds no evidence. It is never spread over the other causes."""

from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.findings.facts import amount, time_fact
from nsys_diagnose.findings.rules.base import Draft, Rule
from nsys_diagnose.model.causes import Cause


def _draft(window: Window) -> Draft:
    return Draft(
        title="Capture again to explain the rest",
        seen=f"The trace cannot account for {amount(window, window.time_ns(Cause.UNEXPLAINED))}.",
        why="The records that would give this time a cause are missing or disagree. The GPU may even have been busy.",
        facts=tuple(
            time_fact(reason.text[0].upper() + reason.text[1:], window, window.time_ns(reason))
            for reason in Cause.UNEXPLAINED.reasons
        ),
        actions=(
            "Record CUDA calls, from before the first launch of interest.",
            "End the capture with `cudaDeviceSynchronize()` and `cudaProfilerStop()`, so that all records are flushed.",
        ),
        confirm="In the new report, unexplained time should be under 1%.",
    )


RULE = Rule("unexplained-time", "Unexplained time", Cause.UNEXPLAINED, _draft)
