"""The formulas in operators.toml, and what a kernel's name says of the operator that launched it."""

import re
from enum import StrEnum, auto
from functools import cache
from typing import NamedTuple

from nsys_diagnose.catalogue import families
from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.catalogue.table import load
from nsys_diagnose.model.operators import TYPE_BYTES, OperatorFamily


class Form(StrEnum):
    PRODUCT = auto()
    GROUPED_PRODUCT = auto()
    EXPERTS = auto()
    CONVOLUTION = auto()
    CONVOLUTION_BACKWARD = auto()
    ATTENTION = auto()
    ATTENTION_BACKWARD = auto()
    SWEEP = auto()
    POINTWISE = auto()
    LISTS = auto()
    COPY = auto()
    JOIN = auto()
    GATHER = auto()


class Formula(NamedTuple):
    family: OperatorFamily
    form: Form
    first: int = 0
    """The place of the first main operand."""
    reads: int = 1
    """How many operands it reads at most; for a sweep, how many tensors of the first one's size."""
    writes: int = 1
    flops: int = 1
    """The FLOPs for each element."""
    mask: int | None = None
    """The place of an input of flags."""
    writes_mask: bool = False
    option: int | None = None
    """The place of a convolution's stride, of attention's is_causal, or of a gather's indices."""
    transposable: bool = False
    """Whether an argument says if the convolution is transposed."""
    result_type: str | None = None
    """The type of a product's result, where it differs from the inputs'. An argument can name another."""
    heads_last: bool = False
    """Whether attention's tensors are batch, length, heads and width."""
    offsets: int | None = None
    """The place of the offsets of sequences that are packed into one."""
    window: int | None = None
    """The place of the length of attention's sliding window."""


_KERNEL_FAMILIES = {
    Family.MATMUL: OperatorFamily.MATMUL,
    Family.MATRIX_VECTOR: OperatorFamily.MATMUL,
    Family.CONVOLUTION: OperatorFamily.CONVOLUTION,
    Family.ATTENTION: OperatorFamily.ATTENTION,
    Family.NORMALISATION: OperatorFamily.NORMALISATION,
    Family.REDUCTION: OperatorFamily.REDUCTION,
    Family.POINTWISE: OperatorFamily.POINTWISE,
    Family.DATA_MOVEMENT: OperatorFamily.COPY,
    Family.OPTIMIZER: OperatorFamily.OPTIMIZER,
}
SCALAR_TYPES = {5: "fp16", 6: "fp32", 15: "bf16", 23: "fp8", 24: "fp8"}
"""The data types, by the number that a trace records for a `ScalarType` argument."""
WEIGHT_GRADIENT, INPUT_GRADIENT, EITHER_GRADIENT = 1, 2, 4
_FLAG = r"(?:\(bool\))?(true|false|[01])"
# After its traits, FlashAttention 2 has Is_dropout and Is_causal. The kernel for split keys has no dropout.
_CAUSAL = (
    rf"flash_(?:(?:fwd|bwd_dq_dk_dv_loop\w*)_kernel<[^()]*(?:\(\w+\)[^()]*)*?> ?, {_FLAG}"
    rf"|fwd_splitkv_kernel<[^()]*(?:\(\w+\)[^()]*)*?> ?), {_FLAG}, {_FLAG}"
)


@cache
def formulas() -> dict[str, Formula]:
    by_name: dict[str, Formula] = {}
    for row in load("operators").entries["formulas"]:
        names = row.pop("names")
        by_name |= dict.fromkeys(names, Formula(OperatorFamily(row.pop("family")), Form(row.pop("form")), **row))
    return by_name


@cache
def formula(name: str) -> Formula | None:
    return formulas().get(name.removeprefix("aten::").removesuffix("_")) if "::" in name else None


def kernel_family(kernel: str) -> OperatorFamily:
    return _KERNEL_FAMILIES.get(families.family(kernel), OperatorFamily.OTHER)


def gradient(kernel: str) -> int:
    """Which gradient a kernel of a convolution's backward pass computes. Zero for one that only helps."""
    if "wgrad" in kernel.lower():
        return WEIGHT_GRADIENT
    if "dgrad" in kernel.lower():
        return INPUT_GRADIENT
    return EITHER_GRADIENT if families.family(kernel) in (Family.MATMUL, Family.CONVOLUTION) else 0


@cache
def is_causal(kernel: str) -> bool | None:
    """Whether an attention kernel has a causal mask. None where its name does not say."""
    flags = re.search(_CAUSAL, kernel)
    return flags[2] in ("true", "1") if flags else None


@cache
def element_bytes(kernel: str) -> int | None:
    """The size of an element of the tensors that a kernel works on."""
    if opaque := re.search(r"OpaqueType<(?:\([a-z ]+\))?(\d+)", kernel):
        return int(opaque[1])
    if named := families.precision(kernel):
        return TYPE_BYTES.get(named)
    integer = re.search(r"(?:Functor\w*<|lambda\()(long|bool)\b", kernel)
    return TYPE_BYTES["int64" if integer[1] == "long" else "bool"] if integer else None


def source_bytes(kernel: str) -> int | None:
    """The size of the elements that a copy reads. A kernel that casts names only the type that it writes."""
    if "float16_copy_kernel" in kernel:
        return TYPE_BYTES["fp32"]
    size = element_bytes(kernel)
    return min(size, TYPE_BYTES["fp16"]) if size and "WithCast" in kernel else size
