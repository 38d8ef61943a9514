"""Python's garbage collector stops the launching thread."""

import numpy as np

from nsys_diagnose.core import units
from nsys_diagnose.events.idle.interpreter import collections
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, all_time_of
from nsys_diagnose.findings.missing_records import needs_sampling, not_python
from nsys_diagnose.findings.rule import SUSPECT_HOST_SHARE, NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind, HostTime
from nsys_diagnose.model.trace import GC_INFO, Profiler


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    pauses = cost.worst_pieces(Reason.COLLECTING)
    median_ns, longest_ns = float(np.median(pauses.length_ns)), int(pauses.length_ns.max())
    lengths = f"{len(pauses):,}; the median is {units.duration(median_ns)}, the longest {units.duration(longest_ns)}"
    return Recommendation(
        title="Keep Python's garbage collector out of the loop",
        seen=f"The GPU waited for garbage collection for {cost.in_words}.",
        why=(
            "With nothing queued, the trace's samples, ranges or calls show the process inside the collector, which "
            "holds the GIL and so stops every Python thread."
        ),
        facts=(fact("Pauses", lengths, pause_count=len(pauses), median_ns=median_ns, longest_ns=longest_ns),),
        actions=(
            "Call `gc.collect()` and then `gc.freeze()` once the model is loaded, so that later collections skip it.",
            "Or call `gc.disable()`, and `gc.collect()` where a pause is harmless: between requests, or on all ranks "
            "at the same step.",
        ),
        confirm="Call `gc.disable()` for one run: the slow steps should be gone.",
        fixes=(Fix(FixKind.HOST, HostTime.COLLECTING),),
        assumption="no collection delays a launch",
    )


def _not_checkable(run: Needs) -> NotCheckable | None:
    if collections(run.timeline.host).height or not_python(run):
        return None
    reason = "Python's garbage collections were not recorded."
    if run.capture.profiler == Profiler.PYTORCH:
        return NotCheckable(f"{reason} Recent PyTorch does so with with_stack and {GC_INFO}.")
    is_wanted = run.program.framework.is_python and run.window.share(Cause.HOST_CODE) >= SUSPECT_HOST_SHARE
    return needs_sampling(reason, run.capture, is_wanted) if run.timeline.cpu_samples.is_empty() else None


RULE = LedgerRule(
    "garbage-collection",
    "Python's garbage collection",
    Cause.HOST_CODE,
    _recommend,
    _not_checkable,
    not_python,
    root_cause=all_time_of(Reason.COLLECTING, "spent in Python's garbage collector"),
)
