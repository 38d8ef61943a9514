"""A product on tensor cores whose rows are so aligned that it loads a few bytes at a time."""

from nsys_diagnose.catalogue import families
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule

FULL_LOAD_BYTES = 16
MAX_LOAD_BYTES = 4  # with half of a full load, kernels lose little
_VALUE_BYTES = {"fp16": 2, "bf16": 2, "tf32": 4}


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom:
    values, size_bytes = families.alignment(group.name), _VALUE_BYTES.get(families.precision(group.name) or "")
    if not (values and size_bytes and families.uses_tensor_cores(group.name)) or values * size_bytes > MAX_LOAD_BYTES:
        return NO_HEADROOM
    multiple = FULL_LOAD_BYTES // size_bytes
    return Headroom(
        1,
        f"it loads {values * size_bytes} bytes at a time, where an aligned product loads {FULL_LOAD_BYTES}",
        {"load_bytes": values * size_bytes, "full_load_bytes": FULL_LOAD_BYTES},
        advice=(
            f"Pad the product's dimensions, such as a vocabulary or a number of features, to multiples of {multiple}.",
        ),
        basis=Basis.ASSUMED,
    )


RULE = KernelRule(
    id="misaligned-matmul",
    name="Misaligned matrix products",
    title="Pad the matrices to aligned sizes",
    seen="that a library chose for misaligned matrices",
    why="The library takes such a kernel when a row's length, or a matrix's address, is no multiple of 16 bytes.",
    advice=(),
    confirm="In a new trace, no product's name should end in `align1` or `align2`.",
    headroom=_headroom,
    assumption="the aligned products are twice as fast",
)
