"""Values that do not fit in registers go through local memory."""

from nsys_diagnose import units
from nsys_diagnose.kernels import roofline
from nsys_diagnose.kernels.groups import Group
from nsys_diagnose.rules.kernels.base import FINE, KernelRule, Loss
from nsys_diagnose.study import PLAIN_CUDA, Study

MIN_SPILLS = 0.02  # of the instructions
SPILL_WEIGHT = 4  # an SM issues four instructions a cycle, but only one to memory


def _judge(study: Study, group: Group) -> Loss | None:
    if not (profile := group.profile) or (spills := profile.spill_share) is None:
        return None
    if spills < MIN_SPILLS:
        return FINE
    note = f"{units.percent(spills)} of the instructions go to local memory"
    return Loss(min(SPILL_WEIGHT * spills, roofline.headroom(profile, only_essential=True)), note)


RULE = KernelRule(
    id="register-spills",
    name="Register spills",
    title="Keep values out of local memory",
    seen="spilling to local memory",
    why="Spilled registers, and arrays that are indexed at run time, are loaded and stored like global memory.",
    advice={
        PLAIN_CUDA: (
            "Loosen `__launch_bounds__` or `-maxrregcount`, unroll less, and index local arrays by constants.",
        )
    },
    confirm="`nvcc -Xptxas -v` should report no spill stores.",
    judge=_judge,
)
