"""The whole workload: its loops, what paces them, and the steps that stand out. Times are microseconds."""

import random

import polars as pl
import pytest

from builders import Builder, finding, numbers
from nsys_diagnose import compare
from programs import ADAM, GEMM, Program, kinds


@pytest.fixture
def p(trace):
    return Program(trace)


@pytest.fixture
def ran(tmp_path_factory):
    def run(body, **options):
        body(program := Program(Builder(tmp_path_factory.mktemp("run"))), **options)
        return program.diagnose()

    return run


def train_and_validate(p, wait=20_000, steps=30):
    for _ in range(steps):
        with p.range("train step"):
            p.upload(1_000_000)
            p.forward()
            p.backward()
            p.run(ADAM)
            p.read_back()
    for _ in range(12):
        with p.range("validation"):
            with p.range("data loading"):
                p.wait(wait)
            p.upload(1_000_000)
            p.forward()
            p.read_back()


def test_a_finding_says_which_loop_it_is_in_and_its_gain_is_the_workload_s(ran):
    starved, fed = ran(train_and_validate), ran(train_and_validate, wait=1)
    stall = starved.findings[0]

    assert (starved.verdict.bottleneck, stall.id, stall.loop) == ("data_stall", "data-stall", 2)
    assert "loop 2" in starved.verdict.summary
    assert starved.steps.mean_ns == fed.steps.mean_ns
    assert stall.speedup.expected == pytest.approx(starved.devices[0].window_ns / fed.devices[0].window_ns, rel=0.03)
    assert compare(starved, fed).speedup.expected == pytest.approx(stall.speedup.expected, rel=0.03)
    assert not starved.critical_path.is_step


def test_a_longer_capture_of_the_same_loops_is_no_change(ran):
    short, long = (ran(train_and_validate, steps=steps) for steps in (30, 90))
    assert compare(short, long).outcome == compare(long, short).outcome == "unchanged"


def test_every_step_of_every_loop_has_a_number(ran):
    launches = ran(train_and_validate).launches_frame().filter(kind="kernel")
    numbered = launches.group_by("loop").agg(pl.col("loop_step").unique().sort()).sort("loop")
    assert numbered.rows() == [(1, list(range(30))), (2, list(range(12)))]
    assert launches.filter(loop=2)["step"].null_count() == launches.filter(loop=2).height


def camera(p, period=40_000, os_call=None, varies=True):
    draw = random.Random(1)
    for frame in range(40):
        p.wait(frame * period - p.host, os_call if frame else None)
        p.run("convert", "detect", time=draw.randint(2000, 9000) if varies else 5000)
        p.sync()


@pytest.mark.parametrize("signs", [{"period": 37_000}, {"os_call": "poll", "varies": False}])
def test_a_paced_loop_has_slack_and_no_gain(p, signs):
    camera(p, **signs)
    diagnosis = p.diagnose(what_if="kernels=2")
    paced = diagnosis.findings[0]

    assert (paced.id, paced.speedup, diagnosis.plan) == ("paced-loop", None, ())
    assert numbers(paced)["slack_share"] == pytest.approx(1 - diagnosis.verdict.compute_share, abs=0.01)
    assert diagnosis.what_if.speedup.expected == 1
    assert [found.id for found in diagnosis.findings if found.worth_fixing] == ["paced-loop"]


@pytest.mark.parametrize("overlaps", [False, True])
def test_host_work_of_a_fixed_length_is_no_pace(p, overlaps):
    draw = random.Random(1)
    for _ in range(40):
        p.run("convert", "detect", time=draw.randint(2000, 9000))
        if not overlaps:
            p.sync()
        p.wait(27_000)
    assert finding(p.diagnose(), "host-code").worth_fixing


def solver(p, time=lambda step: 100, extra=(), names=("relax", "swap"), steps=100):
    for step in range(steps):
        p.run(names[0], time=time(step))
        p.run(*names[1:], time=20)
        if step in extra:
            p.run("rebuild_index", time=900)
        p.sync()


def test_periodic_work_has_its_period_its_kernel_and_its_cost_for_each_step(ran):
    steps = ran(solver, extra=range(9, 100, 10)).steps
    (slow,) = steps.slow
    assert (slow.every, slow.kernel, slow.count) == (10, "rebuild_index", 9)
    assert slow.excess_per_step_ns == pytest.approx(9 * 900_000 / steps.count, rel=0.01)


def test_the_slowest_step_is_named_with_the_kernel_behind_it(ran):
    diagnosis = ran(solver, time=lambda step: 130 if step == 41 else 100)
    slowest = diagnosis.steps.slowest

    assert (slowest.first, slowest.excess_ns, slowest.cause, slowest.kernel) == (41, 30_000, "compute", "relax")
    assert (diagnosis.steps.drift, ran(solver).steps.slowest) == (None, None)
    assert "step 41" in diagnosis.to_markdown()


def test_a_drift_is_named_and_is_no_noise_where_both_runs_have_it(ran):
    before, after = (ran(solver, time=lambda step, by=by: (100 + 8 * step) * by) for by in (1, 0.9))
    drift = before.steps.drift

    assert (drift.cause, drift.kernel, drift.late_ns > 3 * drift.early_ns) == ("compute", "relax", True)
    assert compare(before, after).outcome == "faster"


def test_a_new_kernel_that_runs_twice_is_a_change_and_no_noise(ran):
    assert compare(ran(solver), ran(solver, extra=(30, 70))).outcome == "slower"


def blocks_of_iterations(p, name, time, syncs):
    for _ in range(20):
        for _ in range(16):
            p.run(name, time=time)
            if syncs:
                p.sync()
        p.read_back()


def test_runs_whose_steps_are_other_levels_are_compared_on_the_same_work(ran):
    before = ran(blocks_of_iterations, name="main_61_gpu", time=100, syncs=True)
    after = ran(blocks_of_iterations, name="stencil", time=50, syncs=False)
    measured = before.devices[0].window_ns / before.steps.count * 16 / after.steps.mean_ns

    assert (before.steps.count > 300, after.steps.count) == (True, 18)
    assert [level.per_step for level in after.steps.tree.levels] == [1, 16]
    assert compare(before, after).speedup.expected == pytest.approx(measured, rel=0.01)
    assert compare(after, before).speedup.expected == pytest.approx(1 / measured, rel=0.01)


def test_steps_that_nothing_matches_are_not_compared(ran):
    comparison = compare(ran(solver), ran(solver, names=[f"stage_{letter}" for letter in "abcdefghij"], steps=37))
    assert (comparison.outcome, comparison.speedup) == ("not_comparable", None)


def test_a_renamed_kernel_is_matched_by_its_place(ran):
    comparison = compare(ran(solver), ran(solver, time=lambda step: 60, names=("relax_tiled", "swap")))
    change = comparison.kernels[0]
    assert (change.name, change.before_ns, change.after_ns) == (
        "relax \N{RIGHTWARDS ARROW} relax_tiled",
        100_000,
        60_000,
    )


def test_two_ranges_that_are_called_steps_make_a_loop(p):
    for number in range(2):
        with p.range(f"ProfilerStep#{number}"):
            p.forward()
            p.backward()
    assert (kinds(diagnosis := p.diagnose()), diagnosis.steps.count) == ("loop", 1)


def test_the_step_comes_with_its_evidence_and_near_even_odds_with_the_other_reading(ran):
    def bare_products(p):
        for _ in range(4):
            p.run(GEMM, "bias_kernel", "relu_kernel")

    sure, unsure = ran(train_and_validate).steps.tree, ran(bare_products).steps.tree
    assert (sure.confidence > 0.99, "called a step" in sure.summary, "as likely" in sure.summary) == (True, True, False)
    assert (unsure.confidence < 0.8, "layers of a single pass" in unsure.summary) == (True, True)


def test_the_evidence_for_a_finding_is_that_of_its_loop(p):
    for _ in range(200):
        p.graph(1, 400)
        p.read_back()
    for _ in range(40):
        p.forward(time=2)
        p.read_back()
    found = finding(p.diagnose(), "launch-overhead")
    assert (found.loop, numbers(found)["kernels_per_step"], found.speedup.method) == (2, 38, "replay")


def test_a_starved_loop_needs_the_workers_that_it_alone_does(ran):
    diagnosis = ran(train_and_validate)
    starved = next(segment for segment in diagnosis.segments if segment.loop == 2)
    fed_ns = starved.step_ns - 20_000_000
    assert numbers(diagnosis.findings[0])["worker_ratio"] == pytest.approx(starved.step_ns / fed_ns, rel=0.1)
    assert [step.step_ns for step in diagnosis.plan] == [None]


def test_a_second_experiment_with_the_same_launches_is_another_loop(p):
    for time in (300, 200):
        p.upload(4_000_000)
        p.wait(50_000)
        solver(p, time=lambda step, time=time: time, steps=40)
    diagnosis = p.diagnose()
    assert ([own.loop for own in diagnosis.segments if own.judged], diagnosis.verdict.bottleneck) == (
        [1, 2],
        "gpu_bound",
    )


def test_a_like_name_counts_for_more_than_the_place(ran):
    later = ran(solver, names=("convert", "relax_half"))
    assert "relax \N{RIGHTWARDS ARROW} relax_half" in {own.name for own in compare(ran(solver), later).kernels}
