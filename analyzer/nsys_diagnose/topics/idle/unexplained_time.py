"""Idle time for which the trace holds no evidence. It is never spread over the other causes."""

from nsys_diagnose.core import units
from nsys_diagnose.core.text import sentence_case
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.rule import MIN_FINDING_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.trace import Profiler

_FLUSH = {
    Profiler.NSYS: "`cudaDeviceSynchronize()` and `cudaProfilerStop()`",
    Profiler.PYTORCH: "`torch.cuda.synchronize()`",
}


def _flush(run: Needs) -> str:
    return f"End the capture in each process with {_FLUSH[run.capture.profiler]}, so that all records are flushed."


def _actions(run: Needs, cost: TimeCost) -> tuple[str, ...]:
    if run.capture.unsupported_driver and (cost.is_mostly(Reason.DROPPED) or cost.is_mostly(Reason.LOST_RECORD)):
        return ("Capture with an nsys that is as new as the driver: this one said that it does not support it.",)
    if run.capture.is_thinned:
        return ("Give the file as the profiler wrote it. If that is too large, record fewer steps.",)
    return "Record CUDA calls, from before the first launch of interest.", _flush(run)


def _lacks_most(run: Needs, cost: TimeCost) -> bool:
    """Lost launches leave no unexplained time where they were for a GPU or a stretch that has no record at all."""
    return bool(run.window.gpus) and run.lost.wholesale and cost.share(Cause.UNEXPLAINED) < MIN_FINDING_SHARE


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    if _lacks_most(run, cost):
        return Recommendation(
            title="Capture again, with all the records",
            seen=f"{units.percent(run.lost.share)} of the launches have no GPU record.",
            why="The work that is left may be waiting for that which is lost, so its waits are given no fix.",
            actions=(_flush(run),),
            confirm="The new report should have no warning of lost records.",
        )
    return Recommendation(
        title="Capture again to account for the unexplained time",
        seen=f"The trace cannot account for {cost.in_words}.",
        why="The records that would give this time a cause are missing or disagree. The GPU may even have been busy.",
        facts=tuple(
            time_fact(sentence_case(reason.text), run.window, cost.time_ns(reason))
            for reason in Cause.UNEXPLAINED.reasons
        ),
        actions=_actions(run, cost),
        confirm="In the new report, unexplained time should be under 1% of the window.",
    )


RULE = LedgerRule(
    "unexplained-time",
    "Unexplained time",
    Cause.UNEXPLAINED,
    _recommend,
    not_checkable=lambda run: None,
    sets_the_pace=_lacks_most,
)
