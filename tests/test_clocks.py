"""A clock error is judged where it is."""

import pytest

from builders import add_table, codes
from nsys_diagnose import diagnose
from sample_traces.simulator import recording
from sample_traces.simulator.recording import PID

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)"


def launches(trace, first_us, count, error_us=0, sync=True):
    """One every 40 us. Each kernel starts 8 us after its launch, and takes 10."""
    for launch in range(first_us, first_us + 40 * count, 40):
        trace.kernel(launch, launch + 8 + error_us, launch + 18 + error_us)
    if sync:
        trace.sync(launch + 6, launch + 21)


@pytest.mark.parametrize(("error_us", "sync"), [(-400, True), (400, True), (-400, False)])
def test_a_clock_error_in_warm_up_does_not_move_the_steady_steps(trace, error_us, sync):
    launches(trace, 0, 20, error_us, sync)
    launches(trace, 2000, 200, sync=sync)
    steady, whole = trace.diagnose(window="1.006s:1.01s"), trace.diagnose()

    assert (steady.devices[0].clock_offset_ns, steady.devices[0].ledger_ns["device_wait"]) == (0, 0)
    assert steady.verdict.bottleneck == "launch_overhead"
    assert "clock_offset" in codes(whole)
    assert whole.devices[0].window_ns == (9978 - 8 - error_us) * 1000
    assert error_us > 0 or "clock_offset" not in codes(steady)


def test_an_offset_of_the_steady_steps_is_corrected_though_warm_up_has_none(trace):
    launches(trace, 0, 20)
    launches(trace, 2000, 200, error_us=-400)
    assert trace.diagnose().devices[0].clock_offset_ns == pytest.approx(-400_000, abs=8000)


def test_a_device_sync_waits_only_for_the_gpu_of_its_context(trace):
    """The export gives both syncs the device 0. The second returns long before GPU 0 has finished."""
    for device, end in enumerate((5000, 1000)):
        trace.kernel(0, 10, end, tid=PID + device, device=device, stream=7 + device)
        trace.sync(20, end + 5, "cudaDeviceSynchronize", tid=PID + device)
        trace.out.rows[recording.SYNC][-1]["contextId"] = device + 1
    path = trace.write()
    add_table(path, "TARGET_INFO_CUDA_CONTEXT_INFO", "processId deviceId contextId", [(PID, 0, 1), (PID, 1, 2)])
    assert "clock_offset" not in codes(diagnose(path))


@pytest.mark.parametrize(("late_us", "straggler"), [(0, None), (10, "gpu1")])
def test_leftover_clock_error_is_not_waiting(trace, late_us, straggler):
    """GPU 1's clock is 4 us ahead, which no launch or sync gives away."""
    for start in range(0, 4000, 40):
        trace.kernel(start, start + 10, start + 40, ALL_REDUCE, pid=10)
        trace.kernel(start, start + 14 + late_us, start + 44, ALL_REDUCE, pid=20, device=1)
    ranks = trace.diagnose().ranks
    assert [row.waiting_ns for row in ranks.rows] == [100 * late_us * 1000, 0]
    assert (ranks.straggler and ranks.straggler.device) == straggler
