"""The gate passes only on evidence, and answers for the whole workload. Times are microseconds."""

import itertools
import json
from dataclasses import replace

import pytest

from builders import Builder, add_table
from conftest import ROOT, diagnosed, sample
from nsys_diagnose import Diagnosis, Gate, InputError, OptionError, compare, diagnose
from programs import GEMM, NORM, POINTWISE, Program
from sample_traces.simulator.workload import Workload

STALLED, HEALTHY = sample("data-stall"), sample("healthy")
CONVNET = [f"sm80_xmma_fprop_implicit_gemm_{size}" for size in "abcdefgh"]
TRANSFORMER = [f"ampere_sgemm_128x64_{layout}" for layout in "abcdefgh"]
SESSIONS = "06b23ef7-0fe0-4bba-91b5-13fd260d5fe9", "6040a52f-4cd4-4b36-93e4-d3fd260d5fe9"


@pytest.fixture
def written(tmp_path):
    """The trace of a function that is given a `Program`."""
    numbers = itertools.count()

    def write(body, **options):
        (folder := tmp_path / str(next(numbers))).mkdir()
        program = Program(Builder(folder))
        body(program, **options)
        return program.trace.write()

    return write


def train(p, steps=60, kernels=(GEMM, NORM, POINTWISE), time=500, pause_at=(), slow_at=(), validation_wait=None):
    for step in p.steps(steps):
        with p.range("step"):
            p.upload(1_000_000)
            p.run(*kernels, time=time)
            if step in slow_at:
                p.run("rebuild_index", time=45_000)
            p.read_back()
        p.wait(45_000 * (step in pause_at))
    for _ in range(0 if validation_wait is None else 20):
        with p.range("validation step"):
            with p.range("data loading"):
                p.wait(validation_wait)
            p.upload(2_000_000)
            p.run("ampere_sgemm_64x64_eval", "accuracy_kernel", "top_k_kernel", time=400)
            p.read_back()


def against(baseline, run, **options):
    """The gate's result, which `compare` must give too. Each is a trace or a result."""
    baseline, run = (own if isinstance(own, Diagnosis) else diagnose(own, **options) for own in (baseline, run))
    gate = diagnose(run, gate=Gate(baseline=baseline, max_regression=0.05)).gate
    compared = compare(baseline, run, max_regression=0.05).gate
    assert (compared.passed, compared.failures) == (gate.passed, gate.failures)
    return gate


def limited(result, **limits):
    return diagnose(result, gate=Gate(**limits)).gate


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """The result of `train` as it is."""
    train(program := Program(Builder(tmp_path_factory.mktemp("usual"))))
    return program.diagnose()


def why(gate):
    assert not gate.passed
    return " ".join(gate.failures)


def test_another_program_is_not_a_faster_run(written):
    convnet = diagnose(written(train, kernels=CONVNET))
    transformer = diagnose(written(train, kernels=TRANSFORMER, time=100))
    assert "two programs" in why(against(convnet, transformer))
    assert compare(convnet, transformer).speedup is None
    assert compare(convnet, transformer, items_per_step=(1, 1)).outcome == "faster"


def test_a_comparison_of_unknown_kernels_goes_ahead_and_a_gate_does_not(written):
    before = diagnose(written(train, kernels=["solve", "relax"]))
    after = diagnose(written(train, kernels=["trace", "shade"], time=100))
    assert compare(before, after).outcome == "faster"
    assert "do not show that it does the baseline's work" in why(against(before, after))


def test_the_same_kernels_on_a_far_smaller_problem_are_not_a_faster_run(written, usual):
    assert "baseline's work" in why(against(usual, written(train, time=50)))


def test_a_run_that_died_is_not_a_faster_run(written, usual):
    def set_up(p):
        for _ in range(30):
            p.run("fill_kernel", "normal_kernel", time=20)

    baseline = diagnose(written(train, validation_wait=3000))
    assert "only fills memory" in why(against(baseline, written(set_up)))
    assert "stopped early" in why(against(baseline, written(train, steps=10)))
    assert "lacks the other loops" in why(against(baseline, usual))


@pytest.mark.parametrize(
    "change", [{}, {"time": 300}, {"steps": 40}, {"kernels": ("ampere_bf16_s16816gemm", NORM, "gelu_kernel")}]
)
def test_the_same_work_passes(written, usual, change):
    run = diagnose(written(train, **change))
    assert against(usual, run).passed
    assert against(diagnose(written(train), redact=True), run).passed


@pytest.mark.parametrize("window", ["full", "1s:1.05s", "nvtx:step"])
def test_a_baseline_of_another_window_checks_nothing(written, usual, window):
    baseline = diagnose(written(train), window=window)
    assert "another --window" in why(against(baseline, usual))
    assert against(baseline, baseline).passed


def test_a_baseline_that_is_a_trace_is_cut_as_the_run_is(written):
    run = written(train)
    assert diagnose(run, window="1s:1.05s", gate=Gate(baseline=run, max_regression=0.05)).gate.passed
    assert compare(run, run, window="1s:1.05s", max_regression=0.05).gate.passed


@pytest.mark.parametrize("change", ["pause_at", "slow_at"])
def test_what_interrupts_the_loop_is_a_regression(written, usual, change):
    run = diagnose(written(train, **{change: (19, 39)}))
    assert "slower than the baseline" in why(against(usual, run))
    assert not limited(run, max_step_ns=2_000_000).passed
    assert limited(usual, max_step_ns=2_000_000).passed


def test_a_slow_kernel_that_recurs_is_part_of_the_loop(written, usual):
    comparison = compare(usual, written(train, slow_at=(19, 39)))
    assert comparison.speedup.expected == pytest.approx(1.58 / (1.58 + 90 / 58), rel=0.03)


def test_a_second_loop_that_starves_fails_every_limit(written):
    fed, starved = diagnose(written(train, validation_wait=10)), written(train, validation_wait=20_000)
    gate = Gate(max_idle=0.1, max_share={"data_stall": 0.1}, max_step_ns=2_000_000, baseline=fed, max_regression=0.05)
    result = diagnose(starved, gate=gate)

    assert result.verdict.bottleneck == "data_stall"
    assert len(result.gate.failures) == 4
    assert diagnose(fed, gate=gate).gate.passed
    window = next(segment.window for segment in result.segments if segment.judged)
    assert diagnose(starved, window=window, gate=Gate(max_idle=0.1)).gate.passed


def test_a_stale_export_passes_no_limit_and_is_no_baseline(written, usual):
    run = written(train)
    add_table(run, "META_DATA_CAPTURE", "name value", [("PROFILING_SESSION_UUID", SESSIONS[0])])
    fresh = diagnose(run)
    run.with_suffix(".nsys-rep").write_text(f"NVIDIA Tegra Profiler Report 1.\n${SESSIONS[1]}\n")
    stale = diagnose(run)

    for limit in ({"max_idle": 1}, {"max_step_ns": 10**12}, {"max_share": {"sync": 1}}):
        assert limited(fresh, **limit).passed
        assert "another capture" in why(limited(stale, **limit))
    assert "vouch for the baseline" in why(against(stale, usual))


def test_lost_records_pass_no_limit_on_the_step(written):
    def losing(p):
        for _ in p.steps(20):
            with p.range("step"):
                p.run(GEMM, NORM)
                p.call("cudaLaunchKernel", 5)
                p.read_back()

    result = diagnose(written(losing), gate=Gate(max_step_ns=10**9))
    assert result.steps.mean_ns < 10**9
    assert "records are lost" in why(result.gate)


def test_a_job_with_a_silent_rank_passes_no_limit(written):
    silent = written(lambda p: p.call("cudaMalloc", 10))
    assert "no GPU work" in why(diagnose(written(train), silent, gate=Gate(max_idle=1)).gate)


def test_graphs_that_were_traced_whole_hide_idle_time(simulated):
    whole, by_node = (simulated(Workload(graph=True, graph_nodes=nodes)) for nodes in (False, True))
    for limit, passes in [
        ({"max_idle": 0.5}, False),
        ({"max_share": {"launch_overhead": 0.5}}, False),
        ({"max_share": {"data_stall": 0.5}}, True),
        ({"max_step_ns": 10**9}, True),
    ]:
        assert (limited(whole, **limit).passed, limited(by_node, **limit).passed) == (passes, True), limit


def test_a_cause_that_could_hide_in_host_code_passes_only_with_room_for_it(written):
    def unannotated(p):
        for _ in p.steps(20):
            p.run(GEMM, NORM, time=500)
            p.wait(3000)

    run = diagnose(written(unannotated))
    assert "hidden in the time listed as host code" in why(
        diagnose(run, gate=Gate(max_share={"data_stall": 0.05})).gate
    )
    assert diagnose(run, gate=Gate(max_share={"data_stall": 0.9})).gate.passed


def test_a_flag_overrides_the_file_s_limit_on_its_own_cause_alone(command, tmp_path):
    (tmp_path / "s.toml").write_text('[max-share]\ndata_stall = "5%"\n')
    assert command(STALLED, "--config", "s.toml", "--max-share", "sync=50%", "-q").returncode == 1
    assert command(STALLED, "--config", "s.toml", "--max-share", "data_stall=90%", "-q").returncode == 0


@pytest.mark.parametrize(
    "arguments",
    [
        (STALLED, "--baseline", HEALTHY, "--max-regression", "1"),
        (STALLED, "--max-idle", "1.0"),
        ("compare", HEALTHY, STALLED, "--max-regression", "1"),
    ],
)
def test_a_bare_one_is_ambiguous(command, arguments):
    done = command(*arguments)
    assert (done.returncode, "1% or 100%" in done.stderr) == (2, True)


def test_a_saved_result_is_gated_and_the_trace_s_report_stays(command, tmp_path):
    assert command(STALLED, "--json", "run.json", "-q").returncode == 0
    page = (tmp_path / "report.html").read_bytes()
    failed = command("run.json", "--max-idle", "20%", "-q", "--markdown", "gate.md")

    assert (failed.returncode, failed.stderr.startswith("Gate failed: The GPU is idle 73")) == (1, True)
    assert "Gate failed" in (tmp_path / "gate.md").read_text(encoding="utf-8")
    assert command("run.json", "--baseline", STALLED, "--max-regression", "1%").returncode == 0
    assert (tmp_path / "report.html").read_bytes() == page


def test_no_option_can_change_a_saved_result():
    saved, gate = diagnose(HEALTHY, window="nvtx:step", step_marker="step"), Gate(baseline=HEALTHY, max_regression=0.01)
    assert diagnose(saved, gate=gate).gate.passed
    for options in ({"window": "full"}, {"redact": True}, {"what_if": "data"}):
        with pytest.raises(OptionError, match="saved without"):
            diagnose(saved, gate=gate, **options)
    with pytest.raises(InputError, match="not a profile"):
        diagnose(saved)


def test_a_result_that_lacks_the_whole_workload_does_not_pass(written):
    saved = diagnose(written(train, validation_wait=10))
    older = replace(saved, segments=tuple(replace(segment, busy_ns=None) for segment in saved.segments))
    for result in (older, replace(saved, segments=())):
        assert "trace again" in why(diagnose(result, gate=Gate(max_idle=0.9)).gate)


def test_compare_fails_like_the_gate_and_says_why_when_quiet(command, tmp_path):
    done = command("compare", HEALTHY, STALLED, "--max-regression", "5%", "-q", "--json", "c.json")
    assert (done.returncode, done.stdout, "slower than the baseline" in done.stderr) == (1, "", True)
    assert json.loads((tmp_path / "c.json").read_text())["gate"]["passed"] is False
    assert "Gate failed" in (tmp_path / "comparison.html").read_text(encoding="utf-8")
    assert "Gate passed" in command("compare", STALLED, HEALTHY, "--max-regression", "5%").stdout


@pytest.mark.parametrize(("more", "status"), [("", 1), ('baseline = "main.json"', 0)])
def test_compare_takes_a_file_s_limit_unless_it_is_for_another_baseline(command, tmp_path, more, status):
    (tmp_path / "s.toml").write_text(f'max-regression = "5%"\n{more}')
    assert command("compare", HEALTHY, STALLED, "--config", "s.toml", "-q").returncode == status


def test_a_sample_passes_no_limit():
    saved = diagnosed("healthy").to_dict()
    saved["warnings"].append({"code": "sampled", "message": ""})
    assert "only a sample" in why(diagnose(Diagnosis.from_json(json.dumps(saved)), gate=Gate(max_idle=1)).gate)


def test_a_stored_result_is_still_a_baseline():
    baseline = Diagnosis.from_json((ROOT / "tests" / "stored" / "result-1.json").read_bytes())
    window = baseline.options.get("window", "auto")
    assert against(baseline, HEALTHY, window=window).passed


@pytest.mark.parametrize(
    ("baseline", "run", "passes"),
    [
        ("torch-unet3d-dataloader-a100", "torch-vit-bf16-a100", False),
        ("died-in-setup", "made/gate-died-in-setup.json.gz", False),
        ("slow-kernel-every-100-steps", "made/jacobi-with-a-slow-kernel-every-100-steps.sqlite.xz", False),
        ("torch-vit-fp32-a100", "torch-vit-bf16-a100", True),
        ("torch-unet3d-dataloader-a100", "torch-unet3d-16workers-a100", True),
        ("torch-mnist-dataloader-a100", "torch-mnist-dataloader-2workers-a100", True),
    ],
)
def test_real_baselines(corpus, baseline, run, passes):
    gate = Gate(baseline=corpus.result(baseline), max_regression=0.05)
    assert diagnose(corpus.result(run), gate=gate).gate.passed == passes


@pytest.mark.parametrize(
    ("name", "gate"),
    [
        ("validation-loop-starves", Gate(max_idle=0.1)),
        ("cupy-jacobi-lost-records-a100", Gate(max_step_ns=3 * 10**9)),
        ("mamba-graph-level-a5000", Gate(max_idle=0.5)),
        ("mamba-graph-level-a5000", Gate(max_share={"launch_overhead": 0.5})),
        ("cuda-collection-paused", Gate(max_idle=0.9)),
    ],
)
def test_real_runs_that_the_gate_cannot_pass(corpus, name, gate):
    assert not diagnose(corpus.result(name), gate=gate).gate.passed


def test_records_that_stop_before_the_run_does_pass_no_limit(written, usual):
    def losing_the_end(p):
        train(p, steps=40)
        for _ in range(20):
            p.call("cudaLaunchKernel", 5)
            p.wait(9000)
            p.sync()

    assert "records are lost" in why(against(usual, written(losing_the_end)))


def test_a_stall_before_the_last_step_is_no_teardown(written):
    kernels = ("solve", "relax", "restrict")
    assert not against(written(train, kernels=kernels), written(train, kernels=kernels, pause_at=(58,))).passed


def test_a_pass_says_what_it_leaves_out(written, usual):
    assert "ran to its end" in " ".join(against(usual, written(train, steps=40)).notes)
    assert "no limit applies" in " ".join(against(usual, written(train, pause_at=(1,))).notes)
