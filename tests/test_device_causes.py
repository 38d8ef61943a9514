"""Root causes on the device: planted with their look-alikes, and set against a rerun with the advised change."""

import pytest

from benchmarks.faults import FAULTS, LOOK_ALIKES, false_root_causes, predicted_and_true_gain
from builders import finding, ns, shares
from nsys_diagnose import diagnose
from sample_traces.simulator import device_faults
from sample_traces.simulator.recording import H2D, PID, global_tid


def run(job, folder):
    return diagnose(job.out.write(folder / "job.sqlite"))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_its_range_holds_a_rerun(tmp_path, fault):
    speedup, truth = predicted_and_true_gain(fault, 0, tmp_path)
    assert speedup.method != "ceiling"
    assert speedup.low <= truth <= speedup.high


@pytest.mark.parametrize("look_alike", LOOK_ALIKES)
def test_a_look_alike_has_no_root_cause(tmp_path, look_alike):
    assert false_root_causes(look_alike, 0, tmp_path) == set()


def test_another_process_is_told_by_its_context_where_ids_are_hidden(tmp_path):
    plain, masked = (run(device_faults.time_sliced(3, masked_ids=flag), tmp_path).devices[0] for flag in (False, True))
    assert plain.ledger_ns == masked.ledger_ns
    assert plain.ledger_ns["device_wait"] > 0.15 * plain.window_ns


def switches(trace, *events):
    for tag, time, pid in events:
        owner = {"contextId": pid, "globalPid": global_tid(pid, 0), "gpuId": 0}
        trace.out.add("GPU_CONTEXT_SWITCH_EVENTS", tag=tag, timestamp=ns(time), **owner)


def test_time_switched_out_is_device_wait_inside_a_kernel_and_before_one(trace):
    trace.out.gpu()
    trace.kernel(0, 10, 3010)
    trace.kernel(20, 5010, 6010)
    switches(trace, (7, 1000, PID), (8, 1005, 9), (7, 1995, 9), (8, 2000, PID), (7, 3010, PID), (8, 5010, PID))
    diagnosis = trace.diagnose()
    assert trace.ledger() == {"compute": 3000, "device_wait": 3000}
    assert [(found.id, found.cost_ns) for found in diagnosis.findings] == [("shared-gpu", 3_000_000)]
    assert diagnosis.kernels[0].total_ns == 3_000_000


def test_a_lost_restore_does_not_give_later_kernels_away(trace):
    trace.out.gpu()
    for start in range(0, 5000, 1000):
        trace.kernel(start / 100, 100 + start, 1100 + start)
    switches(trace, (8, 50, PID), (7, 600, PID), (8, 5050, PID))
    assert trace.ledger()["device_wait"] == 500


def test_an_unsampled_clock_is_never_clear_and_is_asked_for_if_kernels_lengthen(tmp_path):
    def status(fixed):
        job = device_faults.changing_clock(1, fixed)
        del job.out.rows["GPU_METRICS"]
        diagnosis = run(job, tmp_path)
        check = next(check for check in diagnosis.checks if check.id == "clock-throttling")
        return check.status, "--gpu-metrics-devices" in (diagnosis.capture.command or "")

    assert (status(False), status(True)) == (("not_checkable", True), ("not_checkable", False))


def test_evictions_call_for_less_memory_and_a_hidden_prefetch_for_nothing(tmp_path):
    evicting = finding(run(device_faults.page_faults(0, kind="evicts"), tmp_path), "unified-memory")
    hidden = run(device_faults.page_faults(0, kind="prefetches_beside"), tmp_path)
    assert (evicting.title, evicting.speedup.method) == ("Make the working set fit in the GPU's memory", "ceiling")
    assert "unified-memory" not in {found.id for found in hidden.findings}


def after_callback(trace):
    trace.call("cudaLaunchHostFunc", 10, 15)
    trace.kernel(20, 3110, 3210)


def after_other_gpu(trace):
    trace.kernel(10, 120, 3105, device=1)
    trace.kernel(20, 3110, 3210)


def in_graph(trace):
    trace.out.kernel("node", ns(3110), ns(3210), trace.out.place(trace.call("cudaGraphLaunch", 20, 30)))


@pytest.mark.parametrize(
    ("add", "awaited"),
    [
        (after_callback, "a host callback"),
        (after_other_gpu, "work on another GPU"),
        (in_graph, "its own graph launch"),
        (lambda trace: trace.copy(H2D, 4096, (20, 25), (3110, 3115)), "a copy to start"),
        (lambda trace: trace.kernel(20, 3110, 3210), "something not shown"),
    ],
)
def test_queued_work_says_what_it_waits_for(trace, add, awaited):
    trace.kernel(0, 10, 110)
    add(trace)
    assert {awaited: 1} in shares(finding(trace.diagnose(), "device-wait"))


@pytest.mark.parametrize(
    ("setting", "advised"),
    [
        (("SoftwarePlatform", "Windows"), True),
        (("KernelVersion", "5.15.153.1-microsoft-standard-WSL2"), True),
        (("KernelVersion", "6.8.0-45-generic"), False),
    ],
)
def test_windows_advice_needs_a_trace_from_windows(trace, setting, advised):
    trace.kernel(0, 10, 110)
    trace.kernel(20, 3110, 3210)
    trace.out.add("TARGET_INFO_SYSTEM_ENV", name=setting[0], value=setting[1])
    assert ("WSL" in trace.diagnose().to_json()) == advised


def test_time_switched_out_is_no_compute_in_any_table(trace):
    trace.out.gpu()
    trace.range("solve", -1, 6)
    trace.kernel(0, 10, 4010)
    switches(trace, (7, 510, PID), (8, 515, 9), (7, 3505, 9), (8, 3510, PID))
    diagnosis = trace.diagnose(what_if=["kernels=1.5"])
    assert [own.gpu_ns for own in diagnosis.nvtx_ranges] == [diagnosis.kernels[0].total_ns] == [1_000_000]
    assert diagnosis.critical_path.ranges[0].cause == diagnosis.what_if.next_bottleneck == "device_wait"
