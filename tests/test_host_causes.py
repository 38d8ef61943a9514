"""What holds up the launching thread, and what only looks as if it did."""

from dataclasses import replace

import pytest

from builders import facts, finding, ns, numbers, shares
from nsys_diagnose import diagnose
from sample_traces.simulator.held_up import RIVAL_TID, Loop, simulate_loop
from sample_traces.simulator.recording import H2D, PID, global_tid
from sample_traces.simulator.workload import MS, US, Workload

BASE = Workload(train=False, steps=24)


@pytest.fixture
def run(tmp_path):
    return lambda loop: diagnose(simulate_loop(loop).recording.write(tmp_path / "loop.sqlite"))


def ids(diagnosis):
    return [found.id for found in diagnosis.findings if found.cause != "compute"]


def starved(**changes):
    return Loop(replace(BASE, workers=1, load_ns=50 * MS), upload_bytes=500_000, **changes)


def test_a_loader_that_is_short_of_cores_is_one_finding_with_the_whole_stall(run):
    diagnosis = run(starved(cpus=2))
    cores = finding(diagnosis, "cpu-contention")

    assert "data-stall" not in ids(diagnosis)
    assert (diagnosis.verdict.bottleneck, diagnosis.findings[0]) == ("data_stall", cores)
    assert (numbers(cores)["cpu_count"], numbers(cores)["machine_cpus"]) == (2, 64)
    assert "--cpus-per-task" in cores.actions[0]
    assert numbers(cores)["high_speedup"] < 2.1 < cores.speedup.low  # more workers alone
    ledger_ns = diagnosis.devices[0].ledger_ns
    assert ledger_ns["data_stall"] <= cores.cost_ns <= ledger_ns["data_stall"] + ledger_ns["host_code"]


def test_a_slow_loader_with_cores_to_spare_is_no_cpu_contention(run):
    assert "cpu-contention" not in ids(run(starved(cpus=32)))


def test_a_preempted_thread_s_time_is_told_apart(run):
    diagnosis = run(Loop(replace(BASE, kernel_ns=15 * US, steps=150), cpus=1, spinners=3))
    (launcher,) = (thread for thread in diagnosis.threads if thread.launches)
    window_ns = diagnosis.devices[0].window_ns

    assert (diagnosis.findings[0].id, diagnosis.verdict.bottleneck) == ("cpu-contention", "host_code")
    assert launcher.running_ns + launcher.preempted_ns + launcher.blocked_ns == window_ns
    assert launcher.preempted_ns / window_ns == pytest.approx(0.75, abs=0.05)


def test_busy_threads_with_cores_of_their_own_hold_nobody_up(run):
    assert "cpu-contention" not in ids(run(Loop(replace(BASE, kernel_ns=15 * US), cpus=16, spinners=3)))


def test_a_thread_that_sleeps_while_another_uses_its_cpu_is_not_preempted(trace):
    for start in range(0, 50_000, 10_000):
        trace.kernel(start, start + 10, start + 110)
        trace.os_call("nanosleep", start + 20, start + 9990)
        for tid, on, off in ((PID, start - 20, start + 30), (PID + 1, start + 30, start + 9980)):
            for time, arrives in ((on, 1), (off, 0)):
                trace.out.add("SCHED_EVENTS", start=ns(time), cpu=0, isSchedIn=arrives, globalTid=global_tid(PID, tid))
    assert ids(trace.diagnose()) == ["host-code"]


def test_the_holder_of_the_gil_is_named(run):
    diagnosis = run(Loop(BASE, gil_ns=5 * MS))
    found = diagnosis.findings[0]

    assert (found.id, found.cause) == ("gil-contention", "host_code")
    assert shares(found) == [
        pytest.approx({name: 1}, abs=0.005) for name in (f"pid {PID}, tid {RIVAL_TID}", "tokenise")
    ]
    assert "host-code" not in ids(diagnosis)
    assert not any("GIL" in row.name for row in diagnosis.nvtx_ranges)


def test_a_gil_that_nobody_waits_for_is_no_finding(run):
    assert "gil-contention" not in ids(run(Loop(BASE, gil_ns=3 * MS, gil_contended=False)))


@pytest.mark.parametrize(
    ("pause", "expected", "bottleneck"),
    [
        ("collect", "garbage-collection", "host_code"),
        ("compile", "initialization", "initialization"),
        ("work", "host-code", "host_code"),
    ],
)
def test_pauses_of_one_length_are_told_apart_by_their_evidence(run, pause, expected, bottleneck):
    diagnosis = run(Loop(BASE, pause=pause, pause_ns=60 * MS, upload_bytes=4096))
    assert (diagnosis.findings[0].id, diagnosis.verdict.bottleneck) == (expected, bottleneck)
    assert "data-stall" not in ids(diagnosis)


def test_synchronous_launches_take_their_time_from_the_sync_finding(run):
    loop = Loop(replace(BASE, kernel_ns=60 * US))
    blocking, free = run(replace(loop, launch_blocking=True)), run(loop)

    assert (blocking.findings[0].id, blocking.verdict.bottleneck) == ("launch-blocking", "sync")
    assert blocking.steps.count == free.steps.count
    assert "launch-blocking" not in ids(free)


def test_kernels_that_end_before_a_slow_launch_call_returns_do_not_block(trace):
    for start in range(0, 4000, 40):
        place = trace.out.place(trace.call("cudaLaunchKernel", start, start + 12))
        trace.out.kernel("tiny", ns(start + 6), ns(start + 8), place)
    assert ids(trace.diagnose()) == ["launch-overhead"]


def steps_with_a_gap(trace, upload_bytes=MS, each=lambda start: None):
    """In each 10 ms: 8 ms with no call, an upload, and ten kernels."""
    for start in range(8000, 100_000, 10_000):
        each(start)
        if upload_bytes:
            trace.copy(H2D, int(upload_bytes), (start, start + 5), (start + 10, start + 50))
        for layer in range(10):
            launch = start + 100 + 20 * layer
            trace.kernel(launch, launch + 10, launch + 25, f"at::native::layer{layer}")


@pytest.mark.parametrize(("reads", "bottleneck"), [(False, "host_code"), (True, "data_stall")])
def test_host_time_before_a_small_upload_is_a_loader_only_with_other_evidence(trace, reads, bottleneck):
    steps_with_a_gap(trace, 4096, lambda start: reads and trace.os_call("read", start - 4000, start - 2000))
    assert trace.diagnose().verdict.bottleneck == bottleneck


def test_a_wait_for_dali_s_thread_is_a_data_stall_with_advice_for_dali(trace):
    steps_with_a_gap(trace, 0, lambda start: trace.range("[DALI][Executor] RunCPU", start - 9500, start, tid=PID + 5))
    found = trace.diagnose().findings[0]
    assert (found.id, found.confidence) == ("data-stall", "likely")
    assert "DALI" in found.actions[0]


@pytest.mark.parametrize("upload_bytes", [0, 10**6])
def test_a_video_decoder_gets_no_workers(trace, upload_bytes):
    steps_with_a_gap(trace, upload_bytes, lambda start: trace.range("avcodec_send_packet", start - 7000, start - 10))
    found = trace.diagnose().findings[0]
    assert "Decode several videos" in found.actions[0]
    assert "num_workers" not in " ".join(found.actions)


def test_host_work_with_little_to_hide_behind_is_not_priced_as_gone(trace):
    """9.7 of each 10 ms are host work. Halving it gives 10 / 5.15, and overlap could give 3%."""
    steps_with_a_gap(trace, 0)
    found = trace.diagnose(window="auto").findings[0]
    assert (found.id, found.assumption) == ("host-code", "this work takes half the time")
    assert found.speedup.expected == pytest.approx(1.95, abs=0.03)


@pytest.mark.parametrize("gap_us", [495, 510, 990, 1020])
def test_gaps_near_the_line_between_dispatch_and_host_code_are_never_called_measured(trace, gap_us):
    for start in range(0, 100 * (gap_us + 5), gap_us + 5):
        trace.kernel(start, start + 10, start + 30)
    found = trace.diagnose().findings[0]
    assert (found.id, found.confidence) == ("launch-overhead" if gap_us < 1000 else "host-code", "inferred")


def test_the_line_follows_the_host_s_pace(trace):
    """Beside launches 10 us apart, 400 us is other work. The fixed line of a usual host would call it dispatch."""
    for number in range(200):
        start = 15 * number + 390 * (number // 10)
        trace.kernel(start, start + 8, start + 12)
    assert trace.diagnose().verdict.bottleneck == "host_code"


@pytest.mark.parametrize(("osrt", "words"), [(True, "the 4 of them deliver"), (False, "or 4 batches make up a file")])
def test_a_period_of_slow_steps_is_a_count_of_workers_only_if_they_are_seen(simulated, osrt, words):
    (slow, *_) = simulated(Workload(workers=4, load_ns=120 * MS, steps=30, osrt=osrt)).steps.slow
    assert words in slow.explanation


def test_the_verdict_names_the_root_cause_behind_its_entry(run):
    assert "GIL" in run(Loop(BASE, gil_ns=9 * MS)).verdict.summary


@pytest.mark.parametrize(("sleep_us", "hinted"), [(5100, True), (8000, False)])
def test_sleeps_of_python_s_switch_interval_hint_at_the_gil(trace, sleep_us, hinted):
    def switch(tid, time, arrives):
        trace.out.add("SCHED_EVENTS", start=ns(time), cpu=tid % 8, isSchedIn=arrives, globalTid=global_tid(PID, tid))

    switch(PID + 1, -100, 1)
    for start in range(0, 30 * (sleep_us + 50), sleep_us + 50):
        trace.kernel(start, start + 10, start + 40)
        switch(PID, start - 10, 1)
        switch(PID, start + 40, 0)
    assert ("Signs of GIL contention" in facts(finding(trace.diagnose(), "host-code"))) == hinted


def test_output_every_few_steps_is_named(trace):
    time = 0
    for step in range(40):
        trace.kernel(time, time + 10, time + 1000)
        trace.sync(time + 6, time + 1004)
        time += 1010
        if step % 10 == 5:
            trace.os_call("pwrite", time + 3000, time + 4500)
            time += 8000
    found = finding(trace.diagnose(window="auto"), "host-code")
    assert found.title == "Write output in the background, or less often"
    assert numbers(found)["gap_count"] == 4


@pytest.mark.parametrize(
    ("call", "length_us", "title"),
    [
        ("write", 5, "Shorten the host's work between launches"),
        ("write", 3000, "Write output in the background, or less often"),
        ("read", 6000, "Open and read files once, or ahead of the GPU"),
        ("usleep", 6000, "Take the sleeps out of the launching thread"),
        ("pthread_cond_wait", 6000, "Shorten the launching thread's wait for other threads"),
    ],
)
def test_what_the_thread_did_chooses_the_one_action(trace, call, length_us, title):
    for start in range(0, 50_000, 10_000):
        trace.kernel(start, start + 10, start + 1000)
        trace.os_call(call, start + 1100, start + 1100 + length_us)
    found = finding(trace.diagnose(), "host-code")
    assert found.title == title
    assert len([action for action in found.actions if not action.startswith("The trace does not say")]) == 1


def test_a_line_of_output_is_host_code_however_short_its_gap(trace):
    trace.kernel(0, 10, 20)
    trace.os_call("putc", 30, 200)
    trace.kernel(210, 220, 230)
    assert trace.ledger()["host_code"] == 170
