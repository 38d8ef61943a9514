"""A prediction leaves room for what must still run, and names what then limits it."""

import pytest

from builders import facts, finding
from programs import GEMM, Program
from sample_traces.simulator.lockstep import Job, collective
from sample_traces.simulator.recording import D2H, H2D, Shape
from sample_traces.simulator.three_axes import BUCKET_BYTES, GRADIENT, PRODUCT, UPDATE
from sample_traces.simulator.workload import MS
from test_parallelism import ALL_REDUCE, diagnosed

REDUCTION = f"ncclDevKernel_{ALL_REDUCE}"


def data_parallel(forward_ms, backward_ms, reduction_ms, size_bytes=None):
    job = Job(0, 2)
    for _ in range(8):
        with job.step():
            for rank in job.ranks:
                rank.kernel(PRODUCT, forward_ms * MS)
                start_ns = rank.host_ns
                rank.kernel(GRADIENT, backward_ms * MS)
                job.out.range("backward", start_ns, rank.host_ns, rank.pid, rank.tid)
            for _ in range(2):
                collective(job.ranks, ALL_REDUCE, reduction_ms * MS // 2, size_bytes, 1)
            for rank in job.ranks:
                rank.kernel(UPDATE, MS)
    return job


def option(diagnosis, label):
    return next(own for own in diagnosis.decision.options if own.label == label and not own.after_plan)


def test_only_the_backward_pass_hides_the_gradients(tmp_path):
    """Of a step of 27 ms, the 6 of the backward pass can go."""
    found = finding(diagnosed(tmp_path, data_parallel(10, 6, 10)), "communication")
    assert found.speedup.expected == pytest.approx(27 / 21, rel=0.02)


def test_gradients_that_outlast_the_backward_pass_are_not_told_to_overlap(tmp_path):
    found = finding(diagnosed(tmp_path, data_parallel(10, 2, 10)), "communication")
    assert "Overlap" not in found.title


def test_collectives_far_below_the_gpu_s_link_gain_nothing_from_another_s(tmp_path):
    """They take 6 ms of 9, at 9 GB/s."""
    diagnosis = diagnosed(tmp_path, data_parallel(1, 1, 6, BUCKET_BYTES // 4))
    assert option(diagnosis, "B200").speedup.high < 9 / 6
    assert "Collectives keep today's rate." in option(diagnosis, "B200").notes


def test_a_ring_of_four_moves_half_as_much_again_as_one_of_two(tmp_path):
    diagnosis = diagnosed(tmp_path, data_parallel(1, 1, 6, BUCKET_BYTES))
    assert option(diagnosis, "4 GPUs").speedup.expected == pytest.approx(2 * 9 / 12, rel=0.02)


def test_work_that_starts_late_on_another_stream_waited_for_what_ran_meanwhile(trace):
    """The reduction begins 80 us after the first kernel, since the second holds the SMs."""
    for at in range(0, 40_000, 2000):
        trace.kernel(at / 100, at + 500, at + 2000, "first")
        trace.kernel(at / 100 + 6, at + 2080, at + 2498, REDUCTION, stream=9)
        trace.kernel(at / 100 + 12, at + 2001, at + 2100, "second")
    halved = trace.diagnose(what_if=["kernels:first=2"]).what_if
    assert halved.speedup.expected == pytest.approx(2000 / 1250, rel=0.05)


def test_kernels_with_the_host_just_behind_them_are_not_the_next_bottleneck(trace):
    program = Program(trace)
    for _ in program.steps(20):
        program.run(*[GEMM] * 50, time=21)  # a launch takes 10 us
        program.sync()
    assert program.diagnose(what_if=["kernels=2"]).what_if.next_bottleneck == "launch_overhead"


def test_launches_with_no_record_take_the_host_as_long_as_the_others(trace):
    for number in range(400):
        trace.kernel(50 * (number - 200) if number >= 200 else None, 100 * number, 100 * number + 99, GEMM)
    assert trace.diagnose(window="auto", what_if=["kernels=100"]).what_if.speedup.expected == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize(("name", "is_predicted"), [("my_matmul_wmma_kernel", False), (GEMM, True)])
def test_a_hand_written_product_need_not_follow_the_peak(trace, name, is_predicted):
    trace.out.gpu()
    for at in range(0, 20_000, 1000):
        trace.kernel(at / 100, at + 10, at + 1009, name, shape=Shape(4096))
    assert (option(trace.diagnose(window="auto"), "B200").speedup is not None) == is_predicted


def test_a_kernel_that_waits_for_the_collective_before_it_has_no_time_at_stake(trace):
    trace.out.gpu()
    for at in range(0, 20_000, 1000):
        trace.kernel(at / 100, at + 10, at + 500, REDUCTION)
        trace.kernel(at / 100 + 5, at + 12, at + 502, "norm", shape=Shape(4))
        trace.kernel(at / 100 + 8, at + 503, at + 1009, GEMM, shape=Shape(4096))
    assert "small-grid" not in {own.id for own in trace.diagnose().findings}


def test_compute_that_is_beside_uploads_already_can_hide_no_more(trace):
    for at in range(0, 20_000, 1000):
        trace.copy(H2D, 20_000_000, (at / 100, at / 100 + 5), (at + 10, at + 910), stream=9)
        trace.kernel(at / 100 + 6, at + 810, at + 1008)
    assert facts(finding(trace.diagnose(), "h2d-transfer"))["Compute left to hide behind"].startswith("only 12%")


def test_a_stall_goes_on_while_its_next_copy_starts(trace):
    trace.kernel(0, 10, 100)
    for number in range(5):
        trace.copy(H2D, 20_000_000, (10 + 6 * number, 15 + 6 * number), (102 + 1000 * number, 1100 + 1000 * number))
    trace.kernel(50, 5102, 5200)
    assert finding(trace.diagnose(), "h2d-transfer").instances[0].duration_ns == 4_990_000


def test_steps_that_lack_a_larger_problem_too_say_nothing_of_a_small_one(trace):
    """Every fourth step has 2 ms of host code, and 20 ms in the loader."""
    program = Program(trace)
    for number in program.steps(41):
        with program.range("step"):
            if number % 4 == 0:
                with program.range("DataLoader"):
                    program.wait(20_000)
            program.run(GEMM)
            program.wait(2000 * (number % 4 == 0))
            program.run(*[GEMM] * 10, time=15)
    speedup = finding(program.diagnose(), "host-code").speedup
    assert speedup.method == "what_if"
    assert speedup.high < 1.2


def test_a_faster_link_still_leaves_the_last_bucket_exposed(trace):
    """The reductions queue up behind each other, so that the trace never shows one wait for its gradient."""
    for at in range(0, 50_000, 5000):
        for number in range(2):
            trace.kernel(at / 100 + 20 * number, at + 1000 + 500 * number, at + 1499 + 500 * number, GRADIENT)
            start = at + 1500 + 2200 * number
            trace.kernel(at / 100 + 20 * number + 10, start, start + 2199, REDUCTION, stream=9)
        trace.kernel(at / 100 + 40, at + 5900, at + 5999, UPDATE)
    faster = trace.diagnose(what_if=["comm=10"]).what_if
    assert faster.speedup.expected == pytest.approx(5000 / (1000 + 220 + 100), rel=0.03)


def test_uploads_that_go_leave_the_link_to_the_downloads(trace):
    """Beside an upload, a download takes 600 us. Alone it would take less."""
    for at in range(0, 40_000, 1000):
        trace.copy(H2D, 20_000_000, (at / 50, at / 50 + 5), (at + 1000, at + 1995), stream=8)
        trace.kernel(at / 50 + 6, at + 1996, at + 1999, stream=8)
        trace.copy(D2H, 10_000_000, (at / 50 + 12, at / 50 + 17), (at + 2000, at + 2600), stream=9)
    assert finding(trace.diagnose(window="auto"), "h2d-transfer").speedup.high > 1.2 * 1000 / 600


def test_a_plan_s_ceiling_leaves_the_kernels_that_it_does_not_touch(corpus):
    diagnosis = corpus.result("clue-clustering-2023-t4")
    working_ns = sum(diagnosis.ledger_ns[cause] for cause in ("compute", "device_memory"))
    assert [step.finding for step in diagnosis.plan[:2]] == ["host-code", "blocking-sync"]
    assert diagnosis.plan[1].speedup.high <= diagnosis.devices[0].window_ns / working_ns
