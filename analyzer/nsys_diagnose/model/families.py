"""What a kernel's name suggests about it. These are estimates: counters overrule them."""

import re
from functools import cache

from nsys_diagnose.model.kernel_names import function_name

POINTWISE, MATMUL, CONVOLUTION, ATTENTION, OTHER = "pointwise", "matrix multiply", "convolution", "attention", "other"
MATRIX_FAMILIES = (MATMUL, CONVOLUTION, ATTENTION)

# Matched against the function's name; the first match wins.
_FAMILIES = (
    ("graph", r"^CUDA graph"),
    ("collective", r"^nccl|nvshmem"),
    ("data movement", r"nchwToNhwc|nhwcToNchw|transpose|CatArray|gather|scatter|embedding|im2col|col2im|[Pp]adding"),
    ("reduction", r"splitk?reduce"),
    (ATTENTION, r"flash|fmha|attention|attn|sdpa"),
    ("matrix-vector", r"gemv|dot_kernel"),
    (CONVOLUTION, r"conv(?!ert)|fprop|dgrad|wgrad|winograd|[sh]\d*cudnn"),
    (MATMUL, r"gemm|matmul|mat_mul|nvjet|xmma|^triton_tem_|(^|_)b?mm(_|$)"),
    ("optimizer", r"multi_tensor_apply|adam"),
    ("normalisation", r"norm|softmax|\bbn_"),
    ("reduction", r"reduc|^triton_(red|per)_|scan|sort|topk"),
    (POINTWISE, r"elementwise|pointwise|^triton_poi_|EigenMetaKernel|dropout"),
)
_TENSOR_CORES = (
    r"[shdi](884|1688|16816|16832|16864)|tensorop|tensorsize|wmma|[hgi]mma|xmma(?!.*ffma)"
    r"|nvjet|flash_(fwd|bwd)|fmha|_sdpa_|tf32"
)
_PLAIN_CORES = r"sgemm|simt|ffma|scudnn|(volta|turing|maxwell|pascal)_[dh]gemm"
_PRECISIONS = (
    ("fp8", r"fp8|e4m3|e5m2|float8"),
    ("int8", r"int8|i8i8|_[su]8|i(8816|16832)|imma|signed char"),
    ("bf16", r"bf16|bfloat16|nvjet_(sm\d+_)?t"),
    ("tf32", r"tf32|s1688(gemm|fprop|dgrad|wgrad)_\d"),
    ("fp16", r"fp16|f16|half|h(884|1688|16816)|hgemm|nvjet_(sm\d+_)?h"),
    ("fp64", r"dgemm|d884|f64|double"),
    ("fp32", r"sgemm|scudnn|f32|float"),
)


def _telling(name: str) -> str:
    """CUTLASS kernels are all called Kernel; their first template argument is the real name."""
    function = function_name(name)
    return name.partition("(")[0][:300] if re.search(r"(^|::)(Kernel\d?|device_kernel|kernel)$", function) else function


@cache
def family(name: str) -> str:
    telling = _telling(name)
    return next((label for label, pattern in _FAMILIES if re.search(pattern, telling, re.I)), OTHER)


def uses_tensor_cores(name: str) -> bool | None:
    """None where the name does not say."""
    if family(name) not in MATRIX_FAMILIES:
        return None
    telling = _telling(name)
    return (
        True if re.search(_TENSOR_CORES, telling, re.I) else False if re.search(_PLAIN_CORES, telling, re.I) else None
    )


def precision(name: str) -> str | None:
    return next((label for label, pattern in _PRECISIONS if re.search(pattern, name, re.I)), None)


def tile(name: str) -> tuple[int, int] | None:
    """The output tile of a library's matrix kernel, as in `gemm_128x64`."""
    found = re.search(r"(?:_|tilesize)(\d{2,3})x(\d{2,3})(?!\d)", _telling(name))
    return (
        (int(found[1]), int(found[2])) if found and family(name) == MATMUL and int(found[1]) * int(found[2]) else None
    )
