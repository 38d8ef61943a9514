"""Operators, from their ranges to the report."""

import pytest

from builders import codes
from conftest import COUNTERS, diagnosed
from nsys_diagnose import Job, diagnose
from sample_traces.simulator.program import simulate
from sample_traces.simulator.recording import D2D
from sample_traces.simulator.workload import Workload

SGEMM, BF16_GEMM = "ampere_sgemm_128x64_nn", "ampere_bf16_s16816gemm_bf16_128x128_tn"
POINTWISE = "void at::native::vectorized_elementwise_kernel<(int)4, at::native::Functor<float>>(int)"
SQUARE = [[1000, 1000], [1000, 1000]]  # 2 GFLOP
IMAGE, WEIGHT, HALVED = [1, 8, 16, 16], [8, 8, 3, 3], [1, 8, 8, 8]
SHAPES_FLAG = "--pytorch=autograd-shapes-nvtx"


def operator(trace, name, sizes, start, end, tid=None):
    trace.range(f"aten::{name}, op_id = {start}, sizes = {sizes}, input_op_ids = [(1,0)]", start, end, tid)


def call(trace, name, sizes, start, time=200, kernel=SGEMM, tid=None):
    operator(trace, name, sizes, start, start + 8, tid)
    trace.kernel(start + 1, start + 10, start + 10 + time, kernel, tid=tid)


def rows(diagnosis):
    return [
        (row.name.removeprefix("aten::"), row.count, row.total_ns // 1000, row.flops) for row in diagnosis.operators
    ]


def mfu(diagnosis):
    return next(rung for rung in diagnosis.utilisation.rungs if rung.id == "mfu")


@pytest.fixture
def a100(trace):
    trace.out.gpu()
    return trace


def test_nested_operators_count_their_work_and_time_once(a100):
    operator(a100, "linear", SQUARE, 0, 100)
    operator(a100, "addmm", [[1000], *SQUARE, [], []], 1, 99)
    call(a100, "copy_", [[1000, 1000], [1000], []], 2, 10, POINTWISE)
    a100.kernel(20, 30, 230, SGEMM)
    a100.kernel(30, 230, 240, "splitKreduce_kernel")
    operator(a100, "sum", [[1000], []], 300, 320)
    call(a100, "sum", [[1000], [], []], 301, 5, POINTWISE)
    a100.kernel(400, 410, 435, "custom")
    diagnosis = a100.diagnose()
    assert rows(diagnosis) == [("addmm", 1, 210, 2 * 10**9), ("copy_", 1, 10, 0), ("sum", 1, 5, 1000)]
    assert (diagnosis.operator_roofline.modelled_share, diagnosis.operator_roofline.outside_share) == (0.9, 0.1)


def test_a_product_inside_a_convolution_is_not_counted_again(a100):
    operator(a100, "convolution_backward", [IMAGE, IMAGE, WEIGHT], 0, 100)
    a100.kernel(1, 10, 20, "im2col_kernel<float>")
    call(a100, "mm", [[8, 72], [72, 256]], 20, 30)
    assert rows(a100.diagnose()) == [("convolution_backward", 1, 40, 2 * 2 * 256 * 576)]


def test_work_belongs_to_the_thread_that_launched_it(a100):
    operator(a100, "exp", [[1000]], 0, 1000)
    call(a100, "mm", SQUARE, 100, tid=77)
    assert rows(a100.diagnose()) == [("mm", 1, 200, 2 * 10**9)]


def test_a_row_is_one_operator_shape_and_precision(a100):
    for number, kernel in enumerate([SGEMM, "ampere_sgemm_32x128_tn", BF16_GEMM]):
        call(a100, "mm", SQUARE, 1000 * number, kernel=kernel)
    plain, tensor = a100.diagnose().operators
    assert (plain.count, plain.precision, plain.bytes, plain.bound) == (2, "fp32", 24_000_000, "compute")
    assert (tensor.count, tensor.precision, tensor.bytes) == (1, "bf16", 6_000_000)
    assert (plain.roof_share, tensor.roof_share) == pytest.approx((10 / 19.5, 10 / 312), 1e-3)


def test_a_convolutions_stride_shows_in_the_operator_after_it(a100):
    for start, result in ((0, IMAGE), (1000, HALVED), (2000, None)):
        operator(a100, "convolution", [IMAGE, WEIGHT, []], start, start + 100)
        operator(a100, "_convolution", [IMAGE, WEIGHT, []], start + 1, start + 99)
        operator(a100, "copy_", [IMAGE, IMAGE], start + 2, start + 3)
        call(a100, "cudnn_convolution", [IMAGE, WEIGHT], start + 10, 100, "fprop_f32")
        if result:
            operator(a100, "add_", [[], [], []], start + 190, start + 195)
            operator(a100, "cudnn_batch_norm", [result, [8]], start + 200, start + 210)
    assert rows(a100.diagnose()) == [("_convolution", 2, 200, 2 * 576 * (256 + 64)), ("_convolution", 1, 100, None)]


def test_or_in_its_gradient_and_a_first_layer_has_only_one(a100):
    call(a100, "_convolution", [IMAGE, WEIGHT, []], 0, 200, "fprop_f32")
    call(a100, "convolution_backward", [HALVED, IMAGE, WEIGHT], 1000, 100, "wgrad_f32", tid=77)
    assert [row.flops for row in a100.diagnose().operators] == [2 * 576 * 64] * 2


def test_a_plain_copy_moves_the_bytes_that_the_trace_records(a100):
    operator(a100, "copy_", [[1000], [1000], []], 0, 10)
    a100.copy(D2D, 2000, (1, 5), (10, 20))
    (row,) = a100.diagnose().operators
    assert (row.family, row.flops, row.bytes) == ("copy", 0, 4000)


def test_a_call_at_the_windows_edge_counts_by_its_time_inside(a100):
    call(a100, "mm", SQUARE, 0, 1000)
    call(a100, "mm", SQUARE, 1000, 1000)
    assert rows(a100.diagnose(window="1.00001:1.00151")) == [("mm", 2, 1500, 3 * 10**9)]


def test_mfu_needs_no_flags_and_gives_way_to_them(a100):
    for start in range(0, 4000, 200):
        call(a100, "mm", SQUARE, start)
    found = mfu(a100.diagnose())
    assert found.value == pytest.approx(10 / 312, 1e-4)
    assert "51% of that lower peak" in found.reading
    assert mfu(a100.diagnose(job=Job(precision="fp32"))).value == pytest.approx(10 / 19.5, 1e-4)
    assert "modelled" in found.source
    assert mfu(a100.diagnose(job=Job(recompute=True))).value == pytest.approx(7.5 / 312, 1e-4)
    assert mfu(a100.diagnose(job=Job(flops_per_step=1e9))).value == pytest.approx(5 / 312, 1e-4)
    given = a100.diagnose(job=Job(peak_tflops=40, peak_gb_per_s=1000))
    assert (mfu(given).value, given.operators[0].roof_share) == (0.25, 0.25)
    assert given.operator_roofline.peak_bytes_per_s == 1e12


def test_nothing_passes_its_peak(a100):
    call(a100, "mm", SQUARE, 0, 50)
    call(a100, "exp", [[1000, 1000]], 98, 2, POINTWISE)
    diagnosis = a100.diagnose()
    assert [(row.bound, row.roof_share) for row in diagnosis.operators] == [("compute", None), ("cache", None)]
    assert mfu(a100.diagnose(job=Job(precision="fp32"))).value == 0.5
    assert "mfu_impossible" not in codes(diagnosis)


@pytest.mark.parametrize(("hidden_us", "stated"), [(100, True), (300, False)])
def test_mfu_says_when_matrix_kernels_have_no_shapes(a100, hidden_us, stated):
    call(a100, "mm", SQUARE, 0)
    a100.kernel(100, 210, 210 + hidden_us, SGEMM)
    found = mfu(a100.diagnose())
    assert "only 67% of the matrix kernels'" in found.source if stated else found.value is None


def test_an_unknown_gpu_gets_rates_and_no_roof(trace):
    call(trace, "mm", SQUARE, 0)
    diagnosis = trace.diagnose()
    assert (diagnosis.operators[0].flops_per_s, diagnosis.operators[0].roof_share) == (1e13, None)
    assert "--peak-tflops" in mfu(diagnosis).how_to_get
    assert "--peak-tflops" in diagnosis.to_markdown()


@pytest.mark.parametrize("sizes", ["[[10, 20], [20", "[[-1, 20], [20, 30]]", f"[[{'9' * 30}, 2], [2, 3]]", "[]"])
def test_damaged_shapes_leave_the_work_unknown(a100, sizes):
    call(a100, "mm", sizes, 0)
    assert rows(a100.diagnose()) == [("mm", 1, 200, None)]


@pytest.mark.parametrize(("version", "asks"), [(None, True), ("2025.3.1.90", True), ("2023.4.4.54", False)])
def test_the_command_asks_for_missing_shapes_if_nsys_can_record_them(a100, version, asks):
    a100.range("aten::mm, op_id = 1", 0, 8)
    a100.kernel(1, 10, 210, SGEMM)
    if version:
        a100.out.add("META_DATA_EXPORT", name="EXPORT_PRODUCT_VERSION", value=version)
    diagnosis = a100.diagnose()
    assert (rows(diagnosis), diagnosis.operator_roofline) == ([("mm", 1, 200, None)], None)
    assert (SHAPES_FLAG in diagnosis.capture.command) == asks
    assert any("emit_nvtx" in note.value for note in diagnosis.capture.notes)


def test_it_does_not_ask_outside_pytorch_or_when_it_has_them(a100):
    a100.kernel(1, 10, 210, SGEMM)
    assert SHAPES_FLAG not in a100.diagnose().capture.command
    call(a100, "mm", SQUARE, 300)
    assert SHAPES_FLAG not in a100.diagnose().capture.command


def test_small_rows_are_summed_and_lose_no_work(a100):
    for size in range(1, 1101):
        call(a100, "mm", [[size, 10], [10, 10]], 2000 * size, size)
    found = rows(a100.diagnose())
    assert (len(found), sum(flops for *_, flops in found)) == (1001, 200 * sum(range(1101)))
    assert ("mm", 100, 5050, 200 * 5050) in found


def test_redaction_withholds_names_and_shapes(a100):
    call(a100, "mm", [[1237, 1000], [1000, 1000]], 0)
    diagnosis = a100.diagnose(redact=True)
    assert (diagnosis.operators[0].shapes, diagnosis.operators[0].family) == (None, "matmul")
    assert "aten::" not in diagnosis.to_json() + diagnosis.to_markdown()


def test_the_demo_has_a_roofline_of_operators_that_agrees_with_its_counters(show):
    diagnosis = diagnosed("data-stall", COUNTERS)
    modelled = next(row for row in diagnosis.operators if row.family == "matmul" and row.precision == "fp32")
    counted = next(point for point in diagnosis.roofline.points if "sgemm" in point.kernel)
    assert modelled.flops_per_s == pytest.approx(counted.flops_per_s, 0.05)
    with show(diagnosis.to_html()) as page:
        assert page.locator("#operator-chart .point").count() == sum(bool(row.flops) for row in diagnosis.operators)
        assert "work unknown" in page.locator("#operators table").inner_text()


def test_the_files_of_several_ranks_share_their_rows(tmp_path):
    run = simulate(Workload(ranks=2, steps=5, layers=1, operators=True), file_per_rank=True)
    paths = [out.write(tmp_path / f"rank{rank}.sqlite") for rank, out in enumerate(run.recordings)]
    one, both = (diagnose(*given, window="full").operators for given in (paths[:1], paths))
    assert {(row.name, row.shapes): 2 * (row.flops or 0) for row in one} == {
        (row.name, row.shapes): row.flops or 0 for row in both
    }
