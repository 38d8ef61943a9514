"""Something outside sets the loop's pace. Faster work then adds slack, and no throughput."""

from typing import Protocol

from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs, RootCause, needs_calls
from nsys_diagnose.findings.rule import MAJORITY_SHARE, NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.program.pacing import MIN_PACED_STEPS, MIN_SLACK_SHARE, WAITS, Pace

MIN_STATED_SHARE = 0.15  # of the variance in a step's work, for its absorption to be worth a mention


class PaceNeeds(Needs, Protocol):
    pace: Pace | None


def _spans(run: PaceNeeds, _: TimeCost) -> dict[int, Spans]:
    return {run.window.leader.index: run.pace.waits} if run.pace and run.window.leader else {}


def _recommend(run: PaceNeeds, cost: TimeCost) -> Recommendation:
    pace = run.pace
    assert pace
    rate, slack_ns = units.SECOND / pace.period_ns, pace.slack_share * pace.period_ns
    absorbs, sleeps = pace.absorbed_share >= MIN_STATED_SHARE, pace.asleep_share >= MAJORITY_SHARE
    signs = [
        *["when a step's work takes longer, the gap after it is shorter"] * absorbs,
        *([f"the rate is that of a source with {pace.frame_rate:.4g} frames a second"] if pace.frame_rate else []),
        *[f"the thread is asleep for {units.percent(pace.asleep_share)} of the gap"] * sleeps,
    ]
    slack = f"up to {units.duration(slack_ns)} of each {units.duration(pace.period_ns)}"
    return Recommendation(
        title="Feed this loop faster, or share the GPU",
        seen=f"The loop keeps to {rate:.3g} steps a second, and the GPU waits between them for {cost.in_words}.",
        why=(
            f"Something outside sets the pace, such as a camera, a timer or another stage: {'; '.join(signs)}. "
            "Faster kernels or fewer syncs would finish each step sooner, and run no more of them."
        ),
        confidence="likely",
        facts=(
            fact(
                "Slack",
                slack if sleeps else f"{slack}, counting any work of the host's threads in that time",
                slack_ns=slack_ns,
                period_ns=pace.period_ns,
                slack_share=pace.slack_share,
            ),
            run.evidence.by_event(cost, "OS calls", run.timeline.host.os_calls, *WAITS),
        ),
        actions=(
            "If this rate is what you need, use the slack: give the GPU more streams of input, or other work.",
            "To learn the most that it can do, capture again with input that is always ready, such as a file.",
        ),
        confirm="Add a sleep of half the slack to each step: the rate should stay the same.",
        is_the_limit=True,
    )


def _not_checkable(run: PaceNeeds) -> NotCheckable | None:
    gpu = run.window.leader
    if gpu and gpu.step_count < MIN_PACED_STEPS and run.window.share(*WAITS) >= MIN_SLACK_SHARE:
        return NotCheckable(f"It takes {MIN_PACED_STEPS} steps to tell.")
    return needs_calls(run)


RULE = LedgerRule(
    "paced-loop",
    "Paced loop",
    Cause.HOST_CODE,
    _recommend,
    _not_checkable,
    root_cause=RootCause(
        "a wait for whatever sets the loop's pace, so faster work would not raise its rate",
        tuple(reason.cause for reason in WAITS),
        _spans,
    ),
)
