"""An action is given only where the trace calls for it."""

import pytest

from builders import facts, finding, ns, numbers
from programs import ADAM, GEMM, POINTWISE, Program
from sample_traces.simulator.recording import D2H, PID, PINNED

CONVOLUTIONS = ("implicit_convolve_sgemm", "explicit_convolve_sgemm", "sm80_xmma_fprop_implicit_gemm_f16f16")
TORCH = "at::native::vectorized_elementwise_kernel<Add>"


def ids(diagnosis):
    return {found.id for found in diagnosis.findings}


def advice(diagnosis):
    return " ".join(action for found in diagnosis.findings for action in found.actions)


def timing(trace, kernels, goes_on_with, warms_up=False):
    """Each step times three kernels of 1 ms, and then does 1 ms of work."""
    trace.out.gpu()
    program = Program(trace)
    for _ in program.steps(12):
        for name in kernels:
            program.run(*[name] * warms_up, time=1000)
            program.call("cudaEventRecord", 1)
            program.run(name, time=1000)
            program.call("cudaEventRecord", 1)
            program.call("cudaEventSynchronize", program.gpu - program.host + 2)
        program.run(goes_on_with, TORCH, time=500)
        program.read_back()
    return program.diagnose()


def test_autotuning_is_turned_off_and_its_trials_are_no_kernel_s_fault(trace):
    diagnosis = timing(trace, CONVOLUTIONS, CONVOLUTIONS[-1])
    found = diagnosis.findings[0]

    assert (found.id, numbers(found)["searches_per_step"]) == ("autotuning", pytest.approx(1, rel=0.1))
    assert found.speedup.expected == pytest.approx(4, rel=0.05)
    assert "benchmark = False" in found.actions[0]
    assert "no-tensor-cores" not in ids(diagnosis)


def test_trials_that_warm_up_first_are_autotuning_too(trace):
    assert timing(trace, CONVOLUTIONS, CONVOLUTIONS[-1], warms_up=True).findings[0].id == "autotuning"


@pytest.mark.parametrize(
    ("kernels", "goes_on_with"), [(("my_gemm_1", "my_gemm_2", "my_gemm_3"), "my_gemm_3"), (CONVOLUTIONS, "check")]
)
def test_a_benchmark_is_no_autotuning(trace, kernels, goes_on_with):
    assert "autotuning" not in ids(timing(trace, kernels, goes_on_with))


@pytest.mark.parametrize(("tester", "is_found"), [(PID + 1, True), (PID, False)], ids=["backward", "forward"])
def test_tests_for_nan_in_the_backward_pass_are_anomaly_detection(trace, tester, is_found):
    """Ten nodes of 100 us, each with a test that takes 100 us in all."""
    for step in range(0, 30_000, 2500):
        trace.kernel(step, step + 10, step + 240, TORCH)
        trace.kernel(step + 100, step + 241, step + 490, "gelu_backward_kernel", tid=PID + 1)
        for start in range(step + 500, step + 2500, 200):
            trace.kernel(start, start + 10, start + 110, GEMM, tid=tester)
            trace.kernel(
                start + 10, start + 111, start + 140, "vectorized_elementwise_kernel<CompareEqFunctor>", tid=tester
            )
            trace.kernel(start + 20, start + 141, start + 170, "reduce_kernel<or_kernel_cuda>", tid=tester)
            place = trace.out.place(trace.call("cudaMemcpyAsync", start + 30, start + 35, tid=tester))
            trace.out.copy(D2H, 1, PINNED, ns(start + 171), ns(start + 173), place)
            trace.sync(start + 36, start + 177, tid=tester)
    diagnosis = trace.diagnose(window="auto")

    assert ("anomaly-detection" in ids(diagnosis)) == is_found
    if is_found:
        assert diagnosis.findings[0].speedup.expected == pytest.approx(2500 / 1500, rel=0.05)
        assert "blocking-sync" not in ids(diagnosis)


def test_a_slow_cuda_call_leads_its_finding_even_before_an_upload(trace):
    program = Program(trace)
    for _ in program.steps(20):
        program.call("cudaMemGetInfo", 3000)
        program.upload(2_000_000)
        program.forward()
        program.read_back()
    diagnosis = program.diagnose()

    assert diagnosis.findings[0].title.startswith("cudaMemGetInfo")
    assert diagnosis.findings[0].speedup.expected == pytest.approx(program.step_ns / (program.step_ns - 3e6), rel=0.03)
    assert "data-stall" not in ids(diagnosis)


def training(trace, between):
    program = Program(trace)
    for step in program.steps(24):
        between(program, step)
        program.upload(2_000_000)
        program.forward()
        program.backward()
        program.run(TORCH, ADAM)
    return program.diagnose()


def test_workers_that_are_started_again_are_kept_alive_and_not_multiplied(trace):
    def load(program, step):
        with program.range("dataloader"):
            program.wait(20)
            if step % 4 == 0:
                program.wait(5000, "fork")
                program.wait(20_000, "poll")

    diagnosis = training(trace, load)
    assert "persistent_workers" in diagnosis.findings[0].actions[0]
    assert "num_workers" not in advice(diagnosis)


def test_a_loader_that_is_always_late_gets_more_workers_and_no_word_of_restarts(trace):
    def load(program, step):
        with program.range("dataloader"):
            program.wait(20_000, "poll")

    text = advice(training(trace, load))
    assert "num_workers" in text
    assert "persistent_workers" not in text


@pytest.mark.parametrize(
    ("calls", "fails", "words"),
    [
        (("cudaFree", "cudaMalloc"), False, "empty_cache"),
        (("cudaFree", "cudaMalloc"), True, "Hold less at once"),
        (("cudaMalloc",), False, "pad to a few sizes"),
        (("cudaHostAlloc",), False, "pin one block beforehand"),
        (("cudaFreeHost", "cudaHostAlloc"), False, "pinned buffers"),
    ],
)
def test_the_calls_choose_the_action_on_allocations(trace, calls, fails, words):
    def allocate(program, step):
        program.sync()
        for name in calls:
            program.call(name, 1000)
        trace.last_call["returnValue"] = 2 * fails

    found = finding(training(trace, allocate), "memory-pressure" if fails else "allocation")
    assert words in found.actions[-1]
    assert ("empty_cache" in str(found.actions)) == (words == "empty_cache")


@pytest.mark.parametrize(
    ("kernels", "has_loss"), [((TORCH, "nll_loss_backward_kernel", ADAM), True), ((TORCH, GEMM), False)]
)
def test_only_a_training_loop_is_told_of_its_loss_and_its_loader(trace, kernels, has_loss):
    program = Program(trace, nvtx=False)
    for _ in program.steps(20):
        program.run(*kernels, time=200)
        program.read_back()
        program.wait(150)
    diagnosis = program.diagnose()

    assert ("loss.detach()" in advice(diagnosis)) == has_loss
    assert ("data loading" in diagnosis.to_markdown()) == has_loss


def test_a_wait_in_the_middle_of_a_pass_is_no_wait_for_requests(trace):
    program = Program(trace)
    for _ in range(12):
        with program.range("experts"):
            program.run(POINTWISE)
            program.wait(3000, "epoll_wait")
            program.run(GEMM)
    assert not program.diagnose().ledger_ns["waiting_for_requests"]


def test_a_dominant_kernel_is_named_with_two_what_ifs_and_its_command(trace):
    program = Program(trace)
    program.upload(30_000_000)
    program.run("stencil", time=8000)
    program.read_back(10_000_000)
    diagnosis = program.diagnose()
    found = diagnosis.findings[0]

    assert (diagnosis.verdict.bottleneck, found.title) == ("gpu_bound", "Speed up the kernel stencil")
    assert (found.speedup.method, found.speedup.expected) == ("what_if", pytest.approx(1 / 0.6, rel=0.01))
    assert numbers(found)["speedup"] == pytest.approx(1 / (0.2 + 0.8 / 1.5), rel=0.01)
    assert "regex:^stencil$" in facts(found)["Command to profile it"]


def test_a_kernel_that_another_finding_explains_is_not_also_dominant(trace):
    trace.out.gpu()
    program = Program(trace)
    program.upload(2_000_000)
    program.run("reduce", time=99_900, blocks=1)
    diagnosis = program.diagnose()

    assert ids(diagnosis) == {"small-grid"}
    assert diagnosis.findings[0].speedup.high > 108  # one block neither fills the 108 SMs, nor its own


@pytest.mark.parametrize(("stream", "blocks"), [(7, True), (9, False)])
def test_a_sync_on_an_idle_stream_is_no_blocking_call(trace, stream, blocks):
    for at in range(0, 3000, 60):
        trace.kernel(at, at + 8, at + 30)
        trace.sync(at + 6, at + (32 if blocks else 9), stream=stream)
    assert (trace.diagnose().ledger_ns["sync"] > 10_000) == blocks


def test_syncs_after_thrust_algorithms_get_thrusts_remedy(trace):
    for at in range(0, 6000, 120):
        trace.kernel(at, at + 8, at + 70, "void thrust::cuda_cub::core::_kernel_agent<ReduceAgent>(int)")
        trace.sync(at + 6, at + 72)
    found = next(own for own in trace.diagnose().findings if own.id == "blocking-sync")
    assert "par_nosync" in found.actions[0]


def test_queued_work_that_waits_during_munmap_is_not_blamed_on_another_process(trace):
    for began in range(0, 50_000, 5000):
        trace.kernel(began, began + 3000, began + 4000)
        trace.os_call("munmap", began + 10, began + 2990)
    found = finding(trace.diagnose(window="full"), "device-wait")
    assert (found.confidence, found.title) == ("inferred", "Reuse large host buffers")


@pytest.mark.parametrize(("first_us", "is_chain"), [(100, True), (3, False)])
def test_a_kernel_on_a_far_smaller_tensor_begins_no_chain(trace, first_us, is_chain):
    program = Program(trace)
    for _ in program.steps(8):
        program.run(GEMM, time=200)
        program.run(POINTWISE, time=first_us, blocks=200)
        program.run(POINTWISE, time=200)
    assert ("fusable-chain" in {own.id for own in program.diagnose().findings}) == is_chain


def test_the_time_between_two_loads_of_code_is_set_up(trace):
    trace.kernel(0, 10, 100)
    trace.call("cuLibraryLoadData", 100, 200)
    trace.call("cuLibraryLoadData", 6200, 6300)
    trace.kernel(6300, 6310, 6400)
    assert trace.diagnose(window="full").ledger_ns["initialization"] == 6_200_000


@pytest.mark.parametrize(("kernel_us", "is_sync"), [(150, False), (290, True)])
def test_a_short_sleep_is_a_sync_only_if_it_ends_with_the_work(trace, kernel_us, is_sync):
    for began in range(0, 8000, 400):
        trace.kernel(began, began + 10, began + kernel_us)
        trace.os_call("pthread_cond_timedwait", began + 10, began + 300)
    assert (trace.diagnose(window="full").ledger_ns["sync"] > 0) == is_sync


def test_rapids_is_told_of_its_own_pool(trace):
    for began in range(0, 10_000, 1000):
        trace.call("cudaMalloc", began, began + 500)
        trace.kernel(began + 500, began + 510, began + 900, "void cudf::detail::copy_if_kernel<int>()")
    assert "rmm.reinitialize" in finding(trace.diagnose(window="full"), "allocation").actions[0]
