"""Attention written out as a product, a mask, a softmax and another product."""

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.model.fixes import ByScenario
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule, left_of_whole

# A fused kernel keeps the scores on the chip, so the kernels between the products go.
PIECES_LEFT = ByScenario(pessimistic=0.08, expected=0, optimistic=0)
# It still does both products, without writing the scores; with a causal mask, it skips half of them.
PRODUCTS_LEFT = ByScenario(pessimistic=1, expected=0.85, optimistic=0.6)


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    if group.gpu is None:
        return None  # only a trace shows the order
    if not (share := run.chains.attention.get((group.name, *group.packed))):
        return NO_HEADROOM
    product = group.family in (Family.MATMUL, Family.MATRIX_VECTOR)
    left = left_of_whole(PRODUCTS_LEFT if product else PIECES_LEFT, share)
    note = "one of attention's products" if product else "a pass over the scores, which a fused kernel never stores"
    return Headroom.leaving(left, note, attention_share=share)


RULE = KernelRule(
    id="unfused-attention",
    name="Unfused attention",
    title="Use a fused attention kernel",
    seen="of unfused attention",
    why=(
        "In every layer, a matrix product is followed by a softmax and another product. Each piece reads or writes "
        "all the scores, whose number grows with the square of the sequence length."
    ),
    advice={
        "PyTorch": (
            "Call `torch.nn.functional.scaled_dot_product_attention`, with `is_causal=True` in place of a causal "
            'mask. In Transformers, pass `attn_implementation="sdpa"`.',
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
)
