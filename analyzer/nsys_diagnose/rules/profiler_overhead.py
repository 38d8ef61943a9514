"""The profiler itself holds up the launching thread."""

import polars as pl

from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.rules.base import Draft, Rule, fact
from nsys_diagnose.rules.evidence import by_event
from nsys_diagnose.study import Study


def _draft(study: Study) -> Draft:
    return Draft(
        title="Capture with less overhead",
        seen=f"The profiler left the GPU idle for {study.amount(study.time_ns(Cause.PROFILER))}.",
        why="The profiler recorded its own overhead on the launching thread. A run without it does not pay this.",
        facts=(fact("Records", by_event(study, study.trace.overhead.filter(~pl.col("setup")), Reason.PROFILER)),),
        actions=("Change nothing in the program. Capture a few warm steps with `--capture-range=cudaProfilerApi`.",),
        confirm="Time the program without the profiler.",
    )


RULE = Rule("profiler-overhead", "Profiler overhead", Cause.PROFILER, _draft)
