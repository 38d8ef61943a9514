"""Each token runs the model on the whole sequence again."""

from math import prod

from nsys_diagnose.core import units
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import fact
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.rule import NotCheckable, Recommendation
from nsys_diagnose.hardware.peaks import peak_bytes_per_s
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import ByScenario, Shorten
from nsys_diagnose.model.operators import TYPE_BYTES, OperatorFamily
from nsys_diagnose.model.trace import COMPUTE_KINDS
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.kernels.traits import TraitNeeds
from nsys_diagnose.topics.serving.step_work import PRODUCTS, StepWork, decode_work

LEAST_KERNEL_NS = 2 * units.US  # what a kernel takes on one position
READING_SHARE = ByScenario(0.4, 0.6, 0.85)  # of the peak bandwidth, at which products of one row read their weights
LEFT_BY_PRECISION = 0.5  # such products are bound by memory, so 16 bits halve their time and do no more
_KEEP = "Keep each layer's keys and values, and give the model only the newest token"
_EFFECT = " That shortens each token after the first, and the cache takes memory."
_ACTIONS = {
    "PyTorch": (f"{_KEEP}. In Transformers, pass `use_cache=True`, and hand `past_key_values` back.{_EFFECT}",),
    PLAIN_CUDA: (f"{_KEEP}.{_EFFECT}",),
}


def _recomputed_ns(run: TraitNeeds) -> int:
    gpus = (gpu for gpu in run.window.gpus if gpu.tokens and gpu.tokens.recomputes)
    return sum((gpu.tokens.decode & gpu.pieces(Reason.COMPUTE)).total_ns for gpu in gpus if gpu.tokens)


def _weight_bytes(work: StepWork) -> float | None:
    """A product's last operand is its weights."""
    if not work.covered(OperatorFamily.MATMUL, *PRODUCTS):
        return None
    products = (own for own in work.operators.matrix_groups if own.family == OperatorFamily.MATMUL and own.shapes)
    sizes = (own.count * prod((own.shapes or ())[-1]) * TYPE_BYTES.get(own.precision or "", 4) for own in products)
    return sum(sizes) / work.steps.height


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    gpu, work = run.window.generator, decode_work(run)
    assert gpu and gpu.tokens and work
    size_bytes, peak = _weight_bytes(work), peak_bytes_per_s(gpu.device, run.job)
    reading_ns = size_bytes / peak * units.SECOND if size_bytes and peak else 0
    least_ns = LEAST_KERNEL_NS * sum(own.launches for own in work.kernels)
    won = ByScenario(*(max(1 - (least_ns + reading_ns / share) / work.compute_ns, 0) for share in READING_SHARE))
    decoding = {own.index: own.tokens.decode & own.pieces(Reason.COMPUTE) for own in run.window.gpus if own.tokens}
    in_shapes, length = gpu.tokens.recomputes == "shapes", gpu.tokens.length
    return Recommendation(
        title="Use a KV cache",
        seen=f"Each token runs the model on {f'all {length:,} positions' if length else 'the whole sequence'} again, "
        "where one would do.",
        why="The model's input is one position longer in each step."
        if in_shapes
        else "Most pointwise kernels have the same few blocks more in each step, as for an input that grows by one "
        "position. With a cache, only those that work on the cache would.",
        confidence="measured" if in_shapes else "inferred",
        facts=(fact("Weights", units.size(size_bytes) if size_bytes else None, weight_bytes=size_bytes),),
        actions=run.program.framework.actions(_ACTIONS),
        confirm="In a new trace, the model's input should be one position long in every step but the first.",
        # A cache removes no launch. Only at best does the host's time beside the kernels shrink with them.
        fixes=(
            Shorten(decoding, won._replace(optimistic=0), only=COMPUTE_KINDS, least_left=LEFT_BY_PRECISION),
            Shorten(decoding, ByScenario(0, 0, won.optimistic), least_left=LEFT_BY_PRECISION),
        ),
        basis=Basis.BOUNDED,
        assumption="each step works on one position, and the cache's own launches cost nothing",
    )


def _not_checkable(run: TraitNeeds) -> NotCheckable | None:
    return (
        NotCheckable("What happens inside CUDA graphs was not recorded.")
        if run.opaque_graph_ns and run.window.generator
        else None
    )


RULE = LedgerRule(
    "missing-kv-cache",
    "Generation with no KV cache",
    Cause.COMPUTE,
    _recommend,
    _not_checkable,
    inside_kernels_ns=_recomputed_ns,
)
