"""Where the compute goes: families, passes, the tree of ranges, and what a kernel's row opens into."""

import random
from collections import Counter

import pytest

from builders import Builder
from conftest import diagnosed
from nsys_diagnose import Job, diagnose
from nsys_diagnose.catalogue.kernel_names import short_names
from sample_traces.simulator.recording import PID, Shape

GEMM, SOFTMAX = "ampere_sgemm_128x64_nn", "softmax_warp_forward"
ADD, FILL, GELU_BACKWARD = (
    f"void at::native::vectorized_elementwise_kernel<(int)4, at::native::{functor}<float>>(int, T2)"
    for functor in ("CUDAFunctor_add", "FillFunctor", "GeluBackwardCUDAKernelImpl")
)
ADAM = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>(T1)"
AUTOGRAD = PID + 1


def run(trace, at, names, tid=None):
    """Each kernel takes 10 us of every 20."""
    for name in names:
        trace.kernel(at, at + 8, at + 18, name, tid=tid)
        at += 20
    return at


def by(compute, key):
    times_us = Counter()
    for part in compute.parts:
        times_us[getattr(part, key)] += part.total_ns / 1000
    return times_us


def outline(compute):
    return [(node.depth, node.name or node.kind, node.total_ns / 1000, node.self_ns / 1000) for node in compute.tree]


def assert_adds_up(diagnosis):
    compute = diagnosis.compute
    ledger_ns = sum(device.ledger_ns["compute"] for device in diagnosis.devices)
    assert compute.total_ns == sum(part.total_ns for part in compute.parts) == ledger_ns
    assert min(part.total_ns for part in compute.parts) > 0
    assert compute.tree[0].total_ns == sum(node.self_ns for node in compute.tree) == ledger_ns
    for index, node in enumerate(compute.tree):
        children = [child for child in compute.tree if child.parent == index]
        assert node.total_ns == node.self_ns + sum(child.total_ns for child in children)
        assert node.idle_ns >= sum(child.idle_ns for child in children)
        assert node.self_ns >= sum(kernel.total_ns for kernel in node.kernels) >= 0
        assert not node.repetitions or sum(one.total_ns for one in node.repetitions) == node.total_ns


@pytest.mark.parametrize("seed", range(2))
def test_overlapping_streams_add_up_to_the_ledgers_compute(seed, tmp_path):
    trace, draw = Builder(tmp_path), random.Random(seed)
    for at in range(0, 6000, 20):
        start, tid = at + 6 + draw.random() * 30, draw.choice([None, AUTOGRAD])
        name = draw.choice([GEMM, ADD, GELU_BACKWARD, ADAM, "mine", "ncclDevKernel_AllReduce"])
        launch, length = draw.choice([at, at, at, None]), draw.choice([0, 3, 40, 300]) * draw.random()
        trace.kernel(launch, start, start + length, name, tid=tid, device=draw.randrange(2), stream=draw.randrange(3))
        for _ in range(3):  # they overlap without nesting too, and have more paths than the tree lists
            label = draw.choice(["forward", "backward", "aten::mm", f"layer {at}", *"abcdefg"])
            trace.range(label, at - draw.random() * 60, at + draw.random() * 60, tid=tid)
    for window in ("full", "1002.0003ms:1004.1ms"):
        diagnosis = trace.diagnose(window=window) if window == "full" else diagnose(trace.path, window=window)
        assert diagnosis.compute.overlapped_ns > 0
        assert_adds_up(diagnosis)


def test_kernels_that_run_at_once_share_the_time(trace):
    trace.kernel(0, 10, 110, GEMM)
    trace.kernel(5, 70, 130, SOFTMAX, stream=8)
    compute = trace.diagnose().compute
    assert by(compute, "family") == {"matrix multiply": 60 + 20, "normalisation": 20 + 20}
    assert compute.overlapped_ns == 40_000


def train(trace, backward, update, steps=4):
    at = 0
    for _ in range(steps):
        at = run(trace, at, [GEMM, ADD, FILL])
        at = run(trace, at, backward, AUTOGRAD)
        at = run(trace, at, update)
    return trace.diagnose().compute


@pytest.mark.parametrize(
    ("backward", "update"),
    [([GELU_BACKWARD, GEMM, GEMM], [ADAM]), ([ADD, GEMM, GEMM], [ADD, ADAM]), ([ADD, GEMM, GEMM], [ADD] * 20)],
)
def test_with_no_range_the_autograd_thread_and_the_order_tell_the_passes(trace, backward, update):
    compute = train(trace, backward, update)
    assert by(compute, "pass_name") == {"forward": 120, "backward": 120, "optimizer": 40 * len(update)}
    assert compute.pass_evidence["backward"] == ("autograd_thread",)
    assert not compute.forward_only


def test_a_second_thread_that_serves_the_same_model_is_not_autograd(trace):
    at = 0
    for tid in (None, AUTOGRAD) * 3:
        at = run(trace, at, [FILL, GEMM, ADD], tid)
    diagnosis = trace.diagnose()
    assert by(diagnosis.compute, "pass_name") == {"forward": 180}
    assert diagnosis.compute.forward_only
    assert "Forward only" in diagnosis.to_markdown()


@pytest.mark.parametrize("names", [[GEMM, "mine"], [GEMM, ADD, GELU_BACKWARD]])
def test_a_pass_that_nothing_shows_is_unknown(trace, names):
    run(trace, 0, names * 3)
    compute = trace.diagnose().compute
    assert set(by(compute, "pass_name")) == {"unknown"}
    assert not compute.forward_only


def test_ranges_name_the_passes_and_look_alikes_do_not(trace):
    labels = ["forward", "loss.backward", "optimizer step", "forward_backward", "decode image"]
    for number, label in enumerate(labels):
        trace.range(label, 100 * number - 1, 100 * number + 50)
        run(trace, 100 * number, [GEMM])
    trace.range("recomputed forward", 119, 140)
    run(trace, 120, [SOFTMAX])
    passes = {caller.path: caller.pass_name for kernel in trace.diagnose().kernels for caller in kernel.callers}
    assert passes[("loss.backward", "recomputed forward")] == passes[("loss.backward",)] == "backward"
    assert passes[("optimizer step",)] == "optimizer"
    assert {passes[("forward_backward",)], passes[("decode image",)]}.isdisjoint({"backward", "decode"})


def test_a_decoding_run_is_decode():
    compute = diagnosed("launch-bound-decode").compute
    assert by(compute, "pass_name").most_common(1)[0][0] == "decode"


def test_the_tree_has_total_self_launches_and_idle_time(trace):
    trace.range("model", -1, 400)
    run(trace, 0, [ADD])
    trace.range("attention", 19, 350)
    run(trace, 20, [GEMM])
    run(trace, 300, [SOFTMAX])
    run(trace, 500, ["mine"])
    compute = trace.diagnose().compute
    assert outline(compute) == [(0, "all", 40, 10), (1, "model", 30, 10), (2, "attention", 20, 20)]
    assert [node.launches for node in compute.tree] == [4, 3, 2]
    assert compute.tree[2].idle_ns == (25 - 19 + 305 - 38 + 350 - 318) * 1000  # until each launch call returned
    assert by(compute, "family")["other"] == 10


def test_the_autograd_threads_work_lies_under_the_range_that_waits_for_it(trace):
    trace.range("update", -1, 200)
    run(trace, 0, [GEMM, FILL])
    trace.range("autograd::engine::evaluate_function: GeluBackward0", 39, 55, tid=AUTOGRAD)
    run(trace, 40, [GELU_BACKWARD, GEMM], AUTOGRAD)
    assert outline(trace.diagnose().compute)[1:] == [
        (1, "update", 40, 20),
        (2, "autograd_thread", 20, 10),
        (3, "autograd::engine::evaluate_function: GeluBackward0", 10, 10),
    ]


def test_an_operator_of_the_waiting_thread_does_not_hold_the_autograd_threads_work(trace):
    trace.range("backward", 30, 200)
    run(trace, 0, [GEMM, FILL])
    trace.range("torch::autograd::AccumulateGrad", 38, 44)
    trace.range("GeluBackward0", 39, 55, tid=AUTOGRAD)
    trace.range("MmBackward0", 55, 70, tid=AUTOGRAD)
    run(trace, 40, [GELU_BACKWARD, GEMM], AUTOGRAD)
    assert [row[:3] for row in outline(trace.diagnose().compute)[1:]] == [
        (1, "backward", 20),
        (2, "MmBackward0", 10),
        (2, "GeluBackward0", 10),
    ]


def test_a_product_under_a_convolution_operator_is_convolution(trace):
    trace.range("aten::conv2d", -2, 39)
    trace.range("aten::addmm", -1, 19)
    trace.range("aten::convert_element_type", 39, 60)
    run(trace, 0, [GEMM] * 3)
    assert by(trace.diagnose().compute, "family") == {"convolution": 20, "matrix multiply": 10}


@pytest.mark.parametrize(("last", "trains"), [(ADD, False), (GELU_BACKWARD, True)])
def test_only_training_is_held_to_the_mfu_of_training(trace, last, trains):
    for step in range(6):
        trace.range("step", step * 100 - 1, step * 100 + 90)
        run(trace, step * 100, ["ampere_bf16_s16816gemm_128x128_nn", last])
    rungs = trace.diagnose(window="auto", job=Job(flops_per_step=1e9, peak_tflops=100)).utilisation.rungs
    assert ("healthy for training" in next(row.reading for row in rungs if row.id == "mfu")) == trains


@pytest.mark.parametrize(
    ("label", "names"), [("layers.{}", ["layers.0", "layers.1", "layers.2"]), ("Block", [None] * 3)]
)
def test_layers_fold_together_and_open_into_each(trace, label, names):
    for start in range(0, 4000, 1000):
        trace.range(f"step {start // 1000}", start - 2, start + 900)
        for layer in range(3):
            at = start + 200 * layer
            trace.range(label.format(layer), at - 1, run(trace, at, [GEMM] * (layer + 1)))
    node = trace.diagnose().compute.tree[2]
    assert (node.count, node.total_ns) == (12, 240_000)
    assert [(one.name, one.total_ns / 1000) for one in node.repetitions] == list(zip(names, (40, 80, 120), strict=True))


def test_layers_are_found_among_bare_operators(trace):
    operators = ["embedding", *["linear", "softmax", "linear", "add"] * 5, "argmax"]
    for start in range(0, 4000, 1000):
        trace.range(f"step {start // 1000}", start - 2, start + 900)
        for number, operator in enumerate(operators):
            at = start + 20 * number
            trace.range(f"aten::{operator}, op_id = {at}", at - 1, at + 10)
            run(trace, at, [operator])
    diagnosis = trace.diagnose()
    assert outline(diagnosis.compute)[2:4] == [(2, "block", 800, 0), (3, "aten::linear", 400, 400)]
    assert [one.total_ns for one in diagnosis.compute.tree[2].repetitions] == [160_000] * 5
    assert diagnosis.kernels[0].callers[0].path == ("step #", "aten::linear")


def test_a_kernel_opens_into_its_shapes_and_callers(trace):
    for number, (label, blocks, length) in enumerate([("up", 64, 30), ("down", 8, 10), ("up", 64, 50)]):
        at = 100 * number
        trace.range(label, at - 1, at + 9)
        trace.kernel(at, at + 10, at + 10 + length, GEMM, shape=Shape(blocks=blocks, threads=128))
    kernel = trace.diagnose().kernels[0]
    assert [(shape.grid[0], shape.count, shape.mean_ns) for shape in kernel.shapes] == [(64, 2, 40_000), (8, 1, 10_000)]
    assert [(caller.path, caller.total_ns) for caller in kernel.callers] == [(("up",), 80_000), (("down",), 10_000)]


def test_redaction_covers_the_tree_and_the_callers(trace):
    trace.range("SECRET model", -2, 100)
    for layer in range(3):
        trace.range(f"SECRET.{layer}", 20 * layer - 1, run(trace, 20 * layer, [f"SECRET_{'abc'[layer]}"]) - 2)
    diagnosis = trace.diagnose(redact=True)
    assert len(diagnosis.compute.tree[2].repetitions) == 3
    assert "SECRET" not in diagnosis.to_json() + diagnosis.to_html() + diagnosis.to_markdown()


@pytest.mark.parametrize(
    "names",
    [
        {
            "void xmma_cudnn::gemm::kernel<xmma_cudnn::implicit_gemm::wgrad_indexed::Kernel_traits<A>>(T1)": (
                "implicit_gemm::wgrad_indexed::kernel"
            ),
            "std::enable_if<!T7, void>::type internal::gemvx::kernel<int, float>(T13)": "gemvx::kernel",
        },
        {"void scale<float>(T1 *)": "scale [float]", "void scale<__half>(T1 *)": "scale [__half]"},
        {"void tile<(int)4, (int)64>(int)": "tile [64]", "void tile<(int)4, (int)128>(int)": "tile [128]"},
        {"void a::twin(int)": "twin #1", "void b::twin(int)": "twin #2"},
    ],
)
def test_a_short_name_says_what_the_kernel_is_and_how_it_differs(names):
    assert short_names(names) == names


def test_the_tree_folds_and_the_chart_zooms(show):
    with show(diagnosed("data-stall").to_html()) as page:
        rows = page.locator("#range-tree tbody tr:visible")
        unfolded = rows.count()
        page.locator("#node-0 button").press("Enter")
        assert rows.count() == 1 < unfolded

        cell = page.locator("#icicle span", has_text="backward").first
        cell.click()
        assert cell.bounding_box()["width"] == pytest.approx(page.locator("#icicle").bounding_box()["width"], abs=1)
        assert "backward" in page.locator("#range-tree .chosen:visible").inner_text()


@pytest.mark.parametrize(
    ("mangled", "short"),
    [
        (
            "_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalIN4cute5tupleIJiiEEEEEvNT_6ParamsE",
            "device_kernel<GemmUniversal>",
        ),
        ("_ZN4vllm26cross_device_reduce_1stageI6__halfLi2EEEvPNS_8RankDataE", "cross_device_reduce_1stage"),
        ("_Z4ringi", "ring"),
        ("_Z9", "_Z9"),
    ],
)
def test_a_name_that_was_left_mangled_is_shortened_like_any_other(mangled, short):
    assert short_names([mangled]) == {mangled: short}
