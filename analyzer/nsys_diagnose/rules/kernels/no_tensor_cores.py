"""Matrix work on the ordinary cores of a GPU that has tensor cores."""

from nsys_diagnose import units
from nsys_diagnose.kernels import families, roofline
from nsys_diagnose.kernels.groups import Group
from nsys_diagnose.kernels.peaks import flops_per_clock
from nsys_diagnose.rules.kernels.base import FINE, KernelRule, Loss
from nsys_diagnose.study import PLAIN_CUDA, Study


def _judge(study: Study, group: Group) -> Loss | None:
    if group.family not in families.MATRIX_FAMILIES:
        return FINE
    profile, rates = group.profile, flops_per_clock(group.capability)
    uses = roofline.on_tensor_cores(profile) if profile else families.uses_tensor_cores(group.name)
    if uses:
        return FINE
    if uses is None or not rates:
        return None
    double = families.precision(group.name) == "fp64"
    speed = rates.get("tensor_fp64", 0) / rates["fp64"] if double else rates["tensor_fp16"] / rates["fp32"]
    if speed <= 1:
        return FINE
    dram = (roofline.level_share(profile, "dram") if profile else None) or 0
    note = f"tensor cores have {units.factor(speed)} the peak" + ("" if double else " at 16 bits")
    return Loss(1 - max(1 / speed, min(dram / roofline.PRACTICAL_TOP, 1)), note)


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
