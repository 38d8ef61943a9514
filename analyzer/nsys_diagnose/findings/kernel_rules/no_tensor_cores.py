"""Matrix work on the ordinary cores of a GPU that has tensor cores."""

from nsys_diagnose.analysis.compute import roofline
from nsys_diagnose.analysis.compute.groups import KernelGroup
from nsys_diagnose.analysis.compute.peaks import flops_per_clock
from nsys_diagnose.core import units
from nsys_diagnose.findings.framework import PLAIN_CUDA
from nsys_diagnose.findings.kernel_rules.base import NO_HEADROOM, Headroom, KernelRule
from nsys_diagnose.model.catalogue import families


def _judge(group: KernelGroup) -> Headroom | None:
    if group.family not in families.MATRIX_FAMILIES:
        return NO_HEADROOM
    profile, rates = group.profile, flops_per_clock(group.capability)
    uses = roofline.on_tensor_cores(profile) if profile else families.uses_tensor_cores(group.name)
    if uses:
        return NO_HEADROOM
    if uses is None or not rates:
        return None
    double = families.precision(group.name) == "fp64"
    speed = rates.get("tensor_fp64", 0) / rates["fp64"] if double else rates["tensor_fp16"] / rates["fp32"]
    if speed <= 1:
        return NO_HEADROOM
    dram = (roofline.level_share(profile, "dram") if profile else None) or 0
    note = f"tensor cores have {units.factor(speed)} the peak" + ("" if double else " at 16 bits")
    return Headroom(1 - max(1 / speed, min(dram / roofline.PRACTICAL_TOP, 1)), note, {"peak_ratio": speed})


RULE = KernelRule(
    id="no-tensor-cores",
    name="Matrix work off the tensor cores",
    title="Move matrix work to the tensor cores",
    seen="doing matrix work without tensor cores",
    why="The tensor pipe is idle in these kernels or, where there are no counters, their names say so.",
    advice={
        "PyTorch": (
            'Run under `torch.autocast("cuda", torch.bfloat16)` (`float16` before Ampere), or allow TF32 with '
            '`torch.set_float32_matmul_precision("high")`. Check that accuracy holds.',
        ),
        "JAX": ("Compute in `bfloat16`, and do not set `jax_default_matmul_precision` to `highest`.",),
        "TensorFlow": ("Set the `mixed_bfloat16` or `mixed_float16` policy.",),
        PLAIN_CUDA: (
            "Call cuBLAS or CUTLASS with 16-bit inputs, or with `CUBLAS_TF32_TENSOR_OP_MATH`, if accuracy allows.",
        ),
    },
    confirm="In a new trace these kernels should give way to ones named for tensor cores (`s16816`, `xmma`, `nvjet`).",
    judge=_judge,
)
