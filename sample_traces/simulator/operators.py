"""Operator ranges as PyTorch emits them, with shapes that fit the kernels' times and their simulated counters."""

from sample_traces.simulator.cuda import Kernel
from sample_traces.simulator.model import use_of

# Of the simulated A100.
TENSOR_FLOPS_PER_NS, FP32_FLOPS_PER_NS, DRAM_BYTES_PER_NS = 312_000, 19_500, 1_555
WIDTH, FLOAT_BYTES, TILE_ROWS, DEPTH_STEP = 1024, 4, 128, 64

# By a part of the kernel's name: the operator, its tensor inputs of one size, and the tensors that it reads and writes.
_SWEEPS = {
    "layer_norm_kernel": ("native_layer_norm", 1, 2),
    "layer_norm_backward": ("native_layer_norm_backward", 2, 3),
    "softmax_forward": ("_softmax", 1, 2),
    "softmax_backward": ("_softmax_backward_data", 2, 3),
    "GeluFunctor": ("gelu", 1, 2),
    "GeluBackwardFunctor": ("gelu_backward", 2, 3),
    "AddFunctor": ("add", 2, 3),
    "FusedAdam": ("_fused_adam_", 4, 7),
    "embedding": ("embedding", 1, 2),
    "nll_loss": ("nll_loss_forward", 1, 1),
}


def _operator(kernel: Kernel) -> tuple[str, list[list[int]]]:
    use = use_of(kernel)
    if "gemm" in kernel.name:  # its blocks tile the result, and the inner dimension takes up the time
        rows = kernel.shape.blocks * (128 if "128x128" in kernel.name else 64) // WIDTH * TILE_ROWS
        flops = kernel.time_ns * (use.tensor * TENSOR_FLOPS_PER_NS or use.fp32 * FP32_FLOPS_PER_NS)
        depth = max(round(flops / (2 * rows * WIDTH) / DEPTH_STEP), 1) * DEPTH_STEP
        return "mm", [[rows, depth], [depth, WIDTH]]
    name, inputs, moved = next(sweep for part, sweep in _SWEEPS.items() if part in kernel.name)
    rows = max(round(kernel.time_ns * use.dram * DRAM_BYTES_PER_NS / (moved * WIDTH * FLOAT_BYTES)), 1)
    return name, [[50_000, WIDTH], [rows]] if name == "embedding" else [[rows, WIDTH]] * inputs


def operator_range(kernel: Kernel, number: int) -> str:
    name, sizes = _operator(kernel)
    return f"aten::{name}, op_id = {number}, sizes = {sizes}"
