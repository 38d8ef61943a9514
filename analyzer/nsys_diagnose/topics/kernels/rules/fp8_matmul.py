"""Large 16-bit products, on a GPU with FP8 tensor cores."""

from nsys_diagnose.catalogue import families
from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.catalogue.meanings import is_library
from nsys_diagnose.core import units
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.precision import fp8_left
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule

MIN_PRODUCT_NS = 100 * units.US  # beside a shorter one, the kernels that scale and cast its inputs take what it gains
_ACCURACY = (
    "FP8 keeps 2 or 3 bits of mantissa, so results change: check the loss curve, or the accuracy, before you keep it."
)


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    program = run.program
    # Decoding is bound by reading the weights, and has a finding of its own.
    if (
        group.family != Family.MATMUL
        or not program.framework.runs_models
        or not program.precision
        or run.window.generator
    ):
        return NO_HEADROOM
    if not {program.precision.value, families.precision(group.name) or "fp16"} <= {"fp16", "bf16"}:
        return NO_HEADROOM
    if not (group.gpu and group.rates):
        return None
    is_large = group.total_ns >= MIN_PRODUCT_NS * group.count and is_library(group.name)
    if not (is_large and (left := fp8_left(group.gpu, group.total_ns / group.count))):
        return NO_HEADROOM
    note = f"about {units.factor(1 / left.expected)} as fast in FP8"
    return Headroom.leaving(left, note, kernel_speedup=1 / left.expected)


RULE = KernelRule(
    id="fp8-matmul",
    name="16-bit products on a GPU with FP8",
    title="Run the large matrix products in FP8, if accuracy allows",
    seen="doing large 16-bit matrix products",
    why="This GPU has twice the peak in FP8. Libraries reach less of it, and the inputs must be scaled and cast.",
    advice={
        "PyTorch": (
            "Convert the large linear layers with torchao's `float8` recipes, under `torch.compile` so that the "
            "casts are fused, or use Transformer Engine. Leave the first and the last layer in 16 bits.",
            _ACCURACY,
        ),
        PLAIN_CUDA: ("Use Transformer Engine's FP8 layers for the large products.", _ACCURACY),
    },
    confirm="In a new trace, the products should have `e4m3`, `fp8` or `qq` in their names, and the step be shorter.",
    headroom=_headroom,
    needs="a GPU that is known",
    assumption="these products run in FP8, and the model's accuracy holds",
    changes_results=True,
)
