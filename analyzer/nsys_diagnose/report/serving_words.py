"""Wording of token generation."""

from nsys_diagnose.core import units
from nsys_diagnose.model.causes import CAUSES
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.model.serving import Generation, Serving, StepsOfKind
from nsys_diagnose.report.assets import LABELS, label

MIN_SHOWN_SHARE = 0.02
HEADINGS = ("Timed steps", "Requests", "Tokens", "Mean", "Median", "p99", "Tokens/s for each GPU", "Graph launches")
NOTE = "Each figure is for one step of one GPU. The rate holds while steps of that kind run."
_SOURCES = {"given": "as given", "shapes": "from operators' shapes", "uploads": "from the uploads"}


def _largest_loss(bottleneck: str) -> str:
    """The window's verdict also weighs the critical path, and can name another."""
    return "the largest loss is " * (bottleneck in CAUSES) + label(bottleneck)


def _kind(serving: Serving | None, kind: str) -> StepsOfKind | None:
    return next((row for row in serving.kinds if row.kind == kind), None) if serving else None


def _amount(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else units.figure(value) if value else "0"


def _decode(generation: Generation, row: StepsOfKind | None) -> str:
    mean, p50, p99 = map(units.duration, (generation.token_ns, generation.token_p50_ns, generation.token_p99_ns))
    each = units.figure(generation.tokens_per_s)
    text = f"Decode: {mean} a token (p50 {p50}, p99 {p99}), or {each} tokens/s for each sequence"
    if row and row.requests and row.tokens_per_s_per_gpu:
        requests = f"{_amount(row.requests)} request{'s' * (row.requests != 1)}"
        text += f" and, with {requests}, {_amount(row.tokens_per_s_per_gpu)} for each GPU"
    return f"{text}; {_largest_loss(generation.decode_bottleneck)}."


def _prefill(generation: Generation | None, serving: Serving | None) -> str:
    row, parts = _kind(serving, "prefill") or _kind(serving, "mixed"), []
    if row and row.tokens:
        rate = f", or {_amount(row.tokens_per_s_per_gpu)} tokens/s for each GPU" if row.tokens_per_s_per_gpu else ""
        parts.append(f"{units.duration(row.step_ns)} for a step of {_amount(row.tokens)} tokens{rate}")
    if generation and generation.first_token_ns and generation.first_token_max_ns:
        mean, worst = map(units.duration, (generation.first_token_ns, generation.first_token_max_ns))
        if not parts:
            at_worst = f" (at worst {worst})" * (worst != mean)
            parts.append(f"{mean} to the first token{at_worst}, from the prefill's first launch to its end")
        elif generation.first_token_max_ns > 2 * generation.first_token_ns:
            parts.append(f"such steps run back to back for up to {worst}")
        parts.append(f"{units.percent(generation.prefill_share or 0)} of the generation time")
    bottleneck = row.bottleneck if row else generation and generation.prefill_bottleneck
    return f"Prefill: {'; '.join([*parts, _largest_loss(bottleneck)])}." if bottleneck else ""


def lines(diagnosis: DiagnosisFields) -> list[str]:
    """For the first screen."""
    generation, serving = diagnosis.generation, diagnosis.serving
    decode = _decode(generation, _kind(serving, "decode")) if generation else ""
    return list(filter(None, [decode, _prefill(generation, serving)]))


def evidence(diagnosis: DiagnosisFields) -> str:
    found = diagnosis.generation or diagnosis.serving
    return LABELS["token_evidence"][found.evidence] if found else ""


def cells(row: StepsOfKind) -> list[tuple[float | None, str]]:
    """The value and the text under each of HEADINGS."""
    amounts = [(own, _amount(own)) for own in (row.count, row.requests, row.tokens)]
    times = [(own, units.duration(own)) for own in (row.step_ns, row.p50_ns, row.p99_ns)]
    return [*amounts, *times, *((own, _amount(own)) for own in (row.tokens_per_s_per_gpu, row.graph_launches))]


def main_parts(times_ns: dict[str, int], labelled: bool = True) -> str:
    total_ns = max(sum(times_ns.values()), 1)
    ranked = sorted(times_ns.items(), key=lambda item: -item[1])
    shown = ((name, time_ns / total_ns) for name, time_ns in ranked if time_ns >= MIN_SHOWN_SHARE * total_ns)
    return ", ".join(f"{label(name) if labelled else name} {units.percent(share)}" for name, share in shown)


def _roofs(serving: Serving) -> dict[str, str]:
    found = {}
    if serving.decode_mbu and serving.weight_bytes and serving.bytes_source:
        cache = f"{units.size(serving.kv_cache_bytes)} of KV cache" if serving.kv_cache_bytes else "no KV cache counted"
        read = f"{units.size(serving.weight_bytes)} of weights, with {cache}, {_SOURCES[serving.bytes_source]}"
        found["Decode's MBU"] = f"{units.percent(serving.decode_mbu)} of the memory's bandwidth: a step reads {read}."
    elif _kind(serving, "decode"):
        found["Decode's MBU"] = (
            "Not checkable: it needs steps of one position each, and the bytes that they read (--weight-bytes)."
        )
    if serving.prefill_mfu and serving.flops_source:
        found["Prefill's MFU"] = (
            f"{units.percent(serving.prefill_mfu)} of the peak, with FLOPs {_SOURCES[serving.flops_source]}."
        )
    elif row := _kind(serving, "prefill"):
        remedy = "Give --parameters: those that a token uses." if row.tokens else "Record operators' shapes."
        found["Prefill's MFU"] = f"Not checkable: a step's FLOPs are not known. {remedy}"
    return found


def facts(serving: Serving) -> dict[str, str]:
    found = {}
    if rate := serving.output_tokens_per_s_per_gpu:
        sharing = f" of the {serving.gpu_count:,} that share a step" * ((serving.gpu_count or 1) > 1)
        found["Output"] = f"{_amount(rate)} tokens/s for each GPU{sharing}, over all timed steps."
    if serving.speculates:
        found["Speculative decoding"] = "A step can give a request several tokens, so the rates are lower bounds."
    if serving.stolen_ns:
        lost = f"{units.duration(serving.stolen_ns)}, or {units.percent(serving.stolen_share or 0)} of their time"
        found["Lost to prefills"] = f"Running requests waited for other requests' prefills for at least {lost}."
    found |= _roofs(serving)
    if serving.host_ns:
        each_ns = sum(serving.host_ns.values()) / sum(row.count for row in serving.kinds)
        parts = main_parts(serving.host_ns, labelled=False)
        found["Waiting for the host"] = (
            f"{units.duration(each_ns)} in the mean step, allocation and initialisation aside: {parts}."
        )
    return found
