"""The formulas. FLOPs of matrix work are those that PyTorch 2.13's FlopCounterMode gave on the CPU, unless noted."""

import random

import pytest

from nsys_diagnose.catalogue import operators as catalogue
from nsys_diagnose.model.operators import Signature
from nsys_diagnose.topics.operators.work import UNKNOWN, Call, work_of

FP32 = "void at::native::kernel<float>(int)"
FLASH = "_scaled_dot_product_flash_attention"
Q, KV = (2, 4, 32, 16), (2, 4, 48, 16)


def work(name, *shapes, kernel=FP32, scalars=None, types=(), **evidence):
    values = tuple((scalars or {}).get(place) for place in range(16))
    return work_of(Call(Signature(f"aten::{name}", shapes, types, values), kernel, **evidence))


@pytest.mark.parametrize(
    ("name", "shapes", "flops"),
    [
        ("addmm", [(48,), (40, 32), (32, 48)], 122_880),
        ("mm", [(48, 40), (40, 32)], 122_880),
        ("bmm", [(3, 10, 32), (3, 32, 48)], 92_160),
        ("baddbmm", [(3, 10, 48), (3, 10, 32), (3, 32, 48)], 92_160),
        (FLASH, [Q, KV, KV], 786_432),
        (FLASH, [Q, (2, 2, 48, 16), (2, 2, 48, 16)], 786_432),
        ("_scaled_dot_product_efficient_attention", [Q, KV, (2, 4, 48, 8)], 589_824),
        (f"{FLASH}_backward", [Q, Q, KV, KV, Q], 1_966_080),
    ],
)
def test_products_and_attention_match_pytorchs_counter(name, shapes, flops):
    assert work(name, *shapes).flops == flops


# Input, weight, result; stride, padding, transposed, groups; the forward pass's FLOPs.
CONVOLUTIONS = [
    ((2, 8, 16, 16), (12, 8, 3, 3), (2, 12, 8, 8), (2, 1, 0, 1), 221_184),
    ((2, 3, 32, 32), (8, 3, 7, 7), (2, 8, 16, 16), (2, 3, 0, 1), 1_204_224),
    ((2, 8, 8, 8), (8, 4, 2, 2), (2, 4, 16, 16), (2, 0, 1, 1), 32_768),
    ((2, 8, 50), (6, 8, 5), (2, 6, 46), (1, 0, 0, 1), 44_160),
    ((1, 4, 8, 8, 8), (6, 4, 3, 3, 3), (1, 6, 8, 8, 8), (1, 1, 0, 1), 663_552),
    # PyTorch gives 663,552 backward: it counts the weight's gradient as if there were one group.
    ((2, 8, 16, 16), (8, 1, 3, 3), (2, 8, 16, 16), (1, 1, 0, 8), 73_728),
]


@pytest.mark.parametrize(("source", "weight", "result", "options", "flops"), CONVOLUTIONS)
def test_convolutions_match_pytorchs_counter_with_and_without_their_arguments(source, weight, result, options, flops):
    stride, padding, transposed, groups = options
    scalars = {3: (stride,), 4: (padding,), 5: (1,), 6: (transposed,), 7: (0,), 8: (groups,)}
    stated = work("convolution", source, weight, scalars=scalars)
    assert stated.flops == flops
    assert work("convolution", source, weight, outputs=((), weight, result)) == stated
    assert work("convolution", source, weight) == UNKNOWN
    assert work("convolution_backward", result, source, weight).flops == 2 * flops
    assert work("convolution_backward", result, source, weight, scalars={10: (0, 1, 0)}).flops == flops
    assert work("convolution_backward", result, source, weight, gradients=catalogue.WEIGHT_GRADIENT).flops == flops


def flash_kernel(dropout, causal):
    traits = "Flash_fwd_kernel_traits<(int)64, (int)128, (bool)0, (bool)1, cutlass::half_t, Base<(int)64, (bool)0>>"
    return f"void flash::flash_fwd_kernel<{traits}, (bool){dropout}, (bool){causal}, (bool)0, (bool)1>(Params)"


def test_causal_attention_is_half_and_is_an_upper_bound_if_nothing_says():
    full = 524_288  # PyTorch's count, causal or not
    assert work(FLASH, Q, Q, Q)[::2] == (full, True)
    assert work(FLASH, Q, Q, Q, scalars={4: (1,)})[::2] == (full // 2, False)
    assert work(FLASH, Q, Q, Q, kernel=flash_kernel(0, 1))[::2] == (full // 2, False)
    assert work(FLASH, Q, Q, Q, kernel=flash_kernel(1, 0))[::2] == (full, False)


@pytest.mark.parametrize(
    ("name", "shapes", "flops", "size_bytes"),
    [
        ("mm", [(10, 20), (20, 30)], 12_000, 4 * (200 + 600 + 300)),
        ("mv", [(10, 20), (20,)], 400, 4 * (200 + 20 + 10)),
        ("mul", [(10, 1), (1, 100)], 1000, 4 * (10 + 100 + 1000)),
        ("add", [(1000,), (1000,), (), (1000,)], 1000, 4 * 3000),  # the last is out=
        ("div_", [(1000,), ()], 1000, 4 * 2000),
        ("where", [(100,), (10, 100), ()], 1000, 100 + 4 * 2000),
        ("gt", [(1000,), ()], 1000, 4 * 1000 + 1000),
        ("native_dropout", [(1000,), (), ()], 1000, 4 * 2000 + 1000),
        ("sum", [(10, 100), ()], 1000, 4 * 1000),
        ("native_layer_norm", [(10, 100), (), (100,), (100,)], 7000, 4 * 2000),
        ("_softmax_backward_data", [(10, 100), (10, 100)], 4000, 4 * 3000),
        ("cat", [(10, 30), (10, 70), ()], 0, 4 * 2000),
        ("fill_", [(1000,), ()], 0, 4 * 1000),
        ("embedding", [(5000, 100), (2, 5)], 0, 4 * 2000),
        ("_foreach_mul_", [(900,), (100,), ()], 1000, 4 * 2000),
        ("_foreach_add_", [(900,), (100,)] * 2, 1000, 4 * 3000),
        ("_fused_adamw_", [(900,), (100,)] * 4 + [()] * 4, 12_000, 4 * 7000),
    ],
)
def test_each_tensor_is_moved_once(name, shapes, flops, size_bytes):
    assert work(name, *shapes)[:2] == (flops, size_bytes)


def test_a_type_comes_from_the_trace_or_the_kernel_and_is_never_assumed():
    assert work("exp", (100,), kernel="kernel")[:2] == (100, None)
    assert work("exp", (100,), kernel="kernel<c10::BFloat16>").size_bytes == 400
    assert work("exp", (100,), types=("fp64",)).size_bytes == 1600
    assert work("cat", (50,), (50,), kernel="Cat<OpaqueType<(unsigned int)2>, unsigned int>").size_bytes == 400
    assert work("copy_", (100,), (100,), kernel="k<bfloat16_copy_kernel_cuda()::[lambda(float)]>").size_bytes == 600
    assert work("copy_", (100,), (100,), types=("fp32", "int64")).size_bytes == 1200


def test_shapes_that_do_not_fit_give_no_work():
    assert work("mm", (10, 20), (21, 30)) == UNKNOWN
    assert work("exp", (2**40, 2**40)) == UNKNOWN
    assert work("linear", (10, 20), (30, 20)) == UNKNOWN


def test_any_shapes_give_amounts_that_are_unknown_or_not_negative():
    draw = random.Random(0)
    for name in sorted(catalogue.formulas()) * 100:
        shapes = [tuple(draw.choices(range(3), k=draw.randrange(5))) for _ in range(draw.randrange(5))]
        assert all(amount is None or amount >= 0 for amount in work(name, *shapes, outputs=tuple(shapes))[:2])


@pytest.mark.parametrize(
    ("name", "kind", "result", "flops", "size_bytes"),
    [
        ("_scaled_mm", "fp8", {6: (15,)}, 2 * 8 * 32 * 16, 8 * 32 + 32 * 16 + 2 * 8 * 16),
        ("_scaled_mm", "fp8", {6: (6,), 7: (0,)}, 2 * 8 * 32 * 16, 8 * 32 + 32 * 16 + 4 * 8 * 16),
        ("_scaled_mm_v2", "fp4", {3: (2, 0), 11: (15,)}, 2 * 8 * 64 * 16, 8 * 32 + 32 * 16 + 2 * 8 * 16),
        ("_int_mm", "int8", {}, 2 * 8 * 32 * 16, 8 * 32 + 32 * 16 + 4 * 8 * 16),
    ],
)
def test_a_narrow_product_has_a_result_of_its_own_type(name, kind, result, flops, size_bytes):
    """Worked out on paper. A byte of FP4 holds two values."""
    assert work(name, (8, 32), (32, 16), types=(kind, kind), scalars=result)[:2] == (flops, size_bytes)


@pytest.mark.parametrize(
    ("left", "right", "products"),
    [((40, 32), (4, 32, 16), 1), ((4, 40, 32), (32, 16), 1), ((40, 32), (32, 16), 1), ((4, 40, 32), (4, 32, 16), 4)],
)
def test_a_grouped_product_uses_each_parted_row_once(left, right, products):
    """Worked out on paper."""
    assert work("_grouped_mm", left, right, (4,)).flops == products * 2 * 40 * 32 * 16


@pytest.mark.parametrize(("name", "causal_at"), [("_flash_attention_forward", 8), ("_efficient_attention_forward", 9)])
def test_a_backend_s_attention_has_its_heads_last(name, causal_at):
    heads_last = (2, 32, 4, 16)
    for causal in (0, 1):
        outer = work(FLASH, Q, Q, Q, scalars={4: (causal,)})
        assert work(name, heads_last, heads_last, heads_last, scalars={causal_at: (causal,)}) == outer
    assert work(name, *[(1, 64, 4, 16)] * 3, (3,), (3,)) == UNKNOWN  # packed sequences


def test_a_mixture_of_experts_counts_the_chosen_experts_alone():
    shapes = ((1, 64), (8, 256, 64), (8, 64, 128), (1, 2), (1, 2))
    found = work_of(Call(Signature("sglang::inplace_fused_experts", shapes, ("bf16",) * 3, ())))
    each = 256 * 64 + 64 * 128
    assert found[:2] == (2 * 2 * each, 2 * (2 * each + 2 * 64))
