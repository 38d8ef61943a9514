"""Attention written out as a product, a mask, a softmax and another product."""

from dataclasses import replace

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.core.once import once
from nsys_diagnose.model.fixes import ByScenario
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule

# A fused kernel keeps the scores on the chip, so the kernels between the products go.
PIECES_LEFT = ByScenario(pessimistic=0.08, expected=0, optimistic=0)
# It still does both products, without writing the scores; with a causal mask, it skips half of them.
PRODUCTS_LEFT = ByScenario(pessimistic=1, expected=0.85, optimistic=0.6)


_BY_OPERATOR = {
    catalogue.FALLEN_BACK_ATTENTION_OPERATOR: "`scaled_dot_product_attention` has fallen back to plain operators. Give "
    "it 4-dimensional inputs; under `sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)`, it warns of what else it needs.",
    catalogue.MULTI_HEAD_ATTENTION_OPERATOR: "Unless you use the weights that it returns, call `nn.MultiheadAttention` "
    "with `need_weights=False`: it uses a fused kernel only then.",
}
_WITH_A_CACHE = (
    'Call `torch.nn.functional.scaled_dot_product_attention`, or in Transformers pass `attn_implementation="sdpa"`. '
    "Set `is_causal=True` only for the prefill: in a decode step, it would let the token see only the first key."
)


@once
def _by_operator(run: KernelNeeds) -> tuple[str, ...] | None:
    """The action, where the trace names the operator that does the attention, or shows a KV cache."""
    ranges, gpu = run.timeline.host.ranges.select("label"), run.window.generator
    actions = [text for name, text in _BY_OPERATOR.items() if catalogue.named(ranges, "label", name).height]
    if gpu and gpu.tokens and not gpu.tokens.recomputes and run.program.framework.name == "PyTorch":
        actions.append(_WITH_A_CACHE)
    return tuple(actions[:1]) or None


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    if group.gpu is None:
        return None  # only a trace shows the order
    if not (share := run.chains.attention.get((group.name, *group.packed))):
        return NO_HEADROOM
    product = group.family in (Family.MATMUL, Family.MATRIX_VECTOR)
    left = PRODUCTS_LEFT if product else PIECES_LEFT
    note = "one of attention's products" if product else "a step around the products, which a fused kernel takes over"
    return replace(Headroom.leaving(left, note, share, attention_share=share), advice=_by_operator(run))


RULE = KernelRule(
    id="unfused-attention",
    name="Unfused attention",
    title="Use a fused attention kernel",
    seen="of unfused attention",
    why=(
        "In every layer, a matrix product is followed by a softmax and another product. Each piece is a launch, "
        "and most read or write all the scores, which number the queries times the keys."
    ),
    advice={
        "PyTorch": (
            "Call `torch.nn.functional.scaled_dot_product_attention` (PyTorch 2), with `is_causal=True` in place of a "
            'causal mask. In Transformers, pass `attn_implementation="sdpa"`.',
            "If you call it already, it has fallen back to plain operators: give it 4-dimensional inputs. "
            "`nn.MultiheadAttention` uses it only with `need_weights=False`.",
        ),
        "JAX": ('Call `jax.nn.dot_product_attention` with `implementation="cudnn"`, on 16-bit inputs.',),
        PLAIN_CUDA: ("Call a fused attention kernel, such as cuDNN's or FlashAttention's.",),
    },
    confirm="In a new trace, each layer should have one attention kernel (`flash`, `fmha` or `sdpa`), and no softmax.",
    headroom=_headroom,
    assumption="one fused kernel replaces each layer's pieces",
    launches_go=True,
    only_in=lambda run: run.chains.attention_spans,
)
