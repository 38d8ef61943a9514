"""A server has nothing to do. That is no fault of the program, so there is no speed-up."""

from nsys_diagnose import catalogue
from nsys_diagnose.core import units
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, needs_calls
from nsys_diagnose.findings.missing_records import usual_trace
from nsys_diagnose.findings.rule import MIN_FINDING_SHARE, NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.trace import Platform
from nsys_diagnose.topics.kernels.traits import TraitNeeds


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    duty_cycle = run.window.working_ns / run.window.total_ns
    return Recommendation(
        title="Send this GPU more requests, or share it",
        seen=f"The server had no request to work on for {cost.in_words}.",
        why="With nothing queued, the launching thread was in a range or a system call that waits for a request.",
        confidence="likely",
        facts=(
            fact("Duty cycle", f"it works {units.percent(duty_cycle)} of the time", duty_cycle=duty_cycle),
            run.evidence.by_range(cost, Reason.REQUEST_WAIT),
            run.evidence.by_event(cost, "OS calls", run.timeline.host.os_calls, Reason.REQUEST_WAIT),
        ),
        actions=(
            "To learn what limits throughput, capture again with enough concurrent clients to keep requests queued.",
            "If this is the real load, run fewer replicas, or share the GPU with other work.",
        ),
        confirm="Raise the request rate: the wait should shrink, with no change in the time that a request takes.",
    )


def _not_checkable(run: TraitNeeds) -> NotCheckable | None:
    host = run.timeline.host
    is_seen = host.os_calls.height or catalogue.named(host.ranges, "label", catalogue.REQUEST_WAIT_RANGE).height
    if is_seen or run.program.trains or run.costs.rest.share(Cause.HOST_CODE) < MIN_FINDING_SHARE:
        return needs_calls(run)
    reason = "If this is a server, some of the host code could be waits for requests."
    flag = None if run.capture.platform == Platform.WINDOWS else usual_trace(run.capture)
    return NotCheckable(reason, flag, is_wanted=False)


RULE = LedgerRule(
    "waiting-for-requests", "Waiting for requests", Cause.WAITING_FOR_REQUESTS, _recommend, _not_checkable
)
