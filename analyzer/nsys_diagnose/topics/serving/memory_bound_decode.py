"""Each decode step reads all the weights for a few tokens, so the memory's rate sets its time."""

from dataclasses import replace
from typing import NamedTuple, Protocol

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import heaviest
from nsys_diagnose.core.once import once
from nsys_diagnose.findings import names
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE, NotCheckable, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import ByScenario, HostMeanwhile, Shorten
from nsys_diagnose.model.result import Fact
from nsys_diagnose.topics.kernels.roofline import PRACTICAL_TOP
from nsys_diagnose.topics.kernels.traits import TraitNeeds
from nsys_diagnose.topics.projections.batches import BatchNeeds, batch_curve
from nsys_diagnose.topics.serving.step_work import (
    PRODUCTS,
    DecodeBytes,
    StepKernel,
    StepWork,
    decode_bytes,
    decode_work,
    launches_of,
)

AT_THE_ROOF = 0.6  # of the peak; well-tuned decoding reaches 0.6 to 0.9, and below that other things are in the way
# Of the time in which weights are read, when they have half the bytes. Unpacking them takes some of it back.
SAVED = ByScenario(pessimistic=0.3, expected=0.42, optimistic=0.5)
# So many tokens do 64 FLOPs for each 16-bit weight's two bytes. No GPU with tensor cores has so few FLOPs for a byte.
MAX_FEW_TOKENS = 32
MIN_STREAMING_NS = 20 * units.US  # a shorter product spends much of its time starting and draining
MIN_WIDE_SHARE = 0.05  # of a step's compute; unquantised products with less, such as routers, are best left
_BITS = {"fp4": 4, "fp8": 8, "int8": 8, "fp16": 16, "bf16": 16, "tf32": 32, "fp32": 32}
_SOURCES = {
    "given": "The sizes are those that you gave.",
    "shapes": "The sizes are from the operators' shapes.",
    "uploads": "The weights' size is taken from the bytes that were uploaded before the first token.",
}
_WIDE = (
    "Quantise {} too, when the checkpoint is made. That shortens each token and raises throughput. Check that quality "
    "holds, and that the engine loads it."
)


class Reading(NamedTuple):
    """The part of a decode step that goes to reading memory."""

    work: StepWork
    size: DecodeBytes | None
    products: list[StepKernel]
    """Empty where the trace does not tell them from the other kernels."""
    share: float
    """Of the step's compute."""


def _batch(work: StepWork) -> float | None:
    counts = work.steps["decode_requests"]
    return None if counts.null_count() else float(counts.sum() / len(counts))


@once
def _reading(run: TraitNeeds) -> Reading | None:
    gpu, work, size = run.window.generator, decode_work(run), decode_bytes(run)
    if gpu is None or gpu.tokens is None or gpu.tokens.recomputes or work is None or not work.compute_ns:
        return None
    products = [own for own in work.kernels if own.family in PRODUCTS]
    if size and (roof_share := size.roof_share(work.compute_ns)):
        return Reading(work, size, products, min(roof_share / PRACTICAL_TOP, 1)) if roof_share >= AT_THE_ROOF else None
    has_few = not gpu.tokens.speculates and (_batch(work) or MAX_FEW_TOKENS + 1) <= MAX_FEW_TOKENS
    products = [
        own
        for own in products
        if (has_few or own.family == Family.MATRIX_VECTOR) and own.time_ns >= MIN_STREAMING_NS * own.launches
    ]
    share = min(sum(own.time_ns for own in products) / work.compute_ns, 1)
    return Reading(work, None, products, share) if share > MAJORITY_SHARE else None


def _decoding(run: TraitNeeds) -> dict[int, Spans]:
    return {gpu.index: gpu.tokens.decode & gpu.pieces(Reason.COMPUTE) for gpu in run.window.gpus if gpu.tokens}


def _reading_ns(run: TraitNeeds) -> int:
    reading = _reading(run)
    return round(reading.share * sum(spans.total_ns for spans in _decoding(run).values())) if reading else 0


def _bits(work: StepWork, kernel: StepKernel) -> int | None:
    return _BITS.get(work.precision_of(kernel.name) or "")


def _seen(reading: Reading) -> tuple[str, str, Fact | None]:
    work, size, batch = reading.work, reading.size, _batch(reading.work)
    few = f" for only {units.count(round(batch), 'request')}" if batch else ""
    if size is None:
        seen = f"Matrix products{few} take {units.percent(reading.share)} of a decode step's compute."
        why = (
            "With so few tokens, a product does too little arithmetic for each weight to be bound by anything but "
            "reading it. The trace does not give the bytes: --weight-bytes would show how near the peak that is."
        )
        return seen, why, None
    rate, share = size.total / work.compute_ns * units.SECOND, size.roof_share(work.compute_ns) or 0
    cache = f" and {units.size(size.kv_cache_bytes)} of KV cache" if size.kv_cache_bytes else ""
    seen = (
        f"Each decode step reads about {units.size(size.weight_bytes)} of weights{cache}{few}, at {units.rate(rate)}, "
        f"which is {units.percent(share)} of this GPU's memory bandwidth while it computes."
    )
    why = f"At this rate, tuning kernels or launches has little left to give. {_SOURCES[size.source]}"
    value = f"about {units.percent(share)} of the peak while the GPU computes"
    numbers = {"weight_bytes": size.weight_bytes, "kv_cache_bytes": size.kv_cache_bytes, "bytes_per_s": rate}
    return seen, why, fact("Memory bandwidth in use", value, **numbers, roof_share=share)


class DecodeNeeds(TraitNeeds, BatchNeeds, Protocol):
    pass


def _twice_the_requests(run: DecodeNeeds) -> Fact | None:
    if not (doubled := next((point for point in batch_curve(run) if point.batch == 2), None)):
        return None
    value = (
        f"about {units.factor(doubled.throughput)} the tokens a second, in steps {units.factor(doubled.latency)} "
        "as long, if the model is dense and their KV cache fits"
    )
    return fact("Twice the requests", value, throughput_ratio=doubled.throughput, latency_ratio=doubled.latency)


def _recommend(run: DecodeNeeds, cost: TimeCost) -> Recommendation:
    reading, setting = _reading(run), run.program.framework.setting
    assert reading and run.window.generator and run.window.generator.tokens
    work, size, products = reading.work, reading.size, reading.products
    seen, why, roof = _seen(reading)
    cache_share = (size.kv_cache_bytes or 0) / size.total if size else work.time_ns(Family.ATTENTION) / work.compute_ns
    weights_share = reading.share * (1 - cache_share) if size else reading.share
    bits = heaviest((_bits(work, own), own.time_ns) for own in products)
    more = (setting("concurrency"), *[setting("speculation")] * (not run.window.generator.tokens.speculates))
    more += (setting("kv_cache"),) * (cache_share >= MIN_ACTION_SHARE)
    twice = _twice_the_requests(run)
    if twice and _batch(work):
        seen += f" Twice as many would give about {units.factor(twice.numbers['throughput_ratio'])} the throughput."
    proposed = Recommendation(
        title="Decode more requests at once, or quantise the weights",
        seen=seen,
        why=why,
        confidence="likely" if size else "inferred",
        facts=(roof, twice),
        actions=(setting("weights"), *more),
        confirm="Decode twice as many sequences at once: a step should take far less than twice as long.",
        fixes=(Shorten(_decoding(run), SAVED.times(weights_share), host=HostMeanwhile.MAY_WAIT),),
        assumption="the weights take half the bytes",
    )
    wide = [own for own in products if bits and bits <= 8 < (_bits(work, own) or 0)]
    wide_share = sum(own.time_ns for own in wide) / work.compute_ns
    if wide_share >= MIN_WIDE_SHARE:
        main = max(wide, key=lambda own: own.time_ns)
        what = "the output head" if main.is_last_product and round(main.launches) == 1 else "the remaining products"
        value = f"{what} ({names.kernel(main.name)}), at {units.percent(wide_share)} of a decode step's compute"
        left = fact(f"Left unquantised beside {bits}-bit weights", value, share=wide_share)
        return replace(
            proposed,
            title=f"Decode more requests at once, and quantise {what}",
            facts=(*proposed.facts, left),
            actions=(more[0], _WIDE.format(what), *more[1:]),
            fixes=(
                Shorten(
                    {gpu.index: launches_of(gpu, wide) for gpu in run.window.gpus}, SAVED, host=HostMeanwhile.MAY_WAIT
                ),
            ),
            assumption=f"the weights of {what} take half the bytes; more requests would add to that",
        )
    if bits == min(_BITS.values()):
        return replace(proposed, title="Decode more requests at once", actions=more, fixes=(), is_the_limit=True)
    return proposed


def _not_checkable(run: TraitNeeds) -> NotCheckable | None:
    tokens = run.window.generator.tokens if run.window.generator else None
    if tokens and (decode_bytes(run) or tokens.recomputes):
        return None
    if tokens and len(tokens.token_ns):
        return NotCheckable("The trace does not show how many bytes a decode step reads: give --weight-bytes.")
    model_families = (Family.MATMUL, Family.MATRIX_VECTOR, Family.ATTENTION, Family.GRAPH)
    has_model = any(group.family in model_families for group in run.kernels.groups)
    if has_model and not (run.program.trains or run.traits.convolves):
        return NotCheckable("No decode steps were recognised.")
    return None


def _remark(run: TraitNeeds) -> str | None:
    size, work = decode_bytes(run), decode_work(run)
    if size and work and (share := size.roof_share(work.compute_ns)):
        return f"While it computes, decoding uses about {units.percent(share)} of the memory's bandwidth."
    return None if work else "These are not the kernels of token generation."


RULE = LedgerRule[DecodeNeeds](
    "memory-bound-decode",
    "Memory-bound decoding",
    Cause.COMPUTE,
    _recommend,
    _not_checkable,
    _remark,
    inside_kernels_ns=_reading_ns,
)
