"""The kernels of a small transformer. Their names imitate PyTorch's, so that advice is given in its terms."""

import random
from typing import NamedTuple

from sample_traces.simulator.cuda import Kernel
from sample_traces.simulator.recording import Shape
from sample_traces.simulator.workload import Workload

MATMUL, WIDE = Shape(432, 256, 168, 49_152), Shape(8_192, 128, 24)
PREFILL_FACTOR = 30


def _elementwise(operation: str) -> str:
    return f"void at::native::vectorized_elementwise_kernel<(int)4, at::native::{operation}<float>>(int, T2)"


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
_UPDATE = (
    "void at::native::multi_tensor_apply_kernel<at::native::FusedAdamMathFunctor<float>>(T1)",
    0.8,
    Shape(320, 512, 40),
)


class Use(NamedTuple):
    """Shares of each unit's peak."""

    tensor: float
    fp32: float
    dram: float
    l2: float
    occupancy: float


_USES = {
    "s16816gemm": Use(tensor=0.74, fp32=0.01, dram=0.22, l2=0.45, occupancy=0.125),
    "sgemm": Use(tensor=0, fp32=0.86, dram=0.06, l2=0.14, occupancy=0.25),
    "softmax_forward": Use(tensor=0, fp32=0.015, dram=0.17, l2=0.09, occupancy=0.5),
    "nll_loss": Use(tensor=0, fp32=0.0002, dram=0.004, l2=0.003, occupancy=0.5),
    "elementwise": Use(tensor=0, fp32=0.02, dram=0.81, l2=0.4, occupancy=1),
    "": Use(tensor=0, fp32=0.05, dram=0.68, l2=0.36, occupancy=0.75),
}


def use_of(kernel: Kernel) -> Use:
    return next(use for part, use in _USES.items() if part in kernel.name)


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
