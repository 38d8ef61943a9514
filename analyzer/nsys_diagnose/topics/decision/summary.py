"""Which option wins, in a sentence."""

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.core import units
from nsys_diagnose.core.text import sentence_case
from nsys_diagnose.findings.rule import MAJORITY_SHARE
from nsys_diagnose.model.causes import CAUSES, Cause
from nsys_diagnose.model.decision import Option, OptionKind
from nsys_diagnose.model.options import DEFAULT_CURRENCY
from nsys_diagnose.model.speedup import BOUNDING_METHODS
from nsys_diagnose.topics.contention import cpu_contention, shared_gpu
from nsys_diagnose.topics.decision.options import OptionNeeds, outruns_loader
from nsys_diagnose.topics.projections import small_batch
from nsys_diagnose.topics.projections.caveats import NEEDS_REWRITING
from nsys_diagnose.topics.verdict.ranking import FASTER_GPU

WORTH_ACTING = 1.15  # a plan, or a saving in price, that gains less does not decide anything
WORTH_BUYING = 1.5  # a faster GPU seldom costs less than this much more
USUAL_UPGRADE = "gpu=H100"
_NEEDS = {cpu_contention.RULE.id: "more CPUs", shared_gpu.RULE.id: "this one to itself"}


def _gain(option: Option) -> float:
    return option.speedup.expected if option.speedup else 0


def _a(option: Option) -> str:
    """Model names are read letter by letter."""
    return f"{'an' if option.label[0] in 'AEFHILMNORSX' else 'a'} {option.label}"


def _upgrade(offered: list[Option]) -> Option | None:
    """The usual one if it is a clear step up, and else the fastest."""
    gpus = [
        own for own in offered if own.kind == "gpu" and own.is_faster and not own.after_plan and own.fits is not False
    ]
    known = [own for own in gpus if own.speedup]
    return next((own for own in known if own.what_if == USUAL_UPGRADE), (known or gpus)[-1] if gpus else None)


def _on_hardware(run: OptionNeeds, gpu: Option | None) -> str:
    if gpu is None:
        return "None of the usual GPUs is faster."
    if gpu.speedup is None and any(own.label == FASTER_GPU for own in run.gains.not_worth_doing):
        return "A faster GPU would gain next to nothing as the program stands."
    if gpu.speedup is None:
        return "The trace cannot tell what a faster GPU would gain."
    gain = f"{sentence_case(_a(gpu))} would gain {units.factor(_gain(gpu))}"
    gain += " with the kernels rewritten for it" * (NEEDS_REWRITING in gpu.notes)
    gain += " if the wait for a batch gets no longer" * outruns_loader(run, _gain(gpu))
    if gpu.next_bottleneck and gpu.next_bottleneck != Cause.COMPUTE:
        is_slowed = run.capture.slowing_options and gpu.next_bottleneck in (Cause.LAUNCH_OVERHEAD, Cause.HOST_CODE)
        limit = CAUSES[gpu.next_bottleneck].label + ", which this profiler inflates," * bool(is_slowed)
        limit += " time" * (gpu.next_bottleneck == Cause.UNEXPLAINED)
        is_copying = gpu.next_bottleneck in (Cause.H2D_TRANSFER, Cause.D2H_TRANSFER)
        if next(iter(gpu.next_path), None) == Cause.COMPUTE:
            return f"{gain}; {limit} would soon limit a faster one."
        return f"{gain}{' if its copies are no faster' * is_copying}, with {limit} as the limit."
    if gpu.break_even_price:
        price = units.money(gpu.break_even_price, run.job.currency or DEFAULT_CURRENCY)
        return f"{gain}, which pays below {price} an hour."
    return f"{gain}."


def _cheapest(run: OptionNeeds, offered: list[Option], now: float | None) -> tuple[Option | None, str]:
    """Given prices: the GPU on which the work costs clearly least, once the plan is carried out."""
    has_plan = any(own.after_plan and own.unit_cost for own in offered)
    stays = next((own.unit_cost for own in offered if own.kind == "fix" and has_plan), now)
    priced = [
        own
        for own in offered
        if own.kind == "gpu" and own.after_plan == has_plan and own.unit_cost and own.fits is not False
    ]
    if not (best := min(priced, key=lambda own: own.unit_cost or 0, default=None)) or not (stays and best.unit_cost):
        return None, ""
    when = "After the plan, at" if has_plan else "At"
    if stays / best.unit_cost < WORTH_ACTING:
        return None, f" {when} your prices, no other GPU does the work for clearly less."
    return best, f" {when} your prices, {_a(best)} does the work for {units.percent(1 - best.unit_cost / stays)} less."


def decide(run: OptionNeeds, offered: list[Option], cost_now: float | None) -> tuple[OptionKind | None, str]:
    if run.window.share(Cause.WAITING_FOR_REQUESTS) > MAJORITY_SHARE:
        return None, "Buy nothing: the GPU mostly waits for requests. More load, or a cheaper GPU, lowers the cost."
    if run.pace:
        return None, "Buy nothing: the loop waits for its input, which sets its throughput."
    plan, upgrade, (cheapest, by_price) = run.gains.plan, _upgrade(offered), _cheapest(run, offered, cost_now)
    fixed, hardware = plan[-1].expected_so_far if plan else 1, _on_hardware(run, upgrade) + by_price
    rough = "roughly " * bool(plan and plan[-1].speedup.method in BOUNDING_METHODS)
    if plan and plan[-1].speedup.method == "ceiling" and units.factor(fixed) == units.factor(plan[-1].speedup.high):
        rough = "at most "
    by_plan = f"the plan gains {rough}{units.factor(fixed)}" if plan else "no fix gains much"
    run_ns = sum(gpu.timeline.extent.length_ns for gpu in run.window.gpus)
    by_plan += " in the analysed window" * bool(plan and run.window.total_ns < MAJORITY_SHARE * run_ns)
    batch = next((own for own in offered if own.kind == "batch" and own.fits is not False), None)
    leads = run.window.generator or any(own.id == small_batch.RULE.id for own in run.gains.findings[:1])
    gets_worse = any(own.recommendation.grows_with_batch for own in run.detections)
    if batch and batch.speedup and leads and not gets_worse and batch.speedup.low > max(fixed, WORTH_ACTING):
        gain = (
            f"{batch.label} would give {units.factor(_gain(batch))} the throughput{', if that fits' * (not batch.fits)}"
        )
        return "batch", f"Batch first: {gain}; {by_plan}. {hardware}"
    if run.replay and plan and (sure := 1 / run.replay.time_left(run.gains.sure_fixes)) >= WORTH_ACTING:
        given = " and ".join(_NEEDS[step.finding] for step in plan if step.finding in _NEEDS)
        gain = f"{by_plan} with no new GPU{given and f', given {given}'}"
        if fixed >= WORTH_ACTING * sure:
            gain += f", of which {units.factor(sure)} is predicted and the rest assumed"
        return "fix", f"Fix first: {gain}. {hardware}"
    if run.kernels.opaque_graph_ns > MAJORITY_SHARE * run.window.working_ns:
        unseen = "most of the time is inside CUDA graphs, whose kernels were not recorded"
        return None, f"Capture again before you buy: {unseen}, so a fix may be hidden there."
    if fixed >= WORTH_ACTING:
        by_plan = f"the trace cannot tell how much of the plan's {units.factor(fixed)} is real"
        if not upgrade or (upgrade.known_share or 0) < MAJORITY_SHARE or _gain(upgrade) < WORTH_BUYING:
            return None, f"Try the fixes before you buy: {by_plan}. {hardware}"
    if cheapest or (upgrade and _gain(upgrade) >= WORTH_BUYING and not by_price):
        unknown_ns = sum(own.total_ns for own in run.kernels.groups if own.family == Family.OTHER and not own.profiles)
        if not cheapest and unknown_ns > MAJORITY_SHARE * run.window.working_ns:
            return None, f"Profile the kernels before you buy: nothing shows whether they could be faster. {hardware}"
        return "gpu", f"Buy, if it must go faster: {by_plan}. {hardware}"
    return None, f"Nothing clearly wins: {by_plan}. {hardware}"
