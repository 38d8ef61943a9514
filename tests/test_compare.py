"""Comparison, the gate and settings files."""

import json
from dataclasses import replace

import pytest

from builders import Builder
from conftest import diagnosed, sample
from nsys_diagnose import Diagnosis, Gate, InputError, compare, diagnose
from sample_traces.simulator.program import simulate
from sample_traces.simulator.workload import MS, Machine, Workload

STALLED, HEALTHY = sample("data-stall"), sample("healthy")


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    return diagnose(simulate(Workload()).recording.write(tmp_path_factory.mktemp("usual") / "usual.sqlite"))


def test_a_fix_shows_by_cause_beside_its_prediction():
    comparison = compare(STALLED, HEALTHY)
    statuses = {own.id: own.status for own in comparison.findings}

    assert (comparison.outcome, round(comparison.speedup.expected, 1)) == ("faster", 3.7)
    assert "data stall" in comparison.summary
    assert sum(own.before_ns - own.after_ns for own in comparison.causes) == pytest.approx(
        comparison.before.time_ns - comparison.after.time_ns, abs=10
    )
    assert (statuses["data-stall"], statuses["no-tensor-cores"]) == ("resolved", "remaining")
    assert comparison.prediction.findings == ("data-stall",)
    assert comparison.prediction.speedup.low <= comparison.speedup.expected <= comparison.prediction.speedup.high
    assert compare(diagnosed("healthy"), diagnosed("data-stall")).outcome == "slower"


def test_a_run_against_its_saved_self_has_not_changed(tmp_path):
    diagnosis = diagnosed("data-stall")
    (tmp_path / "saved").write_text(diagnosis.to_json(), encoding="utf-16")
    comparison = compare(tmp_path / "saved", STALLED)

    assert Diagnosis.from_json(diagnosis.to_json()) == diagnosis
    assert (comparison.outcome, comparison.speedup.expected, comparison.prediction) == ("unchanged", 1, None)


def test_noise_is_not_a_change(simulated):
    noisy = Workload(load_ns=30 * MS, machine=Machine(jitter=0.3), steps=30, layers=1)
    runs = [simulated(replace(noisy, seed=seed)) for seed in range(12)]
    comparisons = [compare(one, other) for one, other in zip(runs[::2], runs[1::2], strict=True)]

    assert max(abs(own.speedup.expected - 1) for own in comparisons) > 0.03
    assert sum(own.outcome in ("unchanged", "inconclusive") for own in comparisons) >= 5


def test_a_doubled_batch_is_no_regression(simulated, usual):
    large = simulated(Workload(kernel_speed=0.5))
    assert compare(usual, large).outcome == "slower"
    assert compare(usual, large, items_per_step=(32, 64)).outcome == "unchanged"


def test_a_larger_batch_is_not_credited_to_a_fix():
    comparison = compare(diagnosed("data-stall"), diagnosed("data-stall"), items_per_step=(32, 64))
    assert (comparison.outcome, comparison.prediction) == ("faster", None)


@pytest.mark.parametrize(("precision", "is_credited"), [("bf16", True), ("fp8", False)])
def test_a_cost_that_halves_with_the_precision_is_not_credited_to_a_fix(simulated, precision, is_credited):
    before, after = (simulated(Workload(load_ns=load_ms * MS)) for load_ms in (200, 100))
    before, after = (
        replace(run, program=replace(run.program, precision=replace(run.program.precision, value=value)))
        for run, value in ((before, "bf16"), (after, precision))
    )
    comparison = compare(before, after)

    assert comparison.outcome == "faster"
    assert (comparison.prediction is not None) == is_credited


def test_the_change_is_split_by_kernel(simulated, usual):
    comparison = compare(usual, simulated(Workload(matmul_speed=2)))
    assert all(
        "gemm" in own.name and own.before_ns / own.after_ns == pytest.approx(2, rel=0.01)
        for own in comparison.kernels[:4]
    )


def test_runs_that_are_not_comparable_get_no_speedup(simulated, trace):
    trace.kernel(0, 10, 20)
    one, two, three = (simulated(Workload(ranks=ranks, layers=1)) for ranks in (1, 2, 3))
    for before, after, words in [
        (one, two, "1 GPU and the other 2"),
        (three, two, "rank 2 is in only one"),
        (one, trace.diagnose(), "only the earlier run has steps"),
    ]:
        comparison = compare(before, after)
        assert (comparison.speedup, comparison.outcome) == (None, "not_comparable")
        assert words in comparison.summary
        assert words in comparison.to_markdown()


@pytest.mark.parametrize(
    ("change", "words"), [({"schema_version": 2}, "upgrade"), ({"devices": 3}, "not a whole diagnosis")]
)
def test_a_saved_result_that_cannot_be_read_is_refused(change, words):
    with pytest.raises(InputError, match=words):
        Diagnosis.from_json(json.dumps(diagnosed("healthy").to_dict() | change))


def test_the_command_writes_all_three_forms(command, tmp_path, show):
    done = command("compare", STALLED, HEALTHY, "--json", "c.json", "--markdown", "c.md", "--ticket", "PERF-7")
    assert (done.returncode, json.loads((tmp_path / "c.json").read_text())["outcome"]) == (0, "faster")
    assert "Ticket: PERF-7" in (tmp_path / "c.md").read_text(encoding="utf-8")
    with show((tmp_path / "comparison.html").read_text(encoding="utf-8")) as page:
        assert "had been predicted" in page.locator("header").inner_text()


@pytest.mark.parametrize(
    ("gate", "words"),
    [
        (Gate(max_idle=0.2), "idle 73"),
        (Gate(max_share={"data_stall": 0.1, "sync": 0}), "share of data stall"),
        (Gate(max_step_ns=20_000_000), "over the limit of 20 ms"),
        (Gate(baseline=HEALTHY, max_regression=0.05), "slower than the baseline"),
    ],
)
def test_each_limit_fails_the_bad_run_and_passes_the_good(gate, words):
    (failure,) = diagnose(diagnosed("data-stall"), gate=gate).gate.failures
    assert words in failure
    assert diagnose(diagnosed("healthy"), gate=gate).gate.passed


@pytest.mark.parametrize("gate", [Gate(max_idle=1), Gate(max_step_ns=10**12), Gate(baseline=HEALTHY, max_regression=1)])
def test_a_gate_that_cannot_be_checked_fails(trace, gate):
    (failure,) = trace.diagnose(gate=gate).gate.failures
    assert "no recorded GPU work" in failure


def test_settings_come_from_a_file_and_the_command_line_wins(command, tmp_path):
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci" / "main.json").write_text(diagnosed("data-stall").to_json(), encoding="utf-8")
    settings = 'max-idle = 0.2\nbaseline = "main.json"\nmax-regression = "5%"\njobs = 2\n[max-share]\nsync = "1%"\n'
    (tmp_path / "ci" / "gate.toml").write_text(settings, encoding="utf-8-sig", newline="\r\n")
    failed = command(STALLED, "--config", "ci/gate.toml", "-q")

    assert failed.returncode == 1
    assert failed.stderr.startswith("Gate failed: The GPU is idle 73")
    assert (tmp_path / "report.html").exists()
    assert command(STALLED, "--config", "ci/gate.toml", "--max-idle", "90%").returncode == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("max-idel = 0.2", "did you mean max-idle"),
        ("max-idle = 20", "as in 20% or 0.2"),
        ("max-idle = 0,2", "not valid TOML"),
        ("max-step = 120", "give a unit"),
        ('redact = "no"', "true or false"),
        ('data-pattern = ["("]', "not a regular expression"),
        ('max-share = ["slowness=1%"]', "the causes are"),
        ("version = 2", "upgrade"),
    ],
)
def test_bad_settings_get_one_line(command, tmp_path, settings, words):
    (tmp_path / "s.toml").write_text(settings)
    done = command(STALLED, "--config", "s.toml", "-q")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert words in done.stderr


def test_own_patterns_name_data_loading_and_collectives(trace):
    trace.kernel(0, 10, 110, "ring_exchange")
    trace.range("pull shard 3", 500, 1500)
    trace.kernel(2100, 2110, 2210)
    ledger_ns = trace.diagnose(data_patterns=r"^pull shard \d", collective_patterns=["^ring_"]).devices[0].ledger_ns
    assert (ledger_ns["data_stall"], ledger_ns["communication"]) == (1_000_000, 100_000)


def test_one_huge_stall_does_not_hide_in_its_own_noise(simulated, usual):
    stalled = simulated(
        Workload(steps=5, checkpoint_every=3, checkpoint_ns=1000 * MS),
        gate=Gate(baseline=usual, max_regression=0.05),
    )
    assert compare(usual, stalled).outcome == "inconclusive"
    assert "slower than the baseline" in stalled.gate.failures[0]


def test_a_baseline_from_another_gpu_checks_nothing():
    baseline = diagnosed("healthy")
    baseline = replace(baseline, devices=(replace(baseline.devices[0], name="Other"),))
    assert (
        "another model"
        in diagnose(diagnosed("healthy"), gate=Gate(baseline=baseline, max_regression=0.05)).gate.failures[0]
    )


def test_a_finding_that_went_out_of_sight_is_not_resolved(simulated, usual):
    comparison = compare(usual, simulated(Workload(graph=True, graph_nodes=False)))
    assert {own.id: own.status for own in comparison.findings}["no-tensor-cores"] == "not_checkable"
    assert (comparison.prediction, comparison.caveats[0][:18]) == (None, "After: CUDA graphs")


@pytest.mark.parametrize(("slow_steps", "is_noise"), [([4], True), (range(10), False)])
def test_one_outlying_launch_is_no_change_in_its_kernel(tmp_path, slow_steps, is_noise):
    def run(name, slow):
        (tmp_path / name).mkdir()
        trace = Builder(tmp_path / name)
        for step in range(10):
            trace.range("step", at := step * 1000, at + 990)
            trace.kernel(at + 1, at + 10, at + 500, "large")
            trace.kernel(at + 20, at + 500, at + (700 if step in slow else 510), "small")
        return trace.write()

    changes = compare(run("before", []), run("after", slow_steps)).kernels
    assert (changes[0].name, changes[0].is_noise) == ("small", is_noise)
