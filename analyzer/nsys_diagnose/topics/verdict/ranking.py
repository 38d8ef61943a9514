"""Put the findings in order: the plan's fixes, and then the rest by what each saves alone."""

from collections.abc import Iterator
from dataclasses import dataclass

from nsys_diagnose.core import units
from nsys_diagnose.findings.rule import MIN_FINDING_SHARE, Detection
from nsys_diagnose.model import figures
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import WORTHWHILE, Change, Fix, FixKind, predicted_factor, work_of
from nsys_diagnose.model.result import Fact, Finding, PlanStep
from nsys_diagnose.model.speedup import Speedup
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import DIGITS, Basis
from nsys_diagnose.topics.loading.advice import waits_for_video
from nsys_diagnose.topics.verdict.places import place_of
from nsys_diagnose.topics.verdict.plan import choose_plan, fixes_of, plan_steps
from nsys_diagnose.topics.verdict.pricing import GainNeeds, Priced, gain_facts, price

LARGE_SHARE = 0.05  # of the window; that fixing this much gains nothing needs a reason
FASTER_GPU = "A faster GPU"
_MASKED = ": as the program stands, it frees little of this time, or something else takes that up"


@dataclass(frozen=True)
class Gains:
    findings: tuple[Finding, ...]
    plan: tuple[PlanStep, ...]
    plan_fixes: tuple[Change, ...]
    sure: tuple[Detection, ...]
    """The plan's findings whose effect the trace shows, with no assumed factor or mere ceiling."""
    not_worth_doing: tuple[Fact, ...]

    @property
    def sure_fixes(self) -> tuple[Change, ...]:
        return fixes_of(self.sure)


def _comes_first(run: GainNeeds, detection: Detection) -> bool:
    """Whether the other findings cannot be trusted, or gain nothing, until this one is dealt with."""
    missing = Cause.DEVICE_WAIT if run.lost.lacks_graph_nodes else Cause.UNEXPLAINED
    return (
        detection.recommendation.is_the_limit
        or (run.lost.too_many and detection.cause == missing)
        or ((run.window.is_cold or run.window.mostly_starts_up) and detection.cause == Cause.INITIALIZATION)
    )


def _in_order(run: GainNeeds, every: list[Priced], planned: list[Detection], plan_saves: float) -> list[Priced]:
    """Nothing stands between two of the plan's fixes. A larger cost that has no fix goes before them all.

    So does a larger batch that surely gains more, unless it would change how a model trains.
    """
    positions = {detection.id: position for position, detection in enumerate(planned)}

    def order(own: Priced) -> tuple[int, float, int]:
        detection = own.detection
        if detection.id in positions:
            return 2, positions[detection.id], 0
        changes_work = work_of(detection.recommendation.fixes) != 1
        if changes_work and own.speedup and not run.program.trains and 1 - 1 / own.speedup.low > plan_saves:
            return 1, -1, 0
        if own.speedup or own.counted_under:
            return 3, -round(own.saved_share, 3), -detection.cost_ns
        # Such time has no gain, but the more there is, the less the rest can be trusted.
        weight = detection.cost_ns / run.kernels.analysed_ns / 2
        tier = 0 if _comes_first(run, detection) else 1 if planned and weight > plan_saves else 3
        return tier, -round(weight, 3), -detection.cost_ns

    return sorted(every, key=order)


def _saving_per_hour(window: Window, price: float | None, speedup: Speedup | None) -> float | None:
    if not (price and speedup and window.gpus):
        return None
    return round(price * len(window.gpus) * window.working_ns / window.total_ns * (1 - 1 / speedup.expected), DIGITS)


def _finding(run: GainNeeds, priced: Priced, every: list[Priced], plan: list[PlanStep]) -> Finding:
    window, detection, speedup = run.window, priced.detection, priced.speedup
    proposed, share = detection.recommendation, round(detection.cost_ns / run.kernels.analysed_ns, figures.DIGITS)
    assumption, place = proposed.assumption if speedup else None, place_of(window, detection)
    if assumption and window.share(Cause.WAITING_FOR_REQUESTS) >= MIN_FINDING_SHARE:
        assumption += "; requests then take less time, and arrive no more often"
    is_planned = any(step.finding == detection.id for step in plan)
    return Finding(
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
        worth_fixing=is_planned or proposed.is_the_limit or bool(speedup and speedup.expected >= WORTHWHILE),
        facts=tuple(filter(None, (*proposed.facts, *gain_facts(run, priced, every)))),
        instances=detection.instances,
        frames=proposed.frames,
        places=run.line_costs.behind(detection) if run.line_costs else (),
        actions=proposed.actions,
        confirm=proposed.confirm,
        plan_gain=figures.plan_gain(plan, detection.id, speedup),
        gain_counted_under=priced.counted_under,
    )


def _dismissed(
    run: GainNeeds, label: str, now: str, speedup: float, fixes: tuple[Change, ...], made: tuple[Change, ...]
) -> Fact:
    """A change that gains too little now may still pay after the plan."""
    later = run.replay.time_left(made) / run.replay.time_left((*made, *fixes)) if run.replay and made and fixes else 1
    numbers = {"speedup": round(speedup, DIGITS)}
    if later < WORTHWHILE:
        return Fact(label=label, value=f"{now}.", numbers=numbers)
    value = f"{now}. After the plan, that would add about {predicted_factor(later)}."
    return Fact(label=label, value=value, numbers=numbers | {"speedup_after_plan": round(later, DIGITS)})


def _not_worth_doing(run: GainNeeds, ranked: list[tuple[Priced, Finding]], made: tuple[Change, ...]) -> Iterator[Fact]:
    """In every report, these are the changes outside the plan that would give under WORTHWHILE now."""
    window, replay, doubled = run.window, run.replay, (Fix(FixKind.KERNELS, factor=2),)
    starts_up = window.is_cold or window.mostly_starts_up
    computes = window.time_ns(Cause.COMPUTE) and not run.lost.too_many and not starts_up
    computes = computes and not waits_for_video(window, run.timeline)
    if computes and replay and replay.trusted and (speedup := max(1 / replay.time_left(doubled), 1)) < WORTHWHILE:
        limit = replay.bottleneck_after(doubled).label
        now = f"Kernels twice as fast would give {predicted_factor(speedup)}, with {limit} as the limit"
        yield _dismissed(run, FASTER_GPU, now, speedup, doubled, made)
    for priced, finding in ranked:
        if finding.speedup and not finding.worth_fixing:
            expected, is_ceiling = finding.speedup.expected, finding.speedup.method == "ceiling"
            gain = f"at most {units.factor(expected)}" if is_ceiling else predicted_factor(expected)
            now = f"It would give {gain}" + _MASKED * (finding.share >= LARGE_SHARE)
            fixes = priced.detection.recommendation.fixes * priced.is_replayed
            yield _dismissed(run, finding.title, now, finding.speedup.expected, fixes, made)


def rank(run: GainNeeds) -> Gains:
    if not run.kernels.analysed_ns:
        return Gains((), (), (), (), ())
    every, replay, planned, plan = price(run), run.replay, [], []
    if replay and replay.trusted and not any(_comes_first(run, own.detection) for own in every):
        # The plan keeps a step's work. Another batch is a choice of the client's, which is set beside it.
        replayed = [own.detection for own in every if own.is_replayed]
        planned = choose_plan(run.window, replay, [own for own in replayed if work_of(own.recommendation.fixes) == 1])
        plan = plan_steps(run.window, replay, planned)
    plan_saves, made = 1 - 1 / plan[-1].expected_so_far if plan else 0, fixes_of(planned)
    ranked = [(own, _finding(run, own, every, plan)) for own in _in_order(run, every, planned, plan_saves)]
    findings = tuple(finding for _, finding in ranked)
    sure = tuple(own for own in planned if own.recommendation.basis == Basis.PREDICTED)
    return Gains(findings, tuple(plan), made, sure, tuple(_not_worth_doing(run, ranked, made)))
