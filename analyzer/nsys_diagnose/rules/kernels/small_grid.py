"""Fewer blocks than the GPU has SMs."""

from nsys_diagnose import units
from nsys_diagnose.kernels import roofline
from nsys_diagnose.kernels.groups import Group
from nsys_diagnose.rules.kernels.base import FINE, KernelRule, Loss
from nsys_diagnose.study import PLAIN_CUDA, Study

MIN_FILL = 0.75  # libraries leave this much of the GPU idle on purpose, for better tiles


def _judge(study: Study, group: Group) -> Loss | None:
    if (fill := group.sm_fill) is None:
        return None
    if fill >= MIN_FILL:
        return FINE
    note = f"{units.count(group.blocks or 0, 'block')} for {group.sm_count} SMs"
    return Loss(min(1 - fill, roofline.headroom(group.profile)), note)


RULE = KernelRule(
    id="small-grid",
    name="Grids too small",
    title="Give small grids more blocks",
    seen="with fewer blocks than the GPU has SMs",
    why="A block runs on one SM, so the other SMs have nothing of this kernel to run.",
    advice={
        "PyTorch": ("Use a larger batch, or join small operations into one (`torch.bmm`, `torch._foreach_*`).",),
        "JAX": ("Use a larger batch, or `jax.vmap` over independent problems.",),
        PLAIN_CUDA: ("Split the work over more, smaller blocks, or run independent kernels on several streams.",),
    },
    confirm="Double the problem size: a kernel that leaves SMs empty takes hardly any longer.",
    judge=_judge,
)
