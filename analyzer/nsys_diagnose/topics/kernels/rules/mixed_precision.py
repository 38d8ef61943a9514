"""A model that computes in 32 bits, on a GPU with 16-bit tensor cores."""

from dataclasses import replace

import polars as pl

from nsys_diagnose.catalogue import families
from nsys_diagnose.catalogue.families import MATRIX_FAMILIES, Family
from nsys_diagnose.core import units
from nsys_diagnose.core.once import once
from nsys_diagnose.findings.rule import MAJORITY_SHARE
from nsys_diagnose.model.breakdown import Pass
from nsys_diagnose.model.fixes import ByScenario
from nsys_diagnose.program.description import PLAIN_CUDA, Advice
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.precision import (
    FROM_TF32,
    POINTWISE_LEFT,
    POINTWISE_LEFT_ALL_NARROW,
    at_this_size,
    half_left,
    with_its_result,
)
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule, pass_share
from nsys_diagnose.topics.kernels.traits import MAX_NARROW_SHARE, is_single

_MEMORY_BOUND = (Family.POINTWISE, Family.REDUCTION, Family.NORMALISATION, Family.DATA_MOVEMENT, Family.MATRIX_VECTOR)
# Traffic, in passes over the FP32 parameters. The optimizer's time is the trace's only measure of their size.
CAST_PASSES = 3
PLAIN_UPDATE_PASSES = ByScenario(3, 5, 8)  # SGD, from no momentum to momentum in separate kernels
ADAPTIVE_UPDATE_PASSES = ByScenario(7, 20, 60)  # Adam, from fused to one small kernel after another
_CHECK = "Check that the loss curve, or the accuracy, holds."
_CHECK_RESULTS = "Check that the accuracy holds."
_BF16: Advice = {
    "PyTorch": ('Run the forward pass and the loss under `torch.autocast("cuda", torch.bfloat16)`.', _CHECK),
    "TensorFlow": ("Set the `mixed_bfloat16` policy.", _CHECK),
    PLAIN_CUDA: ("Compute in `bfloat16`, and keep the parameters and the optimizer in 32 bits.", _CHECK),
}
_FP16: Advice = {
    "PyTorch": (
        'Run the forward pass and the loss under `torch.autocast("cuda", torch.float16)`; to train, scale the '
        "loss with a `GradScaler`. This GPU has no BF16.",
        _CHECK,
    ),
    "TensorFlow": ("Set the `mixed_float16` policy. This GPU has no BF16.", _CHECK),
    PLAIN_CUDA: ("Compute in `float16`, with loss scaling if you train. This GPU has no BF16.", _CHECK),
}


@once
def _casts(run: KernelNeeds) -> ByScenario:
    """In training, each weight is cast down and its gradient up again. As a share of the matrix kernels' time."""
    if not (run.program.trains and run.breakdown):
        return ByScenario(0, 0, 0)
    update_ns = float(run.breakdown.work.filter(pl.col("pass") == Pass.OPTIMIZER)["compute_ns"].sum())
    matrix_ns = sum(own.total_ns for own in run.kernels.groups if own.family in MATRIX_FAMILIES)
    is_plain = not run.traits.adaptive and "Adam" not in (run.program.optimizer.value if run.program.optimizer else "")
    passes = PLAIN_UPDATE_PASSES if is_plain else ADAPTIVE_UPDATE_PASSES
    return ByScenario(*(CAST_PASSES / own * update_ns / max(matrix_ns, 1) for own in passes))


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    """The few 32-bit kernels of a model that is in mixed precision already are there on purpose."""
    is_untold = (
        group.family in (*MATRIX_FAMILIES, Family.OTHER) and not is_single(group) and not families.precision(group.name)
    )
    if run.program.framework.runs_models and is_untold and run.traits.narrow_share <= MAX_NARROW_SHARE:
        return None
    if not run.program.framework.runs_models or not run.traits.computes_in_single or not is_single(group):
        return NO_HEADROOM
    if not (rates := group.rates):
        return None
    if "tensor_fp16" not in rates:
        return NO_HEADROOM
    if group.family in MATRIX_FAMILIES:
        left = with_its_result(half_left(group, rates), group)
    elif group.family in _MEMORY_BOUND:
        all_narrow = run.program.infers or run.traits.convolution_share >= MAJORITY_SHARE
        left = POINTWISE_LEFT_ALL_NARROW if all_narrow else POINTWISE_LEFT
    else:
        return NO_HEADROOM
    # Where cuDNN found no tensor-core kernel for a shape in TF32, it may find none in 16 bits.
    is_fallback = (
        group.family == Family.CONVOLUTION
        and run.traits.convolves_on_tensor_cores
        and not families.uses_tensor_cores(group.name)
    )
    left = at_this_size(ByScenario(1, FROM_TF32.expected, left.optimistic) if is_fallback else left, group)
    # The parameters and their gradients stay in 32 bits, and so does the input pipeline's work.
    affected = 1 - run.chains.by_parameter.get((group.name, *group.packed), 0) * run.program.trains
    affected *= 1 - pass_share(run, group, Pass.INPUT)
    now = (families.precision(group.name) or "fp32").upper()
    note = f"{group.family} in {now}, about {units.factor(1 / left.expected)} as fast in 16 bits"
    if group.family not in MATRIX_FAMILIES:
        note = f"{group.family} in {now}, which gains only on those of its tensors that become 16 bits"
    if is_fallback:
        note = f"convolution in {now} without the tensor cores that others here use, and 16 bits may not change that"
    casts = _casts(run) if group.family in MATRIX_FAMILIES else (0, 0, 0)
    with_casts = ByScenario(*(own + cast for own, cast in zip(left, casts, strict=True)))
    headroom = Headroom.leaving(with_casts, note, affected, kernel_speedup=1 / left.expected)
    has_bf16 = "tensor_bf16" in rates
    advice = _BF16 if has_bf16 else _FP16
    if run.program.infers:
        cast = f"Keep the model in 16 bits (`model.to(torch.{'bfloat16' if has_bf16 else 'float16'})`), "
        cast += "with any floating-point inputs."
        advice = {
            **advice,
            "PyTorch": (cast + " This GPU has no BF16." * (not has_bf16), _CHECK_RESULTS),
        }
    if not run.program.trains:
        advice = {**advice, PLAIN_CUDA: (f"Compute in `{'bfloat16' if has_bf16 else 'float16'}`.", _CHECK_RESULTS)}
    return replace(headroom, advice=advice)


RULE = KernelRule(
    id="mixed-precision",
    name="32-bit precision",
    title="Run the model in mixed precision",
    seen="whose 32-bit work would be shorter in 16 bits",
    why="Kernel names show 32-bit inputs. In 16 bits, matrix work has a higher peak, and the rest moves less data.",
    advice=_BF16,
    confirm="In a new trace, the 32-bit matrix kernels listed here should have given way to shorter ones.",
    headroom=_headroom,
    needs="kernel names that tell their precision, and a GPU that is known",
    assumption="matrix work runs on 16-bit tensor cores, as fast as libraries usually do",
)
