"""The kernels of a small transformer. Their names imitate PyTorch's, so that advice is given in its terms."""

import random
from typing import NamedTuple

from sample_traces.simulator.cuda import Kernel
from sample_traces.simulator.recording import Shape
from sample_traces.simulator.workload import Workload

MATMUL, WIDE = Shape(432, 256, 168, 49_152), Shape(8_192, 128, 24)
PREFILL_FACTOR = 30


def _elementwise(operation: str) -> str:
    return f"void at::native::vectorized_elementwise_kernel<(int)4, at::native::{operation}>(int, T2)"


# Name, time relative to the mean kernel, and shape.
_EMBED = ("void at::native::embedding_kernel<float>(const long *, T1 *)", 0.3, WIDE)
_FORWARD = (
    ("void at::native::layer_norm_kernel<float>(int, const T1 *)", 0.4, Shape(4_096, 128, 40)),
    ("ampere_bf16_s16816gemm_bf16_128x128_tn", 2.2, MATMUL),
    ("void at::native::softmax_forward<float>(T1 *, int)", 0.6, Shape(48, 128, 64)),
    ("ampere_sgemm_128x64_nn", 1.6, Shape(512, 128, 122, 12_544)),
    (_elementwise("GeluFunctor"), 0.35, WIDE),
    (_elementwise("AddFunctor"), 0.35, WIDE),
)
_LOSS = ("void at::native::nll_loss_forward_kernel<float>(T1 *, int)", 0.2, Shape(1, 32, 32))
_BACKWARD = (
    (_elementwise("GeluBackwardFunctor"), 0.45, WIDE),
    ("ampere_bf16_s16816gemm_bf16_128x128_nt", 2.4, MATMUL),
    ("void at::native::softmax_backward<float>(T1 *, int)", 0.5, Shape(4_096, 128, 48)),
    ("ampere_bf16_s16816gemm_bf16_128x128_nn", 2.2, MATMUL),
    ("void at::native::layer_norm_backward<float>(int, const T1 *)", 0.45, Shape(4_096, 128, 40)),
)
_UPDATE = ("void at::native::multi_tensor_apply_kernel<at::native::FusedAdamMathFunctor>(T1)", 0.8, Shape(320, 512, 40))


class Model(NamedTuple):
    forward: list[Kernel]
    backward: list[Kernel]
    update: list[Kernel]
    prefill: list[Kernel]


def build_model(workload: Workload, slowness: float = 1) -> Model:
    """The same seed gives the same kernels, whatever else about the workload is changed."""
    draw = random.Random(workload.seed)

    def kernels(*rows: tuple[str, float, Shape]) -> list[Kernel]:
        found = []
        for name, weight, shape in rows:
            speed = workload.kernel_speed / slowness * (workload.matmul_speed if "gemm" in name else 1)
            found.append(Kernel(name, workload.kernel_ns * weight * draw.uniform(0.8, 1.2) / speed, shape))
        return found

    forward = kernels(_EMBED) + kernels(*_FORWARD) * workload.layers + kernels(_LOSS)
    prefill = [
        Kernel(f"{kernel.name}_wide", kernel.time_ns * PREFILL_FACTOR, kernel.shape)
        if "gemm" in kernel.name
        else kernel
        for kernel in forward
    ]
    return Model(forward, kernels(*_BACKWARD) * workload.layers, kernels(_UPDATE) * 2, prefill)
