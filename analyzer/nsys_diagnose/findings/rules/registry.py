"""Every rule, and how each one ends: found, clear, or not checkable."""

from nsys_diagnose.analysis.ranks.collectives import Collectives
from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.core import units
from nsys_diagnose.findings.evidence import Evidence
from nsys_diagnose.findings.rules import (
    allocation,
    blocking_sync,
    communication,
    data_stall,
    device_memory,
    device_wait,
    host_code,
    initialization,
    launch_overhead,
    profiler_overhead,
    transfers,
    unexplained_time,
    unified_memory,
)
from nsys_diagnose.findings.rules.base import MIN_FINDING_SHARE, Detection, NotCheckable, Rule, RuleOutcome
from nsys_diagnose.findings.stages import Stages
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.result import Check, Status

MIN_ONE_RANK_SHARE = 0.05  # of one GPU's window; less is within the jitter between ranks

RULES = (
    data_stall.RULE,
    launch_overhead.RULE,
    blocking_sync.RULE,
    transfers.H2D_RULE,
    transfers.D2H_RULE,
    communication.RULE,
    host_code.RULE,
    allocation.RULE,
    initialization.RULE,
    unified_memory.RULE,
    device_memory.RULE,
    device_wait.RULE,
    profiler_overhead.RULE,
    unexplained_time.RULE,
)


def _holds_up_one_rank(cause: Cause, window: Window, collectives: Collectives) -> bool:
    """The mean over a large job hides what one rank suffers, although every rank then waits for it."""
    return window.worst_share(cause) >= MIN_ONE_RANK_SHARE and collectives.any_matched


def run_rule(rule: Rule, stages: Stages, window: Window, collectives: Collectives, evidence: Evidence) -> RuleOutcome:
    def ended(status: Status, reason: str, flag: str | None = None) -> Check:
        return Check(id=rule.id, name=rule.name, status=status, reason=reason, capture_flag=flag, cost_ns=cost_ns)

    cost_ns = window.time_ns(rule.cause) + stages.call(rule.inside_kernels_ns)
    share = cost_ns / max(window.total_ns, 1)
    if share >= MIN_FINDING_SHARE or _holds_up_one_rank(rule.cause, window, collectives):
        instances = evidence.worst_instances(rule.cause.reasons)
        detection = Detection(rule.id, rule.cause, cost_ns, stages.call(rule.draft), instances)
        return RuleOutcome(ended("found", f"{units.percent(share)} of the window."), detection)
    no_work = NotCheckable("It needs a trace with GPU work.", "--trace=cuda")
    if obstacle := stages.call(rule.not_checkable) if window.gpus else no_work:
        return RuleOutcome(ended("not_checkable", obstacle.reason, obstacle.flag))
    cost = f"{units.percent(share)} of the window." if share else "None in the window."
    return RuleOutcome(ended("clear", " ".join(filter(None, [cost, stages.call(rule.remark)]))))
