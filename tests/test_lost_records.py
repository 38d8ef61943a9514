"""Lost records count against the time in which they were lost, unless the loss is wholesale."""

import pytest

from builders import add_table, codes, message
from nsys_diagnose import diagnose
from sample_traces.simulator.recording import PID, global_tid

UNSUPPORTED = "Installed CUDA driver version (13.2) is not supported by this build of Nsight Systems. /home/secret"


def run(trace, count, lost):
    """The host queues all launches in the first millisecond. Kernel n runs from n + 1 ms to n + 2 ms."""
    for number in range(count):
        if number in lost:
            trace.call("cudaLaunchKernel", 10 * number, 10 * number + 5)
        else:
            trace.kernel(10 * number, 1000 * (number + 1), 1000 * (number + 2))
    trace.sync(1000, 1000 * (count + 1) + 5)


def with_diagnostics(trace, *texts):
    path = trace.write()
    add_table(path, "DIAGNOSTIC_EVENT", "globalPid text", [(global_tid(PID, 0), text) for text in texts])
    return diagnose(path, window="full")


def counts(produced, collected):
    return (
        f"Number of CUPTI events produced: \t{produced}, CUPTI buffers: 50.",
        f"Number of CUDA events collected: \t{collected}.",
    )


def test_records_lost_after_the_window_do_not_veto_it(trace):
    run(trace, 30, lost=range(20, 30))
    diagnosis = trace.diagnose()
    assert diagnosis.verdict.bottleneck == "gpu_bound"
    assert message(diagnosis, "lost_events").startswith("10 of 30 launches")
    assert "outside the window" in message(diagnosis, "lost_events")


@pytest.mark.parametrize(("first_ms", "last_ms", "vetoed"), [(1, 20, False), (18, 28, True), (25, 41, False)])
def test_a_window_is_judged_by_the_launches_that_would_have_run_in_it(trace, first_ms, last_ms, vetoed):
    run(trace, 40, lost=range(20, 24))
    diagnosis = trace.diagnose(window=f"{1000 + first_ms}ms:{1000 + last_ms}ms")
    assert (diagnosis.verdict.bottleneck == "inconclusive") == vetoed


def test_losing_most_of_the_run_vetoes_what_is_left(trace):
    run(trace, 30, lost=range(10, 30))
    assert trace.diagnose().verdict.bottleneck == "inconclusive"


def test_the_profiler_s_counts_show_loss_that_the_launches_hide(trace):
    for start in range(0, 200_000, 10_000):
        trace.kernel(start, start + 10, start + 20)
    trace.call("cudaLaunchKernel", 180_100, 180_105)
    trace.sync(200_000, 200_010)
    diagnosis = with_diagnostics(trace, *counts(50_000, 42), UNSUPPORTED)

    assert (diagnosis.verdict.bottleneck, diagnosis.plan) == ("inconclusive", ())
    assert [(item.id, item.speedup) for item in diagnosis.findings] == [("unexplained-time", None)]
    assert (diagnosis.steps, diagnosis.ledger_ns["host_code"]) == (None, 0)
    assert "42 of the 50,000" in message(diagnosis, "lost_events")
    assert "CUDA 13.2" in message(diagnosis, "unsupported_driver")
    assert "secret" not in repr(diagnosis.warnings)


@pytest.mark.parametrize("produced", [400, 50_000])
def test_diagnostics_alone_prove_no_loss(trace, produced):
    run(trace, 20, lost=())
    diagnosis = with_diagnostics(trace, *counts(produced, 42), UNSUPPORTED)
    assert (diagnosis.verdict.bottleneck, codes(diagnosis)) == ("gpu_bound", set())
