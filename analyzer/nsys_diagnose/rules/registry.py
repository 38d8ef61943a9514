"""Every rule, and how each one ends: found, clear, or not checkable."""

from concurrent.futures import Executor
from functools import partial

from nsys_diagnose import units
from nsys_diagnose.result import Check, Status
from nsys_diagnose.rules import (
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
from nsys_diagnose.rules.base import MIN_FINDING_SHARE, Blind, Found, Rule
from nsys_diagnose.rules.evidence import worst_instances
from nsys_diagnose.rules.kernels.registry import run_kernel_rules
from nsys_diagnose.study import Study, reasons_of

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


def _holds_up_one_rank(study: Study, rule: Rule) -> bool:
    """The mean over a large job hides what one rank suffers, although every rank then waits for it."""
    return study.worst_share(rule.cause) >= MIN_ONE_RANK_SHARE and study.meetings["met_ns"].count() > 0


def _run(rule: Rule, study: Study) -> tuple[Check, Found | None]:
    def ended(status: Status, reason: str, flag: str | None = None) -> Check:
        return Check(id=rule.id, name=rule.name, status=status, reason=reason, capture_flag=flag)

    cost_ns = study.time_ns(rule.cause) + rule.inside_kernels_ns(study)
    share = cost_ns / max(study.window_ns, 1)
    if share >= MIN_FINDING_SHARE or _holds_up_one_rank(study, rule):
        instances = worst_instances(study, reasons_of(rule.cause))
        found = Found(rule.id, rule.cause, cost_ns, rule.draft(study), instances)
        return ended("found", f"{units.percent(share)} of the window."), found
    if blind := rule.blind(study) if study.scopes else Blind("It needs a trace with GPU work.", "--trace=cuda"):
        return ended("not_checkable", blind.reason, blind.flag), None
    amount = f"{units.percent(share)} of the window." if share else "None in the window."
    return ended("clear", " ".join(filter(None, [amount, rule.remark(study)]))), None


def run_rules(study: Study, pool: Executor) -> tuple[tuple[Check, ...], list[Found]]:
    idle, busy = pool.map(partial(_run, study=study), RULES), pool.submit(run_kernel_rules, study)
    outcomes = [*idle, *busy.result()]
    return tuple(check for check, _ in outcomes), [found for _, found in outcomes if found]
