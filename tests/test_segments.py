"""The segments of a run, on paper programs and on composed ones."""

from collections import Counter
from itertools import pairwise

import pytest

from benchmarks.segments import misses
from builders import ns
from nsys_diagnose import OptionError
from programs import ADAM, GEMM, POINTWISE, Program, kinds


@pytest.fixture
def p(trace):
    return Program(trace)


def calls(p, count, time=100):
    """Each takes 2 * time + 14: the first kernel starts after 10, and the sync returns 4 after the second."""
    for _ in range(count):
        p.run("scale", "smooth", time=time)
        p.sync()


def loops(diagnosis):
    return [(segment.step_count, segment.step_ns / 1000) for segment in diagnosis.segments if segment.kind == "loop"]


@pytest.fixture
def whole_run(p):
    p.load_weights(10)
    calls(p, 21)
    p.wait(50_000)
    for _ in range(11):
        p.run("sort", "merge", "count", time=1000)
        p.read_back()
    p.read_back(40_000_000)
    return p


def test_segments_add_up_to_the_gpu_s_time_and_so_do_their_ledgers(whole_run):
    diagnosis, full = whole_run.diagnose(), whole_run.diagnose(window="full").devices[0]
    segments = diagnosis.segments

    assert kinds(diagnosis) == "setup warmup loop pause warmup loop teardown"
    assert (segments[0].start_ns, segments[-1].end_ns) == (ns(10), ns(whole_run.gpu))
    assert all(earlier.end_ns == later.start_ns for earlier, later in pairwise(segments))
    assert all(sum(segment.ledger_ns.values()) == segment.end_ns - segment.start_ns for segment in segments)
    assert sum((Counter(segment.ledger_ns) for segment in segments), Counter()) == +Counter(full.ledger_ns)


def test_the_window_holds_every_loop_and_the_steps_are_the_busiest_one_s(whole_run):
    diagnosis = whole_run.diagnose()
    device = diagnosis.devices[0]

    assert [segment.loop for segment in diagnosis.segments if segment.judged] == [1, 2]
    assert loops(diagnosis) == [(19, 214), (9, 3016)]
    assert (diagnosis.steps.mean_ns, device.window_ns) == (3_016_000, 19 * 214_000 + 9 * 3_016_000)
    assert device.window_end_ns - device.window_start_ns == device.window_ns + sum(device.between_ns.values())
    assert (diagnosis.verdict.bottleneck, device.between_ns["host_code"] > 49_000_000) == ("gpu_bound", True)
    assert diagnosis.compute.total_ns == device.kernel_time_ns == sum(kernel.total_ns for kernel in diagnosis.kernels)
    assert "so only" in diagnosis.verdict.window


def test_a_segment_s_window_value_selects_just_that_segment(whole_run):
    for number, segment in enumerate(whole_run.diagnose().segments):
        chosen = whole_run.diagnose(window=segment.window)
        device = chosen.devices[0]
        assert (device.window_start_ns, device.ledger_ns) == (segment.start_ns, segment.ledger_ns)
        assert [row for row, other in enumerate(chosen.segments) if other.judged] == [number]
        assert (chosen.steps and chosen.steps.mean_ns) == segment.step_ns


def test_one_pause_is_a_segment_and_does_not_move_the_step(p):
    calls(p, 50)
    p.wait(23_000)
    calls(p, 40)
    diagnosis = p.diagnose()

    assert kinds(diagnosis) == "warmup loop pause loop"
    assert diagnosis.segments[2].end_ns - diagnosis.segments[2].start_ns == 23_014_000
    assert (diagnosis.steps.mean_ns, diagnosis.verdict.bottleneck) == (214_000, "host_code")
    assert [(segment.loop, segment.first_step) for segment in diagnosis.segments if segment.loop] == [(1, 1), (1, 50)]
    assert "single gap" in diagnosis.findings[0].seen


def test_a_pause_in_which_the_program_sets_up_another_run_is_left_out(p):
    calls(p, 50)
    p.run("fill_kernel", time=5)
    p.wait(23_000)
    calls(p, 40)
    diagnosis = p.diagnose()
    assert (diagnosis.verdict.bottleneck, diagnosis.devices[0].window_ns) == ("gpu_bound", (48 + 39) * 214_000)


def test_the_example_in_the_method_is_true(p):
    p.load_weights(10)
    for number in range(80):
        p.wait(100_000 * (number == 50))
        p.forward()
        p.read_back()
    diagnosis = p.diagnose()
    lengths_ms = [(segment.end_ns - segment.start_ns) / 1e6 for segment in diagnosis.segments]

    assert (kinds(diagnosis), loops(diagnosis)) == ("setup warmup loop pause loop", [(48, 1916), (29, 1916)])
    assert lengths_ms == pytest.approx([25.2, 1.92, 93.9, 100, 57.5], rel=0.003)
    assert (diagnosis.verdict.bottleneck, diagnosis.segments[3].judged) == ("host_code", True)


def test_stalls_that_recur_stay_in_the_loop(p):
    for _ in range(5):
        calls(p, 20)
        p.wait(5000)
    diagnosis = p.diagnose()

    assert kinds(diagnosis) == "warmup loop"
    assert diagnosis.steps.mean_ns == pytest.approx(214_000 + 4 * 5_000_000 / 98, abs=1)
    assert (diagnosis.verdict.bottleneck, diagnosis.steps.slow[0].every) == ("host_code", 20)


def test_two_loops_that_share_a_kernel_are_two(p):
    for _ in range(30):
        p.run("jacobi", time=400, blocks=2048)
        p.read_back()
    for _ in range(40):
        p.run("jacobi", time=200, blocks=1024)
        p.run("pack_halo", "unpack_halo", time=10)
        p.read_back()
    assert loops(p.diagnose()) == [(28, 416), (38, 236)]


def test_a_benchmark_s_next_size_is_another_loop(p):
    for blocks in (100, 200, 400):
        for _ in range(12):
            p.run(GEMM, time=blocks, blocks=blocks)
            p.sync()
    assert loops(p.diagnose()) == [(10, 114), (10, 214), (10, 414)]


def test_twelve_launches_between_two_syncs_are_one_step(p):
    for _ in range(20):
        p.run(*["sweep"] * 12, time=100)
        p.sync()
    assert loops(p.diagnose()) == [(18, 1214)]


def test_a_range_that_opens_twice_in_an_iteration_is_not_the_step(p):
    for _ in range(20):
        for names in (("advect", "diffuse"), ("project", "correct")):
            with p.range("timer"):
                p.run(*names, time=100)
        p.sync()
    assert loops(p.diagnose()) == [(18, 414)]


def test_the_layers_of_a_single_pass_are_not_steps(p):
    p.forward(layers=24)
    p.read_back()
    diagnosis = p.diagnose()
    assert (kinds(diagnosis), diagnosis.steps) == ("pass", None)


def test_the_last_weights_are_not_taken_for_a_first_step(p):
    p.load_weights()
    for _ in range(11):
        for size_bytes in (20_480, 4, 8, 10_240, 1024, 4):
            p.upload(size_bytes)
            p.sync()
        p.graph(1, 5000)
        p.read_back(128_000)
    diagnosis = p.diagnose()
    assert (kinds(diagnosis), diagnosis.steps.count) == ("setup warmup loop", 9)
    assert [segment.ledger_ns["compute"] for segment in diagnosis.segments] == [0, 5_000_000, 50_000_000]


def test_a_sync_in_the_middle_of_a_step_leaves_no_half_step_over(p):
    for _ in range(6):
        p.forward()
        p.backward()
        with p.range("update"):
            p.read_back()
            p.run(*[ADAM] * 20)
    assert kinds(p.diagnose()) == "warmup loop"


def test_buffers_cleared_between_two_runs_are_no_loop(p):
    calls(p, 50)
    p.wait(20_000)
    p.run(*["memset_kernel"] * 20, time=5)
    p.wait(5000)
    calls(p, 50)
    assert kinds(p.diagnose()) == "warmup loop pause loop"


def test_a_cold_capture_says_so_first_and_sells_no_gain_for_start_up(p):
    p.load_weights(10)
    p.run(POINTWISE, GEMM)
    p.call("cuModuleLoadData", 500_000)
    p.forward()
    p.read_back()
    diagnosis = p.diagnose()

    assert (kinds(diagnosis), diagnosis.verdict.bottleneck) == ("setup pass", "inconclusive")
    assert diagnosis.verdict.summary.startswith("This capture holds only set-up and one cold pass")
    assert [found.speedup for found in diagnosis.findings if found.cause == "initialization"] == [None]
    assert all(step.speedup.expected < 1.1 for step in diagnosis.plan)


@pytest.mark.parametrize(("count", "words"), [(3, "after warm-up: 1 inferred step"), (5, "steady state: 3 inferred")])
def test_one_step_is_not_steady_state(p, count, words):
    calls(p, count)
    assert p.diagnose().verdict.window.startswith(words)


def test_a_short_loop_s_untimed_last_step_does_not_make_it_the_smaller_part(p):
    p.load_weights(1)
    calls(p, 4, time=2500)
    assert "so only" not in p.diagnose().verdict.window


def test_with_several_gpus_the_whole_run_names_its_own(trace):
    for start in range(0, 6000, 1000):
        trace.kernel(start, start + 10, start + 110)
        trace.kernel(start + 10, start + 20, start + 320, device=1, stream=8)
    assert "| The whole run on gpu1 |" in trace.diagnose(window="auto").to_markdown()


def test_a_what_if_is_refused_where_records_are_lost(p):
    for number in range(40):
        if number % 2:
            p.call("cudaLaunchKernel", 200)
        calls(p, 1)
    with pytest.raises(OptionError, match="of the records are lost"):
        p.diagnose(what_if="kernels=2")


@pytest.mark.parametrize(("nvtx", "seeds"), [(True, range(3)), (False, range(3, 7))])
def test_composed_runs_are_recovered(tmp_path, nvtx, seeds):
    assert misses(seeds, nvtx, tmp_path) == {}
