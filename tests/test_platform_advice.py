"""Advice and figures that are true of this platform, this GPU and this optimizer."""

import re
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from builders import Builder, finding, ns
from nsys_diagnose import Job, diagnose
from sample_traces.simulator import recording
from sample_traces.simulator.kineto import write_kineto
from sample_traces.simulator.program import simulate
from sample_traces.simulator.workload import Workload
from test_compute_recipes import BACKWARD, BF16_GEMM, CONVOLUTION, INFERENCE_NORM, SGEMM, foreach, pointwise, run
from test_kineto import host, with_events

WINDOWS, WSL = ("SoftwarePlatform", "Windows"), ("KernelVersion", "5.15.153.1-microsoft-standard-WSL2")
LINUX = ("SoftwarePlatform", "Linux")
UPDATE = [foreach("BinaryOpScalarFunctor<float>"), foreach("UnaryOpFunctor<Sqrt>"), foreach("PointwiseOpScalarFunctor")]
CHAIN = [pointwise("Add"), pointwise("Mul"), pointwise("Relu")]
COMPILABLE = [CHAIN, [BF16_GEMM, BACKWARD, *UPDATE], [CONVOLUTION, INFERENCE_NORM, CHAIN[0]], None]


def on(trace, setting):
    trace.out.add("TARGET_INFO_SYSTEM_ENV", name=setting[0], value=setting[1])
    return trace


def advice(diagnosis):
    return " ".join(text for found in diagnosis.findings for text in (found.title, *found.actions))


def launch_bound(trace):
    for number in range(200):
        trace.kernel(20 * number, 20 * number + 8, 20 * number + 10, pointwise("Add"))
    return trace


@pytest.mark.parametrize(
    ("kernels", "setting", "compiles"),
    [
        *((kernels, WINDOWS, False) for kernels in COMPILABLE),
        *((kernels, setting, True) for kernels, setting in zip(COMPILABLE, (WSL, LINUX) * 2, strict=True)),
    ],
)
def test_windows_is_not_told_to_compile(trace, setting, compiles, kernels):
    diagnosis = run(on(trace, setting), kernels) if kernels else launch_bound(on(trace, setting)).diagnose()
    assert bool(re.search(r"torch\.compile|TORCHINDUCTOR", advice(diagnosis))) == compiles


def test_windows_with_triton_is_told_to_compile(trace):
    assert "torch.compile" in advice(run(on(trace, WINDOWS), [*CHAIN, "triton_red_fused_sum_0"]))


def test_a_pytorch_trace_shows_windows_by_its_paths(tmp_path):
    frame = host("python_function", "torch\\cuda\\__init__.py(9): f", 0, 5)
    assert "torch.compile" not in advice(diagnose(with_events(launch_bound(Builder(tmp_path)), frame)))
    assert "torch.compile" in advice(diagnose(with_events(launch_bound(Builder(tmp_path)))))


@pytest.mark.parametrize(("setting", "has_osrt"), [(WINDOWS, False), (WSL, True)])
def test_windows_is_not_told_to_trace_os_calls(trace, setting, has_osrt):
    on(trace, setting).kernel(0, 10, 100)
    trace.kernel(5000, 5010, 5100)
    assert ("osrt" in trace.diagnose().to_json()) == has_osrt


@pytest.mark.parametrize(("setting", "prefetches"), [(WINDOWS, False), (WSL, False), (LINUX, True)])
def test_windows_driver_is_not_told_to_prefetch(trace, setting, prefetches):
    on(trace, setting).kernel(0, 1010, 1100)
    for kind, start in ((11, 10), (12, 4000), (12, 9000)):
        trace.out.copy(kind, 10**7, recording.PAGEABLE, ns(start), ns(start + 1000), trace.out.place(0))
    diagnosis = trace.diagnose()
    assert {"unified-memory", "host-code"} <= {found.id for found in diagnosis.findings}
    assert ("prefetch" in advice(diagnosis).lower()) == prefetches


@pytest.mark.parametrize(("capability", "is_volta"), [((7, 0), True), ((7, 2), True), ((7, 5), False)])
def test_volta_is_told_which_ncu_runs_there(trace, capability, is_volta):
    assert ("Nsight Compute 2025.2 or earlier" in run(trace, [SGEMM], capability).to_html()) == is_volta


@pytest.mark.parametrize(
    ("optimizers", "takes_fused", "compiles"),
    [(["AdamW"], True, False), (["Adadelta"], False, True), (["SGD", "Muon"], True, True), ([], True, True)],
)
def test_only_an_optimizer_that_has_fused_is_told_to_use_it(trace, optimizers, takes_fused, compiles):
    for name in optimizers:
        trace.range(f"Optimizer.step#{name}.step", 1, 2)
    actions = " ".join(finding(run(trace, [BF16_GEMM, BACKWARD, *UPDATE]), "unfused-optimizer").actions)
    assert ("fused=True" in actions, "torch.compile" in actions) == (takes_fused, compiles)
    assert actions.startswith("If it is") == (not optimizers)


def test_tf32_is_advised_on_a_geforce_at_the_gain_that_it_has_there(trace):
    found = finding(
        run(trace, [(SGEMM, 10_000), (CHAIN[0], 5)], (8, 9), name="NVIDIA GeForce RTX 4090"), "no-tensor-cores"
    )
    assert "set_float32_matmul_precision" in found.actions[0]
    assert found.speedup.low <= 1.32 < found.speedup.expected < 1.86 <= found.speedup.high


def test_each_rank_of_the_advised_snippet_writes_its_own_file(tmp_path):
    snippet = diagnose(write_kineto(simulate(Workload(steps=4)).recording, tmp_path / "t.json")).capture.command
    names = set()
    for rank in range(2):
        torch = MagicMock(distributed=SimpleNamespace(is_initialized=lambda: True, get_rank=lambda rank=rank: rank))
        exec(snippet, {"torch": torch, "loader": []})
        names.add(torch.profiler.tensorboard_trace_handler.call_args.args)
    assert len(names) == 2


def mfu(diagnosis):
    return next(rung.value for rung in diagnosis.utilisation.rungs if rung.id == "mfu")


@pytest.mark.parametrize(
    ("kernel", "peak_tflops"),
    [
        ("nvjet_sm100_qqtst_128x256_128x6_2x1_2cta_v_bz_TNT", 4500),
        ("nvjet_qrtst_128x160_128x5_1x2_h_bz_coopA_algo2_TNT", 4500),
        ("cutlass3x_sm100_bstensorop_s128x128x32gemm_block_scaled_ue8m0xe4m3_ue8m0xe4m3_f32_bf16_bf16_1sm", 4500),
        ("bmm_Bfloat16_MxE2m1MxE4m3_Fp32_t128x16x256u2_s3", 4500),
        ("nvjet_sm100_ootst_128x128_256x7_4x1_2cta_v_bx_Avec16UE4M3_Bvec16UE4M3_TNT", 9000),
        ("cutlass3x_sm100_bstensorop_s256x192x64gemm_block_scaled_ue4m3xf4_ue4m3xf4_f32_f16_f16_2sm", 9000),
        ("nvjet_sm100_tst_64x8_64x16_4x1_v_bz_TNT", 2250),
    ],
)
def test_mfu_is_of_the_peak_of_the_inputs_precision(trace, kernel, peak_tflops):
    diagnosis = run(trace, [kernel], (10, 0), job=Job(flops_per_step=1e12), name="NVIDIA B200")
    step_s = diagnosis.steps.mean_ns / 1e9
    assert mfu(diagnosis) == pytest.approx(1 / step_s / peak_tflops, rel=0.01)


@pytest.mark.parametrize(("backward", "flops_per_parameter"), [([], 2), ([BACKWARD], 6)])
def test_parameters_count_for_the_passes_that_the_trace_shows(trace, backward, flops_per_parameter):
    given = run(trace, [BF16_GEMM, CHAIN[0], *backward], job=Job(flops_per_step=flops_per_parameter * 1e11))
    assert mfu(trace.diagnose(window="auto", job=Job(parameters=1e8, tokens_per_step=1000))) == mfu(given)


def test_windows_gets_commands_for_its_own_shell(trace):
    coverage = run(on(trace, WINDOWS), [SGEMM, 'a"%b%']).counter_coverage
    assert re.search(r'--kernel-id "[^"%]+" -f', coverage.profile_command)
    assert coverage.export_command.startswith("ncu ")


def test_no_ncu_command_names_the_few_kernels_outside_whole_graphs(corpus):
    assert corpus.result("mamba-graph-level-a5000").counter_coverage.profile_command is None
