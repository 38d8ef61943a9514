"""Warps that fetch whole sectors of global memory to use a few bytes of each."""

from nsys_diagnose import units
from nsys_diagnose.kernels import roofline
from nsys_diagnose.kernels.groups import Group
from nsys_diagnose.rules.kernels.base import FINE, KernelRule, Loss
from nsys_diagnose.study import PLAIN_CUDA, Study

MIN_WASTE = 0.25  # misaligned but contiguous access wastes a fifth


def _judge(study: Study, group: Group) -> Loss | None:
    if not (profile := group.profile) or (waste := profile.wasted_sector_share) is None:
        return None
    limit = roofline.bound(profile)
    if waste < MIN_WASTE or (limit and limit.by == roofline.COMPUTE):
        return FINE
    note = f"{units.percent(waste)} of the sectors requested from global memory are excess"
    return Loss(min(waste, roofline.headroom(profile, only_essential=True)), note)


RULE = KernelRule(
    id="uncoalesced-access",
    name="Uncoalesced access",
    title="Coalesce global memory access",
    seen="with uncoalesced access to global memory",
    why="Neighbouring threads touch distant addresses, so each request takes more sectors than its bytes need.",
    advice={
        PLAIN_CUDA: (
            "Let `threadIdx.x` run along the fastest dimension, store structures of arrays, or transpose through "
            "shared memory.",
        )
    },
    confirm="In a new profile, the Source page should show no excessive sectors on the hot lines.",
    judge=_judge,
)
