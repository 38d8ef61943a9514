"""A matrix product of the program's own, where a library has one."""

from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.catalogue.meanings import is_library
from nsys_diagnose.core import units
from nsys_diagnose.model.fixes import ByScenario
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.kernels import roofline
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.precision import reached_share
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule
from nsys_diagnose.topics.kernels.traits import is_hand_written_product

LOW_LIBRARY_RATE = 0.55  # of what the best kernels reach, on an awkward shape


def _in_fma_pipe(group: KernelGroup) -> float | None:
    """For a profile with no FLOP counts. In FP64, that pipe works only on addresses."""
    return group.profile.fma_active if group.profile and not group.profile.fp64_active else None


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    if group.family == Family.OTHER and not is_library(group.name):
        return None  # its name does not say what it computes
    if not is_hand_written_product(group):
        return NO_HEADROOM
    if group.profile and roofline.on_tensor_cores(group.profile):
        return NO_HEADROOM  # whoever writes and profiles such a kernel knows of cuBLAS, and wants its faults
    counted = roofline.arithmetic_share(group.profile) if group.profile else None
    if reached := _in_fma_pipe(group) if counted is None else counted:
        left = min(reached / roofline.PRACTICAL_TOP, 1)
        note = f"it reaches {units.percent(reached)} of the peak FLOP/s"
        note += " under Nsight Compute, going by its FMA pipe" * (counted is None)
        typical = min(max(reached / reached_share(group, "fp32"), left), left / LOW_LIBRARY_RATE)
        by_rate = ByScenario(min(left / LOW_LIBRARY_RATE, 1), min(typical, 1), left)
        return Headroom.leaving(by_rate, note, peak_share=reached)
    note = "its FLOP rate is not known, so neither is the gain; a library can be many times faster"
    return Headroom(1, note, assumption="the library's product is twice as fast", basis=Basis.ASSUMED)


RULE = KernelRule(
    id="hand-written-matmul",
    name="Hand-written matrix products",
    title="Replace the hand-written matrix multiply with a library's",
    seen="named as a matrix product, and from no known library",
    why="A library's product is tiled and pipelined for each GPU, which a hand-written one seldom matches.",
    advice=(
        "Call `cublasGemmEx`, or cuBLASLt or CUTLASS if a bias or an activation is fused in. If the kernel must "
        "stay, Nsight Compute's counters show what holds it back.",
    ),
    confirm="Time `cublasGemmEx` alone on matrices of the same size and type.",
    headroom=_headroom,
    needs="kernels whose names say what they compute. If one multiplies matrices, try a library's product",
    assumption="a library does the same product",
)
