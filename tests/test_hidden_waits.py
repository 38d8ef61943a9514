"""Waits that no record names, or that a record puts in the wrong place."""

import pytest

from builders import facts, finding, ns
from programs import GEMM, Program
from sample_traces.simulator.recording import H2D, PAGEABLE, PID, global_tid


def test_a_sync_that_seems_to_return_before_its_last_kernel_still_waits(trace):
    """The clocks are 20 us apart."""
    for at in range(0, 40_000, 2000):
        trace.kernel(at, at + 10, at + 1900, "long")
        trace.kernel(at + 10, at + 1901, at + 1925, "last")
        trace.sync(at + 20, at + 1905)
    halved = trace.diagnose(what_if=["kernels:long=2"]).what_if
    assert halved.speedup.expected == pytest.approx(2000 / 1055, rel=0.05)


def test_a_free_waits_in_place_of_the_sync_before_it(trace):
    program = Program(trace)
    for _ in program.steps(20):
        program.run(GEMM, time=1000)
        trace.sync(program.host, program.gpu + 3, "cudaDeviceSynchronize")
        program.host = program.gpu + 4
        program.call("cudaFree", 10)
        program.wait(500)
    assert program.diagnose(what_if=["sync"]).what_if.speedup.expected == pytest.approx(1, abs=0.02)
    assert program.diagnose(what_if=["sync", "alloc"]).what_if.speedup.expected > 1.4


def test_an_upload_waits_for_its_engine_and_not_for_a_download_that_happens_to_end(corpus):
    """The uploads run back to back, and 100 of the 800 begin just as a download ends."""
    path = corpus.result("cuda-vecadd-streams-pinned-a100").critical_path
    assert path.cause_ns["h2d_transfer"] > 0.97 * path.length_ns


def test_output_after_a_sync_is_named(trace):
    program = Program(trace)
    for _ in program.steps(20):
        program.run(GEMM, time=2000)
        program.sync()
        program.wait(400, "fwrite")
    found = finding(program.diagnose(), "blocking-sync")
    assert "writing output" in found.actions[0]
    assert "fwrite" in facts(found)["OS calls after them"]


def test_recording_a_graph_is_set_up(trace):
    trace.kernel(0, 10, 1000)
    trace.call("cudaStreamBeginCapture", 1000, 1005)
    trace.call("cudaStreamEndCapture", 2995, 3000)
    trace.kernel(3000, 3010, 4000)
    assert trace.ledger()["initialization"] == 2000


def test_a_thread_that_leaves_its_cpu_idle_is_not_preempted(trace):
    """It wakes on another CPU, just as the thread that it waited for leaves that."""
    for number, start in enumerate(range(0, 50_000, 10_000)):
        trace.kernel(start, start + 10, start + 110)
        slices = (PID, number % 2, start - 20, start + 30), (PID + 1, 1 - number % 2, start + 30, start + 9980)
        for tid, cpu, on, off in slices:
            for time, arrives in ((on, 1), (off, 0)):
                thread = global_tid(PID, tid)
                trace.out.add("SCHED_EVENTS", start=ns(time), cpu=cpu, isSchedIn=arrives, globalTid=thread)
    assert [own.preempted_ns for own in trace.diagnose().threads if own.launches] == [0]


def test_a_memset_of_managed_memory_blocks(corpus):
    """Each of the 167 returns only after the kernel before it, and the program has no other blocking call there."""
    check = next(own for own in corpus.result("histogram-global-orin").checks if own.id == "blocking-sync")
    assert check.cost_ns > 60_000_000


def test_a_video_decoder_s_calls_are_read(corpus):
    diagnosis = corpus.result("torchcodec-nvdec-only-a100")
    assert (
        "cuvidMapVideoFrame64"
        in facts(finding(diagnosis, "host-code"))["The decoder's calls, as far as they were recorded"]
    )
    assert "decoding engine" in diagnosis.verdict.summary


def test_two_ranks_are_waited_for_as_long_as_the_other_waits(corpus):
    first, second = corpus.result("parallel-sharded-gather-not-prefetched").ranks.rows
    assert first.caused_wait_ns == pytest.approx(second.waiting_ns, rel=0.02)
    assert second.caused_wait_ns == pytest.approx(first.waiting_ns, rel=0.02)


@pytest.mark.parametrize(("copy_ends", "cause"), [(5020, "h2d_transfer"), (3000, "launch_overhead")])
def test_a_launch_that_ends_with_another_thread_s_pageable_upload_waited_for_it(trace, copy_ends, cause):
    for at in range(0, 60_000, 6000):
        trace.kernel(at, at + 10, at + 100)
        copying = trace.call("cudaMemcpyAsync", at + 90, at + copy_ends, tid=PID + 1)
        trace.out.copy(H2D, 768, PAGEABLE, ns(at + 5030), ns(at + 5032), trace.out.place(copying, stream=9))
        launch = trace.call("cudaLaunchKernel", at + 100, at + 5000)
        trace.out.kernel("work", ns(at + 5025), ns(at + 5990), trace.out.place(launch, stream=7), None)
    ledger = trace.ledger()
    assert max(ledger, key=ledger.get) == cause
