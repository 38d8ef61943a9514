"""The profiler itself holds up the launching thread."""

import polars as pl

from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.findings.evidence import Evidence
from nsys_diagnose.findings.facts import amount
from nsys_diagnose.findings.rules.base import Draft, Rule, later_steps
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.trace import CaptureInfo


def _draft(window: Window, timeline: Timeline, capture: CaptureInfo, evidence: Evidence) -> Draft:
    return Draft(
        title="Capture with less profiler overhead",
        seen=f"The profiler left the GPU idle for {amount(window, window.time_ns(Cause.PROFILER))}.",
        why="The profiler recorded its own overhead on the launching thread. A run without it does not pay this.",
        facts=(evidence.by_event("Records", timeline.host.overhead.filter(~pl.col("setup")), Reason.PROFILER),),
        actions=(f"Change nothing in the program. Capture a few warm steps with {later_steps(capture)}.",),
        confirm="Time the program without the profiler.",
    )


RULE = Rule("profiler-overhead", "Profiler overhead", Cause.PROFILER, _draft)
