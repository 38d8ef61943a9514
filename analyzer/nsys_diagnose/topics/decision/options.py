"""The ways to go faster, each with its gain and its cost: the plan, a larger batch, other GPUs and more of them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from nsys_diagnose.core import units
from nsys_diagnose.findings.facts import significant
from nsys_diagnose.findings.rule import MIN_ACTION_SHARE, Detection
from nsys_diagnose.hardware.links import MACHINE_GPUS
from nsys_diagnose.hardware.lookup import gpu_named, is_same_model, model_price, short_name, without_maker
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.decision import BeforeAndAfter, Option, OptionKind
from nsys_diagnose.model.fixes import Change
from nsys_diagnose.model.trace import Gpu
from nsys_diagnose.topics.contention import clock_throttling
from nsys_diagnose.topics.decision.cost import CostNeeds, paid_share
from nsys_diagnose.topics.kernels.rules import fp8_matmul, mixed_precision, no_tensor_cores
from nsys_diagnose.topics.projections.batches import BatchNeeds, larger_batch
from nsys_diagnose.topics.projections.move import Declined, Target, usable

LIKELY_GPUS = ("L40S", "A100", "H100", "B200")  # what clouds rent most, the slowest first
MAX_FASTER = 3
CLEARLY_FASTER = 1.5  # peak times bandwidth; the variants of one model differ by less
CLEARLY_FASTER_RUN = 1.15
_LOADER_KEEPS_UP = "It assumes that the wait for a batch gets no longer. A loader at its limit leaves no gain."
_TRACED_HOST = "Launch overhead is taken over as traced, though tracing adds to it and another GPU's may differ."
_SAME_DISPATCH = "After the plan, each launch that is left costs the host as much as today."
_SAME_GRAPHS = "It assumes that CUDA graphs are captured for the larger steps. Without them, far less is gained."
_MORE_WORKERS = "After the plan, it needs yet more loader workers, up to what the CPUs or the busiest thread allow."
_SAME_CLOCK = "Unless the clock is restored first, it assumes a GPU that is slowed as this one is."
# The precision that a fix moves matrix work to, whose peaks then decide what another GPU gains. The first holds.
_PRECISIONS = {fp8_matmul.RULE.id: "fp8", mixed_precision.RULE.id: "fp16", no_tensor_cores.RULE.id: "tf32"}


class OptionNeeds(CostNeeds, BatchNeeds, Protocol):
    detections: list[Detection]


def _power(gpu: Gpu) -> float:
    found = usable(gpu, "fp16")
    return found[1].flops_per_s * found[1].bytes_per_s if found else 0


def _is_clearly_faster(gpu: Gpu, other: Gpu) -> bool:
    return _power(gpu) > CLEARLY_FASTER * _power(other)


def _other_gpus(run: OptionNeeds) -> list[Gpu]:
    """The likely ones that are faster, the next slower one, and all that have a price."""
    now, likely = run.projector.base.gpu, [gpu_named(name) for name in LIKELY_GPUS]
    faster = [gpu for gpu in likely if _is_clearly_faster(gpu, now)]
    slower = [gpu for gpu in likely if _is_clearly_faster(now, gpu)]
    chosen: list[Gpu] = []
    for gpu in (*slower[-1:], *faster[-MAX_FASTER:], *map(gpu_named, run.job.gpu_prices)):
        chosen += [gpu] * (not any(is_same_model(gpu, other) for other in (now, *chosen)))
    return sorted(chosen, key=_power)


def _blank(kind: OptionKind, label: str, what_if: str | None) -> Option:
    return Option(
        kind=kind,
        label=label,
        what_if=what_if,
        after_plan=False,
        is_faster=False,
        speedup=None,
        next_bottleneck=None,
        next_path={},
        known_share=None,
        fits=None,
        unit_cost=None,
        break_even_ratio=None,
        break_even_price=None,
        notes=(),
    )


def outruns_loader(run: OptionNeeds, speedup: float) -> bool:
    """Whether a gain needs more batches from a loader that is waited for already."""
    return speedup > CLEARLY_FASTER_RUN and run.window.share(Cause.DATA_STALL) * speedup > MIN_ACTION_SHARE


def _assumptions(run: OptionNeeds, target: Target, speedup: float, limit: Cause, after_plan: bool) -> Iterator[str]:
    """Those that follow from the findings, or from what limits the job after the move."""
    if target.batch > 1 and any(own.recommendation.grows_with_batch for own in run.detections):
        yield _SAME_GRAPHS
    if not target.gpu:
        return
    if not after_plan and outruns_loader(run, speedup):
        yield _LOADER_KEEPS_UP
    if after_plan and limit == Cause.DATA_STALL and any(own.cause == limit for own in run.gains.sure):
        yield _MORE_WORKERS
    if limit == Cause.LAUNCH_OVERHEAD:
        yield from [_TRACED_HOST] * (not run.capture.slowing_options) + [_SAME_DISPATCH] * after_plan
    if any(own.id == clock_throttling.RULE.id for own in run.detections):
        yield _SAME_CLOCK


def _projected(run: OptionNeeds, option: Option, target: Target, cost: BeforeAndAfter | None) -> Option:
    assert run.replay
    # A fix with an assumed factor may remove anything from none of its time to all, which would leave no range.
    made: tuple[Change, ...] = run.gains.sure_fixes if option.after_plan else ()
    try:
        projection = run.projector.project(target)
        speedup = run.projector.speedup(projection, made=made)
    except Declined as why:
        return replace(option, notes=(f"Not predicted, because {why}.",))
    price, more = run.job.gpu_hour_price, (target.gpus or run.projector.base.ranks) / run.projector.base.ranks
    other_price = model_price(target.gpu, run.job) if target.gpu else price
    paid = more * paid_share(run.window, speedup.expected)
    base = cost and (cost.after_plan if option.after_plan else cost.now)
    limit = run.replay.bottleneck_after((*made, projection.change))
    efficiency = [f"It scales at {units.percent(min(speedup.expected / more, 1))}."] * bool(target.gpus)
    return replace(
        option,
        speedup=speedup,
        next_bottleneck=limit.value,
        next_path=run.replay.path_after((*made, projection.change)),
        known_share=None if target.gpus else projection.known_share,
        fits=projection.fits,
        unit_cost=significant(base * paid * other_price / price) if base and price and other_price else None,
        break_even_ratio=significant(1 / paid) if target.gpu else None,
        break_even_price=significant(price / paid) if target.gpu and price else None,
        notes=(*efficiency, *_assumptions(run, target, speedup.expected, limit, bool(made)), *projection.notes),
    )


def options(run: OptionNeeds, cost: BeforeAndAfter | None) -> Iterator[Option]:
    """`cost` is of a unit of work."""
    plan = run.gains.plan
    if plan:
        fixed = _blank("fix", "The plan's fixes", None)
        yield replace(
            fixed,
            speedup=plan[-1].speedup,
            next_bottleneck=plan[-1].next_bottleneck,
            next_path=plan[-1].next_path,
            fits=True,
            unit_cost=cost.after_plan if cost else None,
        )
    if larger := larger_batch(run):
        blank = _blank(
            "batch",
            f"{larger.factor} times the {'requests' if run.window.generator else 'batch'}",
            f"batch={larger.factor}",
        )
        yield _projected(run, blank, Target(batch=larger.factor), cost)
    sure_ids = {own.id for own in run.gains.sure}
    precision = next((own for fix, own in _PRECISIONS.items() if fix in sure_ids), None)
    for gpu in _other_gpus(run):
        name, is_faster = short_name(gpu.name or ""), _is_clearly_faster(gpu, run.projector.base.gpu)
        # Beside another form of the same model, the short name would say nothing.
        label = without_maker(gpu.name or "") if name in (run.projector.base.gpu.name or "") else name
        blank = replace(_blank("gpu", label, f"gpu={name}"), is_faster=is_faster)
        yield _projected(run, blank, Target(gpu), cost)
        if run.gains.sure_fixes and (precision != "fp8" or (usable(gpu, precision) or [""])[0] == precision):
            yield _projected(run, replace(blank, what_if=None, after_plan=True), Target(gpu, precision=precision), cost)
    if run.projector.base.has_batch:
        count = MACHINE_GPUS if run.projector.base.ranks == 1 else 2 * run.projector.base.ranks
        yield _projected(run, _blank("gpus", f"{count:,} GPUs", f"gpus={count}"), Target(gpus=count), cost)
