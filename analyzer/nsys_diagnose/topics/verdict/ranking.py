"""Give each finding its gain, and rank them by the time that fixing them saves."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Protocol

from nsys_diagnose.findings.rule import MIN_FINDING_SHARE, START_UP_CAUSES, Detection, TraceNeeds
from nsys_diagnose.model import figures
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import WORTHWHILE, Fix, FixKind, predicted_factor
from nsys_diagnose.model.result import Fact, Finding, PlanStep, Speedup
from nsys_diagnose.program.pacing import Pace
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.predict import DIGITS, Replay, ceiling, replayed_speedup
from nsys_diagnose.replay.stretch import MIN_TIME_LEFT
from nsys_diagnose.topics.kernels.kernels import Kernels
from nsys_diagnose.topics.verdict.places import place_of
from nsys_diagnose.topics.verdict.plan import make_plan, stated

FASTER_GPU_WORTHWHILE = 1.2  # twice the kernel speed for less than this is a poor purchase
SURPRISING_GAIN_RATIO = 1.3  # a saving this far over its cost looks like a mistake unless it is explained
_SHORTEN_KERNELS = (Cause.COMPUTE, Cause.UNIFIED_MEMORY)
LARGE_SHARE = 0.05  # of the window; that fixing this much gains nothing needs a reason
_MASKED = ": as the program stands, something else would take up the time that it frees"
MIN_SAMPLED_COST = 0.5  # a replayed sample that holds less of a cause than this, pro rata, cannot speak for it


class GainNeeds(TraceNeeds, Protocol):
    kernels: Kernels
    pace: Pace | None
    detections: list[Detection]


_Ranked = list[tuple[Detection, Speedup | None]]


@dataclass(frozen=True)
class Gains:
    findings: tuple[Finding, ...]
    plan: tuple[PlanStep, ...]
    plan_fixes: tuple[Fix, ...]
    not_worth_doing: tuple[Fact, ...]


def _shortened_ns(run: GainNeeds) -> int:
    """The time that a speed-up is of. For a server, that is the time in which it works."""
    return max(run.window.working_ns if run.window.gpus else run.kernels.analysed_ns, 1)


def _replayable(window: Window, replay: Replay, detection: Detection) -> bool:
    if not detection.recommendation.fixes or not replay.trusted:
        return False
    return replay.sampled_share(detection.cause) >= MIN_SAMPLED_COST * detection.cost_ns / window.total_ns


def _speedup(run: GainNeeds, detection: Detection) -> Speedup | None:
    window, proposed = run.window, detection.recommendation
    if run.lost.too_many or (window.is_cold and detection.cause in START_UP_CAUSES):
        return None
    if run.replay and not proposed.estimate and _replayable(window, run.replay, detection):
        return replayed_speedup(run.replay, proposed.fixes)
    if run.pace:
        return None  # only the replay knows which work lies outside the paced loop
    if proposed.estimate:
        return proposed.estimate
    if proposed.assumption is None:
        return None
    removed = max((1 - 1 / fix.factor for fix in proposed.fixes), default=proposed.removable)
    floors = [fix.floor.optimistic for fix in proposed.fixes if fix.floor]
    if detection.cause not in _SHORTEN_KERNELS:
        floors.append(window.busiest_share)
    left = 1 - removed * detection.cost_ns / _shortened_ns(run)
    return ceiling(1 / max(left, MIN_TIME_LEFT, *floors))


def _gain_beyond_cost(run: GainNeeds, detection: Detection, speedup: Speedup | None) -> Fact | None:
    most_saved = SURPRISING_GAIN_RATIO * detection.cost_ns / _shortened_ns(run)
    if speedup is None or 1 - 1 / speedup.expected <= most_saved:
        return None
    value = "The same change also removes or hides time that is listed under other causes."
    if any(saving.launches_go for fix in detection.recommendation.fixes for saving in fix.savings):
        value = "The change also removes launches, and the idle time between them."
    return Fact(label="Why the gain exceeds the cost", value=value)


def _not_worth_doing(run: GainNeeds, findings: tuple[Finding, ...]) -> tuple[Fact, ...]:
    window, replay, facts = run.window, run.replay, []
    if window.time_ns(Cause.COMPUTE) and not run.lost.too_many and replay and replay.trusted:
        doubled = (Fix(FixKind.KERNELS, factor=2),)
        # Nothing is dismissed that would gain more than something that is advised.
        advised = [finding.speedup.expected for finding in findings if finding.speedup and finding.worth_fixing]
        least = min([FASTER_GPU_WORTHWHILE, *(max(gain, WORTHWHILE) for gain in advised)])
        if (speedup := max(1 / replay.time_left(doubled), 1)) < least:
            limit = replay.bottleneck_after(doubled).label
            value = f"Kernels twice as fast would give {predicted_factor(speedup)}, with {limit} as the limit."
            facts.append(
                Fact(label="A faster GPU, or faster kernels", value=value, numbers={"speedup": round(speedup, DIGITS)})
            )
    if window.share(Cause.DATA_STALL) > max(window.share(Cause.COMPUTE), window.share(Cause.LAUNCH_OVERHEAD)):
        facts.append(Fact(label="A larger batch", value="The loader is the limit, and its work grows with the batch."))
    return tuple(facts) + tuple(
        Fact(
            label=finding.title,
            value=f"It would give {predicted_factor(finding.speedup.expected)}"
            f"{_MASKED if finding.share >= LARGE_SHARE else ''}.",
            numbers={"speedup": finding.speedup.expected},
        )
        for finding in findings
        if finding.speedup and not finding.worth_fixing
    )


def _plannable(detection: Detection, speedup: Speedup) -> bool:
    """Whether the gain that is stated is the expected one, so that later steps can build on it."""
    return speedup.method != "ceiling" and stated(speedup, [detection]).expected == speedup.expected


def _in_order(run: GainNeeds, gains: _Ranked, plan: list[PlanStep]) -> _Ranked:
    """The plan's steps keep their order, and go by what each adds. The rest go among them by what they save alone."""
    planned, most = {}, 1.0
    for step, following in zip_longest(plan, plan[1:]):
        # The first of two fixes that pay only together is worth what both are.
        added = step.added * (following.added if following and step.added < following.added else 1)
        planned[step.finding] = most = min(most, 1 - 1 / added)
    positions = {step.finding: position for position, step in enumerate(plan)}

    def order(item: tuple[Detection, Speedup | None]) -> tuple[float, int, int]:
        detection, speedup = item
        if detection.id in planned:
            saved = planned[detection.id]
        elif speedup:
            first = max(planned.values(), default=1) if _plannable(detection, speedup) else 1
            saved = min(1 - 1 / speedup.expected, first)
        else:
            # Such time has no gain, but the more there is, the less the rest can be trusted.
            missing = Cause.DEVICE_WAIT if run.lost.lacks_graph_nodes else Cause.UNEXPLAINED
            recapture = run.lost.too_many and detection.cause == missing
            recapture |= run.window.is_cold and detection.cause == Cause.INITIALIZATION
            saved = 1 if recapture or detection.recommendation.is_the_limit else run.window.share(detection.cause) / 2
        return -round(saved, 3), positions.get(detection.id, len(plan)), -detection.cost_ns

    return sorted(gains, key=order)


def _saving_per_hour(window: Window, price: float | None, speedup: Speedup | None) -> float | None:
    if not (price and speedup and window.gpus):
        return None
    return round(price * len(window.gpus) * window.working_ns / window.total_ns * (1 - 1 / speedup.expected), DIGITS)


def _findings(run: GainNeeds, ranked: _Ranked, plan: list[PlanStep]) -> Iterator[Finding]:
    window, planned = run.window, {step.finding for step in plan}
    with_gain = {detection.cause: detection.id for detection, speedup in reversed(ranked) if speedup}
    for detection, speedup in ranked:
        proposed, share = detection.recommendation, round(detection.cost_ns / run.kernels.analysed_ns, figures.DIGITS)
        assumption, place = proposed.assumption, place_of(window, detection)
        if assumption and speedup and window.share(Cause.WAITING_FOR_REQUESTS) >= MIN_FINDING_SHARE:
            assumption += "; requests then take less time, and arrive no more often"
        yield Finding(
            id=detection.id,
            cause=detection.cause.value,
            title=proposed.title,
            seen=proposed.seen + place.sentence,
            why=proposed.why,
            confidence=proposed.confidence,
            cost_ns=detection.cost_ns,
            share=share,
            loop=place.loop,
            share_in_other_causes=figures.share_in_other_causes(detection.cause, share, window.share(detection.cause)),
            speedup=speedup,
            saving_per_hour=_saving_per_hour(window, run.job.gpu_hour_price, speedup),
            assumption=assumption,
            worth_fixing=bool(speedup and speedup.expected >= WORTHWHILE)
            or detection.id in planned
            or proposed.is_the_limit,
            facts=tuple(filter(None, (*proposed.facts, _gain_beyond_cost(run, detection, speedup)))),
            instances=detection.instances,
            frames=proposed.frames,
            actions=proposed.actions,
            confirm=proposed.confirm,
            plan_gain=figures.plan_gain(plan, detection.id, speedup),
            gain_counted_under=with_gain.get(proposed.gain_counted_under) if proposed.gain_counted_under else None,
        )


def rank(run: GainNeeds) -> Gains:
    if not run.kernels.analysed_ns:
        return Gains((), (), (), ())
    gains = [(detection, _speedup(run, detection)) for detection in run.detections]
    priced = [detection for detection, speedup in gains if speedup and _plannable(detection, speedup)]
    plan, plan_fixes = make_plan(run.window, run.replay, priced) if run.replay and run.replay.trusted else ([], ())
    ranked = [(detection, gain and stated(gain, [detection])) for detection, gain in _in_order(run, gains, plan)]
    findings = tuple(_findings(run, ranked, plan))
    return Gains(findings, tuple(plan), plan_fixes, _not_worth_doing(run, findings))
