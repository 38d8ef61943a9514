"""Double precision on a GPU that has hardly any units for it."""

from nsys_diagnose.core import units
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.topics.kernels import roofline
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule

SLOW_RATIO = 16  # data-centre GPUs have half the FP32 rate; the others a 32nd or a 64th
MIN_PIPE_SHARE = 0.3  # a less busy FP64 pipe hides behind other work
_CHECK = "Check first that the results stay accurate enough; simulations often need FP64."


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    profile, rates = group.profile, group.rates
    if rates and rates["fp32"] < SLOW_RATIO * rates["fp64"]:
        return NO_HEADROOM
    if not rates or not profile or (profile.fp64_active is None and "fp64" not in profile.flops):
        return None
    counted = roofline.arithmetic_share(profile) if roofline.main_precision(profile) == "fp64" else None
    if profile.fp64_active is None and counted is None and profile.flops.get("fp64"):
        return None  # there is FP64 work, but no peak to hold it against
    if (busy := profile.fp64_active or counted or 0) < MIN_PIPE_SHARE:
        return NO_HEADROOM
    memory = profile.speed_of_light.get("memory", roofline.level_share(profile, "dram")) or 0
    note = (
        f"FP64 pipe at {units.percent(busy)} of its peak, which is 1/{rates['fp32'] // rates['fp64']} of the FP32 rate"
    )
    # A pipe that is the limit holds up everything else too, so then all but the memory's part is at stake.
    at_stake = 1 - rates["fp64"] / rates["fp32"] if busy >= roofline.LATENCY_BELOW else busy
    return Headroom(max(min(at_stake, 1 - memory / roofline.PRACTICAL_TOP), 0), note, {"fp64_pipe_share": busy})


RULE = KernelRule(
    id="slow-fp64",
    name="FP64 on a GPU that is slow at it",
    title="Replace FP64 with FP32",
    seen="held up by FP64 arithmetic",
    why="This GPU has very few FP64 units, and these kernels keep them busy.",
    advice={
        "PyTorch": ("Convert to `float32`: tensors made from NumPy arrays are `float64`.", _CHECK),
        PLAIN_CUDA: (
            "Use `float`, and write `1.0f` and `sqrtf`: one bare `1.0` promotes an expression to double.",
            _CHECK,
        ),
    },
    confirm="In a new profile the FP64 pipe should be idle.",
    headroom=_headroom,
)
