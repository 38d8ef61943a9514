"""Pointwise kernels in a row each read and write the whole tensor."""

from nsys_diagnose import units
from nsys_diagnose.kernels import families, roofline
from nsys_diagnose.kernels.groups import Group
from nsys_diagnose.rules.kernels.base import FINE, KernelRule, Loss
from nsys_diagnose.study import PLAIN_CUDA, Study


def _judge(study: Study, group: Group) -> Loss | None:
    if group.gpu is None:
        return None  # only a trace shows the order
    limit = roofline.bound(group.profile) if group.profile else None
    if group.family != families.POINTWISE or not group.chained_ns or (limit and limit.by == roofline.COMPUTE):
        return FINE
    share = group.chained_ns / group.total_ns
    return Loss(share, f"{units.percent(share)} of its time directly follows another pointwise kernel")


RULE = KernelRule(
    id="fusable-chain",
    name="Memory-bound chains",
    title="Fuse chains of pointwise kernels",
    seen="in chains of pointwise operations",
    why="Each link of a chain moves its tensors through memory again. Fused, they move once, if one feeds the next.",
    advice={
        "PyTorch": (
            "Wrap the module in `torch.compile`, which fuses such chains, or use the library's fused operation.",
        ),
        "JAX": ("Bring the operations under one `jax.jit`, so that XLA can fuse them.",),
        "TensorFlow": ("Use `tf.function(jit_compile=True)`, so that XLA can fuse them.",),
        PLAIN_CUDA: ("Merge the kernels, and keep intermediate values in registers.",),
    },
    confirm="A new trace should show fewer pointwise kernels, with less time in all.",
    judge=_judge,
)
