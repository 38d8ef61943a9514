"""The profiler itself holds up the launching thread."""

import polars as pl

from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, needs_calls
from nsys_diagnose.findings.missing_records import later_steps
from nsys_diagnose.findings.rule import NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause, Reason


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    records = run.timeline.host.overhead.filter(~pl.col("setup"))
    return Recommendation(
        title="Capture with less profiler overhead",
        seen=f"The profiler left the GPU idle for {cost.in_words}.",
        why="The profiler recorded its own overhead on the launching thread, or on another as a call was held up. "
        "A run without it does not pay this.",
        facts=(run.evidence.by_event(cost, "Records", records, Reason.PROFILER),),
        actions=(f"Change nothing in the program. Capture a few warm steps with {later_steps(run.capture)}.",),
        confirm="Time the program without the profiler.",
    )


def _not_checkable(run: Needs) -> NotCheckable | None:
    if run.timeline.host.overhead.is_empty():
        return NotCheckable("No record of the profiler's own overhead was read from this trace.")
    return needs_calls(run)


RULE = LedgerRule("profiler-overhead", "Profiler overhead", Cause.PROFILER, _recommend, _not_checkable)
