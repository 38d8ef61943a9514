"""Each token reads all the weights at nearly the memory's full rate, so no tuning helps."""

from typing import NamedTuple

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Span
from nsys_diagnose.core.once import once
from nsys_diagnose.core.units import SECOND
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.rule import NotCheckable, Recommendation, TraceNeeds
from nsys_diagnose.hardware.peaks import peak_bytes_per_s
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import ByScenario, Shorten
from nsys_diagnose.model.trace import HOST_COPY_KINDS
from nsys_diagnose.program.copies import total_bytes
from nsys_diagnose.topics.kernels.roofline import PRACTICAL_TOP
from nsys_diagnose.topics.kernels.traits import TraitNeeds

MAX_CREDIBLE = 1.0  # above the roof, a token does not read all that was uploaded, as in a mixture of experts

AT_THE_ROOF = 0.6  # of the peak; well-tuned decoding reaches 0.6 to 0.9, and below that other things are in the way
# Of the time in which weights are read, when they have half the bytes. Unpacking them takes some of it back.
SAVED = ByScenario(pessimistic=0.3, expected=0.42, optimistic=0.5)


class DecodeRoof(NamedTuple):
    weight_bytes: int
    """What was uploaded before the first prefill or token."""
    bytes_per_s: float
    """The rate of reading them while the GPU computes a token."""
    roof_share: float
    compute_ns: int
    """The compute in all the window's decode steps."""


@once
def decode_roof(run: TraceNeeds) -> DecodeRoof | None:
    gpu = run.window.leader
    if gpu is None or gpu.tokens is None or gpu.loop is None or not (peak := peak_bytes_per_s(gpu.device, run.job)):
        return None
    before = gpu.timeline.ops_in(Span(gpu.timeline.extent.start_ns, int(gpu.loop.starts_ns[0])))
    uploaded, downloaded = (total_bytes(before.filter(kind=int(kind))) for kind in HOST_COPY_KINDS)
    decode = gpu.tokens.decode
    token_ns = (decode & gpu.ledger.pieces[Reason.COMPUTE]).total_ns / len(gpu.tokens.token_ns)
    if uploaded <= downloaded or not token_ns:
        return None
    bytes_per_s = (uploaded - downloaded) / token_ns * SECOND
    share = bytes_per_s / peak
    compute_ns = (decode & gpu.pieces(Reason.COMPUTE)).total_ns
    return DecodeRoof(uploaded - downloaded, bytes_per_s, share, compute_ns) if share <= MAX_CREDIBLE else None


def _reading_ns(run: TraitNeeds) -> int:
    """The time that reading the weights takes at a well-tuned kernel's rate, over all GPUs."""
    roof = decode_roof(run)
    if roof is None or roof.roof_share < AT_THE_ROOF:
        return 0
    return round(roof.compute_ns * min(roof.roof_share / PRACTICAL_TOP, 1) * len(run.window.gpus))


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    roof = decode_roof(run)
    assert roof is not None
    decoding = {gpu.index: gpu.tokens.decode & gpu.pieces(Reason.COMPUTE) for gpu in run.window.gpus if gpu.tokens}
    return Recommendation(
        title="Quantise the weights further, or decode more sequences at once",
        seen=(
            f"Each token reads about {units.size(roof.weight_bytes)} of weights at {units.rate(roof.bytes_per_s)}, "
            f"which is {units.percent(roof.roof_share)} of this GPU's memory bandwidth."
        ),
        why=(
            "Decoding reads every weight once for each token, so at this rate no tuning of kernels or launches helps. "
            "The weights' size is taken from the bytes that were uploaded before the first token."
        ),
        confidence="likely",
        facts=(
            fact(
                "Memory bandwidth utilisation (MBU)",
                f"about {units.percent(roof.roof_share)} of the peak while the GPU computes",
                weight_bytes=roof.weight_bytes,
                bytes_per_s=roof.bytes_per_s,
                roof_share=roof.roof_share,
            ),
        ),
        actions=(
            "For faster tokens, use weights of fewer bits, and check that quality holds. The trace does not show how "
            "many they have now; the gain is a little under the old size over the new.",
            "For more tokens a second, decode several sequences in one batch, or use speculative decoding: each "
            "reading of the weights then gives several tokens.",
        ),
        confirm="Decode two sequences at once: a step should take hardly any longer.",
        fixes=(Shorten(decoding, SAVED.times(min(roof.roof_share / PRACTICAL_TOP, 1))),),
        assumption="the weights take half the bytes",
    )


def _not_checkable(run: TraitNeeds) -> NotCheckable | None:
    if decode_roof(run):
        return None
    if run.window.leader and run.window.leader.tokens:
        return NotCheckable("The uploads in this capture do not show how many bytes a token reads.")
    model_families = (Family.MATMUL, Family.MATRIX_VECTOR, Family.ATTENTION, Family.GRAPH)
    has_model = any(group.family in model_families for group in run.kernels.groups)
    if has_model and not (run.program.trains or run.traits.convolves):
        return NotCheckable("If this program generates tokens, their steps were not recognised.")
    return None


def _remark(run: TraitNeeds) -> str | None:
    if roof := decode_roof(run):
        return f"Decoding reads the weights at about {units.percent(roof.roof_share)} of the memory's bandwidth."
    return "These are not the kernels of token generation."


RULE = LedgerRule(
    "memory-bound-decode",
    "Memory-bound decoding",
    Cause.COMPUTE,
    _recommend,
    _not_checkable,
    _remark,
    inside_kernels_ns=_reading_ns,
)
