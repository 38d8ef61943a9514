"""What a kernel's name suggests about it. These are estimates: counters overrule them."""

import re
from enum import StrEnum
from functools import cache

from nsys_diagnose.catalogue.kernel_names import qualified_name, without_parameters
from nsys_diagnose.catalogue.matching import split_words
from nsys_diagnose.catalogue.meanings import INDUCTOR_PREFIX, is_collective
from nsys_diagnose.catalogue.table import load


class Family(StrEnum):
    """The values are in the JSON."""

    GRAPH = "graph"
    COLLECTIVE = "collective"
    ATTENTION = "attention"
    CONVOLUTION = "convolution"
    MATMUL = "matrix multiply"
    MATRIX_VECTOR = "matrix-vector"
    DATA_MOVEMENT = "data movement"
    OPTIMIZER = "optimizer"
    NORMALISATION = "normalisation"
    REDUCTION = "reduction"
    POINTWISE = "pointwise"
    POOLING = "pooling and resampling"
    FFT = "Fourier transform"
    SOLVER = "linear solver"
    OTHER = "other"


MATRIX_FAMILIES = (Family.MATMUL, Family.CONVOLUTION, Family.ATTENTION)
# A graph is many kernels. A collective mostly waits for other ranks, and hangs if Nsight Compute replays it alone.
UNTUNABLE_FAMILIES = (Family.GRAPH, Family.COLLECTIVE)
GRAPH_NAME = "CUDA graph"
MAX_WRAPPER_CHARS = 300  # the operation is the first template argument; later ones name its parts

_INDUCTOR_FAMILIES = {
    "poi": Family.POINTWISE,
    "red": Family.REDUCTION,
    "per": Family.REDUCTION,  # a persistent reduction
    "tem": Family.MATMUL,  # a template
    "for": Family.OPTIMIZER,  # a foreach operator, like multi_tensor_apply
}
_NAMES = load("families")
_INDUCTOR_SPECIAL_CASES = {
    Family.REDUCTION: (Family.NORMALISATION, _NAMES.words("inductor_norm")),
    Family.MATMUL: (Family.ATTENTION, _NAMES.words("inductor_attention")),
}
_FAMILIES = [(Family(label), pattern) for label, pattern in _NAMES.words_in("family")]
OPTIMIZER = dict(_FAMILIES)[Family.OPTIMIZER]
_BY_ORIGIN = [(Family(label), pattern) for label, pattern in _NAMES.regexes_in("origin").items()]
_TENSOR_CORES, _XMMA, _FFMA = map(_NAMES.words, ("tensor_cores", "xmma", "ffma"))
_PLAIN_CORES = _FFMA | _NAMES.words("plain_cores")
_PRECISIONS = _NAMES.words_in("precision")
_FOREACH_COPY, _FP4_PRODUCT = map(_NAMES.regex, ("foreach_copy", "fp4_product"))
# The types of a block-scaled product's scales, as in `ue8m0xe4m3`, say nothing of its arithmetic.
_SCALE_TYPE = r"(?i)ue4m3x?|u?e8m0(fnu)?x?"


def _signature_words(signature: str) -> str:
    """No phrase runs across punctuation: `(int)8` is not `int8`."""
    return " , ".join(map(split_words, re.split(r"[^\w ]+", signature)))


@cache
def _operation_words(name: str) -> str:
    """The words that say what the kernel does: those of its function, without the namespace.

    A function called only `Kernel`, as in CUTLASS, wraps the operation that its namespace or template names.
    """
    function = qualified_name(name).rpartition("::")[2]
    is_wrapper = re.fullmatch(r"Kernel\d?|device_kernel|kernel|_kernel_agent|enable_if", function)
    return _signature_words(without_parameters(name)[:MAX_WRAPPER_CHARS] if is_wrapper else function)


@cache
def family(name: str, collective_pattern: str | None = None) -> Family:
    if name.startswith(GRAPH_NAME):
        return Family.GRAPH
    if is_collective(name, collective_pattern):
        return Family.COLLECTIVE
    if prefix := INDUCTOR_PREFIX.match(name):
        kind = _INDUCTOR_FAMILIES[prefix[1]]
        narrower, fused = _INDUCTOR_SPECIAL_CASES.get(kind, (kind, None))
        return narrower if fused and fused.search(name) else kind
    if re.search(_FOREACH_COPY, name):
        return Family.DATA_MOVEMENT
    words = _operation_words(name)
    named = next((label for label, pattern in _FAMILIES if pattern.in_words(words)), None)
    return named or next((label for label, pattern in _BY_ORIGIN if re.search(pattern, name)), Family.OTHER)


@cache
def uses_tensor_cores(name: str) -> bool | None:
    """Whether the kernel runs on tensor cores. None where its name does not say."""
    if family(name) not in MATRIX_FAMILIES:
        return None
    words = _operation_words(name)
    if _TENSOR_CORES.in_words(words) or (_XMMA.in_words(words) and not _FFMA.in_words(words)):
        return True
    return False if _PLAIN_CORES.in_words(words) else None


@cache
def precision(name: str) -> str | None:
    """The narrowest number format in the whole name, argument types included."""
    words = _signature_words(re.sub(_SCALE_TYPE, "_", name))
    named = next((label for label, pattern in _PRECISIONS if pattern.in_words(words)), None)
    return "fp4" if named != "fp8" and re.search(_FP4_PRODUCT, name) else named


def tile(name: str) -> tuple[int, int] | None:
    """The output tile of a library's matrix kernel, as in `gemm_128x64`."""
    sizes = re.search(r"(?:_|tilesize)([1-9]\d{1,2})x([1-9]\d{1,2})(?!\d)", name.partition("(")[0])
    return (int(sizes[1]), int(sizes[2])) if sizes and family(name) == Family.MATMUL else None


def alignment(name: str) -> int | None:
    """The values that a CUTLASS product loads at once, as in `gemm_128x64_tn_align1`."""
    named = re.search(r"gemm\w*_align(\d{1,2})\b", name)
    return int(named[1]) if named else None
