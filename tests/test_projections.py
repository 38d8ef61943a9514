"""Another GPU, another batch, more GPUs, and the choice among them."""

import pytest

from benchmarks.test_scale_out import holds
from builders import finding
from conftest import diagnosed, sample
from nsys_diagnose import Job, OptionError, compare, diagnose
from nsys_diagnose.hardware.lookup import gpu_named, short_name
from running import command_here
from sample_traces.simulator.lockstep import Job as Simulated

GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_tn"
POINTWISE = "void at::native::vectorized_elementwise_kernel<(int)4, at::native::Functor<c10::BFloat16>>(int)"
A100, H100 = "NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3"


def model(trace, kernel_us, rows=None, gpu=A100, kernel=GEMM, blocks=4096):
    """Twelve steps of eight layers, queued ahead. With `rows`, each product has shapes, and 8192 by 8192 weights."""
    trace.out.gpu(name=gpu).update({"computeMajor": 9} if gpu == H100 else {})
    now = 0
    for step in range(12):
        trace.range(f"step {step}", now, now + 8 * (kernel_us + 4) + 30)
        for layer in range(8):
            launch, start = now + 1 + 12 * layer, now + 10 + layer * (kernel_us + 4)
            if rows:
                trace.range(
                    f"aten::mm, op_id = {launch}, sizes = [[{rows}, 8192], [8192, 8192]]", launch - 0.5, launch + 5.5
                )
            trace.kernel(launch, start, start + kernel_us, kernel).update(gridX=blocks, blockX=256)
            trace.kernel(launch + 6, start + kernel_us + 1, start + kernel_us + 3, POINTWISE).update(gridX=blocks)
        trace.sync(now + 100, now + 8 * (kernel_us + 4) + 14)
        now += 8 * (kernel_us + 4) + 31
    return trace.write()


def answer(path, *changes):
    return diagnose(path, what_if=changes, job=Job(inference=True)).what_if


@pytest.mark.parametrize(
    ("typed", "name", "memory_gb"),
    [
        ("h100", "H100", 80),
        (H100, "H100", 80),
        ("a100-40gb", "a100-40gb", 40),
        ("rtx4090", "RTX 4090", 24),
        ("4090", "RTX 4090", 24),
        ("Tesla V100-PCIE-16GB", "V100-PCIE-16GB", 16),
    ],
)
def test_a_gpu_is_found_as_people_write_it(typed, name, memory_gb):
    gpu = gpu_named(typed)
    assert (short_name(gpu.name), gpu.memory_bytes) == (name, memory_gb * 2**30)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["gpu=Z9000"], "no GPU called"),
        (["gpu=<b>H100"], "no GPU called"),
        (["gpu"], "needs a name"),
        (["gpu=GH200"], "bandwidth"),
        (["gpus=1.5"], "whole number"),
        (["batch=0"], "factor"),
        (["batch=2", "batch=4"], "only one"),
    ],
)
def test_a_projection_that_makes_no_sense_is_refused(changes, words):
    with pytest.raises(OptionError, match=words):
        diagnose(sample("healthy"), what_if=changes)


def test_a_large_product_follows_the_peak_and_a_thin_one_the_bandwidth(trace):
    large = answer(model(trace, 2200, rows=4096), "gpu=H100")
    assert large.speedup.low <= 989 / 312 <= large.speedup.high <= 2 * large.speedup.low
    assert large.known_share > 0.99


def test_a_thin_product_gains_from_bandwidth_and_from_a_batch(trace):
    path = model(trace, 90, rows=4)
    assert answer(path, "gpu=H100").speedup.expected == pytest.approx(3350 / 2039, rel=0.12)
    batched = answer(path, "batch=4")
    assert 3.4 < batched.speedup.expected <= 4
    both = answer(path, "batch=4", "gpu=H100", "sync")
    assert both.speedup.expected > 1.4 * batched.speedup.expected

    diagnosis = diagnose(path, job=Job(inference=True))
    assert (diagnosis.findings[0].id, diagnosis.decision.winner) == ("small-batch", "batch")
    assert "small-batch" not in [step.finding for step in diagnosis.plan]
    option = next(own for own in diagnosis.decision.options if own.kind == "batch")
    assert option.speedup == finding(diagnosis, "small-batch").speedup == answer(path, option.what_if).speedup


def test_a_full_gpu_gains_nothing_from_a_batch_or_from_its_own_model(trace):
    path = model(trace, 2200, rows=4096)
    assert answer(path, "batch=4").speedup.expected == pytest.approx(1, abs=0.03)
    assert answer(path, "gpu=A100").speedup.expected == 1
    assert "small-batch" not in {own.id for own in diagnose(path, job=Job(inference=True)).findings}


def test_a_missing_precision_and_a_smaller_memory_are_named(trace):
    notes = " ".join(answer(model(trace, 2200, rows=4096), "gpu=T4").notes)
    assert "no BF16" in notes
    assert "no memory records" in notes


def test_unknown_work_is_declined_where_peak_and_bandwidth_disagree(trace):
    with pytest.raises(OptionError, match=r"anything from .* not known"):
        answer(model(trace, 500, kernel="stencil"), "gpu=L40S")


@pytest.mark.parametrize("name", ["data-stall", "launch-bound-decode"])
def test_a_faster_gpu_does_nothing_for_a_late_host(name):
    assert diagnose(sample(name), what_if="gpu=B200").what_if.speedup.high < 1.1
    assert diagnosed(name).decision.winner in ("fix", "batch")


def test_a_loader_makes_a_larger_batch_useless():
    assert diagnose(sample("data-stall"), what_if="batch=4").what_if.speedup.expected < 1.1


def test_more_gpus_agree_with_the_rerun(tmp_path):
    assert all(holds(seed, tmp_path) for seed in (1, 2))


def test_a_solver_is_not_taken_to_be_data_parallel(tmp_path):
    job = Simulated(0)
    for _ in range(8):
        with job.step():
            job.ranks[0].kernel("stencil", 10**6)
    with pytest.raises(OptionError, match="how the work would divide"):
        diagnose(job.out.write(tmp_path / "solver.sqlite"), what_if="gpus=4")


@pytest.mark.parametrize(("gpu", "kernel_us", "found"), [(H100, 700, True), (H100, 30, False), (A100, 700, False)])
def test_fp8_is_for_large_products_on_a_gpu_that_has_it(trace, gpu, kernel_us, found):
    findings = {own.id: own for own in diagnose(model(trace, kernel_us, gpu=gpu)).findings}
    assert ("fp8-matmul" in findings) == found
    assert not found or (
        1.1 < findings["fp8-matmul"].speedup.expected < 2 and "accuracy" in findings["fp8-matmul"].title
    )


def test_costs_are_in_the_clients_units():
    job = Job(gpu_hour_price=3.6, tokens_per_step=500, samples_per_step=10, total_tokens=10**9)
    diagnosis = diagnose(sample("data-stall"), job=job)
    cost, step_cost = diagnosis.cost, diagnosis.steps.mean_ns * 1e-12
    amounts = (cost.per_step, cost.per_million_tokens, cost.per_million_samples, cost.per_run)

    assert [own.now / step_cost for own in amounts] == pytest.approx([1, 2000, 100_000, 2 * 10**6], rel=1e-3)
    assert [own.now / own.after_plan for own in amounts] == pytest.approx(
        [diagnosis.plan[-1].expected_so_far] * 4, rel=1e-3
    )
    assert diagnosis.decision.run_ns.now == pytest.approx(diagnosis.steps.mean_ns * 2 * 10**6, rel=1e-3)
    assert diagnosed("data-stall").cost is None
    with pytest.raises(OptionError, match="needs --tokens-per-step"):
        diagnose(sample("data-stall"), job=Job(total_tokens=10**9))


@pytest.mark.parametrize(("price", "winner"), [(3, "gpu"), (12, None)])
def test_prices_decide_whether_to_buy(trace, price, winner):
    diagnosis = diagnose(model(trace, 2200, rows=4096), job=Job(gpu_prices={"A100": 2, "H100": price}))
    option = next(own for own in diagnosis.decision.options if own.what_if == "gpu=H100")
    assert option.break_even_price == pytest.approx(2 * option.speedup.expected, rel=1e-3)
    assert option.unit_cost == pytest.approx(diagnosis.cost.per_step.now * price / option.break_even_price, rel=1e-3)
    assert diagnosis.decision.winner == winner


def test_prices_come_from_the_settings_file_and_the_command_line(tmp_path):
    (settings := tmp_path / "settings.toml").write_text("[gpu-price]\nH100 = 3\nB200 = 6.5\n")
    done = command_here(sample("healthy"), "-o", tmp_path / "out.html", "--config", settings, "--gpu-price", "H100=2")
    assert done.returncode == 0
    assert "--gpu-price H100=2 B200=6.5" in (tmp_path / "out.html").read_text(encoding="utf-8")
    assert "plain number" in command_here(sample("healthy"), "--gpu-price", "H100=2,50").stderr


def test_a_comparison_gives_the_cost_of_the_same_work():
    comparison = compare(sample("data-stall"), sample("healthy"), gpu_hour_price=3.6)
    (cost,) = comparison.costs
    assert cost.before == pytest.approx(comparison.before.time_ns * 1e-12)
    assert cost.before / cost.after == pytest.approx(comparison.speedup.expected)


@pytest.mark.parametrize("relays", [True, False])
def test_a_launcher_that_sleeps_on_another_threads_sync_follows_the_gpu(trace, relays):
    """Each step is launched one ahead. The look-alike wakes long after the sync returns, for something else."""
    for step in range(14):
        now = step * 10_000
        trace.range(f"step {step}", now + (200 if relays else 5000), now + 6000)
        trace.kernel(now + (210 if relays else 5010), now + 10_001, now + 20_000, GEMM)
        trace.sync(now + 100, now + 10_005, "cudaEventSynchronize", tid=9)
    assert (trace.diagnose(window="auto", what_if="kernels=2").what_if.speedup.expected > 1.8) == relays


def test_a_loader_stays_the_limit_on_a_faster_gpu(stalled):
    assert next(own for own in stalled.decision.options if own.label == "H100").next_bottleneck == "data_stall"
