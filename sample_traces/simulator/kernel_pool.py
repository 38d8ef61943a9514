"""Random networks and solvers, drawn from kernel names and launch shapes like those of real programs."""

import random
from dataclasses import dataclass, replace

from sample_traces.simulator.cuda import Kernel
from sample_traces.simulator.recording import Shape


def _native(name: str) -> str:
    return f"void at::native::{name}<float>(int, const T1 *, T1 *)"


def _pointwise(functor: str) -> str:
    return f"void at::native::vectorized_elementwise_kernel<(int)4, at::native::{functor}<float>>(int, T2)"


# Each forward kernel, and the kernel of its gradient.
_PRODUCTS = (
    ("ampere_bf16_s16816gemm_bf16_128x128_tn", "ampere_bf16_s16816gemm_bf16_128x128_nt"),
    ("ampere_fp16_s16816gemm_fp16_256x128_tn", "ampere_fp16_s16816gemm_fp16_256x128_nn"),
    ("ampere_sgemm_128x64_tn", "ampere_sgemm_128x64_nt"),
    ("sm80_xmma_gemm_f16f16_f32_tn_tilesize96x128x32", "sm80_xmma_gemm_f16f16_f32_nt_tilesize96x128x32"),
)
_OTHERS = (
    (_native("vectorized_layer_norm_kernel"), _native("layer_norm_grad_input_kernel")),
    (_native("softmax_warp_forward"), _native("softmax_warp_backward")),
    (_native("fused_dropout_kernel_vec"), _pointwise("MaskedScaleFunctor")),
    ("void flash_fwd_kernel<Flash_traits<64>>(Params)", "void flash_bwd_dq_dk_dv_kernel<Flash_traits<64>>(Params)"),
    ("triton_poi_fused_mul_silu_2", "triton_poi_fused_mul_silu_backward_5"),
    (_pointwise("GeluFunctor"), _pointwise("GeluBackwardFunctor")),
    (_pointwise("CUDAFunctor_add"), _pointwise("CUDAFunctor_add")),
)
_INPUTS = (_native("indexSelectLargeIndex"), _native("embedding_kernel"), _pointwise("DirectCopyFunctor"))
_OUTPUTS = (_native("cunn_SoftMaxForward"), _native("reduce_kernel"), _native("gatherTopK"))
_OPTIMIZERS = ("FusedAdamMathFunctor", "FusedSgdMathFunctor", "LpNormFunctor")
_SWEEPS = ("jacobi_sweep", "laplacian_7pt", "compute_fluxes", "update_velocity", "stream_collide")
_UPDATES = ("apply_boundary", "pack_halo", "residual_norm", "advance_time", "axpy")


@dataclass(frozen=True)
class Network:
    embedding: tuple[Kernel, ...]
    layer: tuple[Kernel, ...]
    layer_backward: tuple[Kernel, ...]
    layer_count: int
    head: tuple[Kernel, ...]
    loss: tuple[Kernel, ...]
    embedding_backward: tuple[Kernel, ...]
    optimizer: tuple[Kernel, ...]


def draw_kernel(draw: random.Random, name: str, mean_ns: float, width: int) -> Kernel:
    """`width` stands for the problem's size, which every grid is a multiple of."""
    shape = Shape(width * draw.choice((1, 2, 4, 16)), draw.choice((128, 256, 512)), draw.choice((24, 32, 64)))
    return Kernel(name, mean_ns * (draw.uniform(1, 3) if "gemm" in name else draw.uniform(0.3, 1.2)), shape)


def draw_network(draw: random.Random, mean_ns: float, width: int, most_layer_kernels: int) -> Network:
    """`most_layer_kernels` limits the kernels of all layers together."""

    def kernels(*names: str) -> tuple[Kernel, ...]:
        return tuple(draw_kernel(draw, name, mean_ns, width) for name in names)

    size = draw.randint(2, max(2, min(7, most_layer_kernels // 2)))
    product_count = draw.randint(1, size // 2)
    pairs = draw.choices(_PRODUCTS, k=product_count) + draw.sample(_OTHERS, size - product_count)
    draw.shuffle(pairs)
    updates = draw.sample(_OPTIMIZERS[:2], 1) * draw.randint(1, 3)
    if draw.random() < 0.3:
        updates.insert(0, _OPTIMIZERS[2])
    return Network(
        embedding=kernels(*draw.sample(_INPUTS, draw.randint(1, 2))),
        layer=kernels(*(forward for forward, _ in pairs)),
        layer_backward=kernels(*(backward for _, backward in reversed(pairs))),
        layer_count=draw.randint(2, max(2, min(12, most_layer_kernels // size))),
        head=kernels(draw.choice(_PRODUCTS)[0], *draw.sample(_OUTPUTS, draw.randint(1, 2))),
        loss=kernels(_native("nll_loss_forward_kernel"), _native("nll_loss_backward_kernel")),
        embedding_backward=kernels(_native("embedding_backward_feature_kernel")),
        optimizer=kernels(*(f"void at::native::multi_tensor_apply_kernel<{name}>(T1)" for name in updates)),
    )


def draw_solver(draw: random.Random, mean_ns: float, width: int, count: int) -> tuple[Kernel, ...]:
    """A sweep and what follows it. Solvers of one width launch a kernel of one name in one shape."""
    names = [draw.choice(_SWEEPS), *draw.sample(_UPDATES, count - 1)]
    return tuple(
        Kernel(f"{name}(double *, const double *, int)", mean_ns * draw.uniform(0.5, 2), Shape(width * 16))
        for name in names
    )


def draw_initializers(draw: random.Random, mean_ns: float) -> tuple[Kernel, ...]:
    names = (_pointwise("FillFunctor"), _native("distribution_elementwise_grid_stride_kernel"))
    return tuple(draw_kernel(draw, name, mean_ns, 27) for name in draw.sample(names, draw.randint(1, 2)))


def draw_candidates(draw: random.Random, mean_ns: float, count: int) -> tuple[Kernel, ...]:
    """The tilings that an autotuner tries."""
    sides = (32, 64, 128, 256)
    tilings = [f"{rows}x{columns}_32x{stages}" for rows in sides for columns in sides for stages in (3, 4, 5)]
    names = [f"cutlass_80_tensorop_s1688gemm_{tiling}_nn_align4" for tiling in draw.sample(tilings, count)]
    return tuple(draw_kernel(draw, name, mean_ns, 27) for name in names)


def variant(kernel: Kernel) -> Kernel:
    """What a library falls back to for an input that is not aligned."""
    name = kernel.name.replace("<", "_unaligned<", 1) if "<" in kernel.name else f"{kernel.name}_align1"
    return replace(kernel, name=name, time_ns=kernel.time_ns * 1.1)


def for_prompt(network: Network, prompt_tokens: int, other_products: bool) -> Network:
    """The same network over a whole prompt: wider grids, longer kernels, and perhaps other matrix products."""

    def widen(kernels: tuple[Kernel, ...]) -> tuple[Kernel, ...]:
        return tuple(
            Kernel(
                f"{kernel.name}_stages_64x3" if other_products and "gemm" in kernel.name else kernel.name,
                kernel.time_ns * prompt_tokens / 16,
                replace(kernel.shape, blocks=kernel.shape.blocks * (prompt_tokens // 16)),
            )
            for kernel in kernels
        )

    return replace(network, embedding=widen(network.embedding), layer=widen(network.layer))
