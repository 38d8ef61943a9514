"""Conditions that keep a rule from claiming too much, each beside a look-alike that the rule must still catch."""

import pytest

from builders import Builder, ns
from sample_traces.simulator.recording import D2D, D2H, H2D, PAGEABLE, PINNED

KB, MB = 1000, 1_000_000


def test_a_sync_is_charged_for_no_more_launches_than_the_queue_holds(trace):
    """The sync gave up a lead of 100 ms, but the driver would have let the host get only 1,024 launches ahead."""
    trace.kernel(0, 10, 100_010)
    trace.sync(10, 100_010)
    for start in range(100_010, 140_010, 20):  # 2,000 launches, each with the GPU idle for its 5 us
        trace.kernel(start, start + 10, start + 20)
    assert trace.ledger()["sync"] == 1024 * 5


@pytest.mark.parametrize(
    ("name", "call_us", "initialization_us"), [("new", 5000, 5000), ("known", 5000, 0), ("new", 200, 0)]
)
def test_a_slow_launch_is_initialization_only_the_first_time_that_its_kernel_runs(
    trace, name, call_us, initialization_us
):
    trace.kernel(0, 10, 110, "known")
    place = trace.out.place(trace.call("cudaLaunchKernel", 200, 200 + call_us))
    trace.out.kernel(name, ns(205 + call_us), ns(305 + call_us), place)
    assert trace.ledger().get("initialization", 0) == initialization_us


def host_work_then_upload(trace, number, size_bytes, model="model"):
    """In each 10 ms: 8 ms with no call, an upload, and ten kernels."""
    start = 10_000 * number + 8000
    trace.copy(H2D, size_bytes, (start, start + 5), (start + 10, start + 50))
    for layer in range(10):
        launch = start + 100 + 20 * layer
        trace.kernel(launch, launch + 10, launch + 25, f"{model}_layer{layer}")


@pytest.mark.parametrize(("other_bytes", "is_batch"), [(MB, False), (100, True)])
def test_an_upload_is_a_batch_only_if_it_carries_most_of_the_uploaded_bytes(trace, other_bytes, is_batch):
    """Three blocks that each fetch 1 MB are offloaded weights. Beside two small arguments, the 1 MB is a batch."""
    for number, block in enumerate("abc" * 5):
        host_work_then_upload(trace, number, MB if block == "a" else other_bytes, block)
    assert ("data_stall" in trace.ledger()) == is_batch


@pytest.mark.parametrize(
    ("sizes_kb", "bottleneck"),
    [((10, 100, 1000, 10_000, 100_000), "host_code"), ((600, 800, 1000, 1500, 2000), "data_stall")],
)
def test_uploads_are_batches_only_if_their_sizes_are_alike(trace, sizes_kb, bottleneck):
    for number, size_kb in enumerate(sizes_kb):
        host_work_then_upload(trace, number, size_kb * KB)
    assert trace.diagnose().verdict.bottleneck == bottleneck


@pytest.mark.parametrize(
    ("memory", "size_bytes", "sync_us"), [(PAGEABLE, MB, 3005), (PAGEABLE, KB, 0), (PINNED, MB, 0)]
)
def test_an_async_upload_blocks_like_a_sync_only_if_it_is_large_and_pageable(trace, memory, size_bytes, sync_us):
    """The call lasts through a kernel of 5 ms, which would have hidden the 3 ms of host work and the next launch."""
    trace.kernel(0, 10, 5010)
    trace.copy(H2D, size_bytes, (10, 5110), (5010, 5110), memory)
    trace.kernel(8110, 8120, 8220)
    assert trace.ledger().get("sync", 0) == sync_us


@pytest.mark.parametrize(
    ("timely", "late", "is_sync"), [(2, 0, False), (3, 5, False), (3, 0, True)], ids=["twice", "by chance", "always"]
)
def test_a_sleep_is_a_wait_for_the_gpu_only_if_it_keeps_ending_just_after_the_gpu_does(trace, timely, late, is_sync):
    for number, wake_us in enumerate([100] * timely + [2000] * late):
        start = 6000 * number
        trace.kernel(start, start + 10, start + 3010)
        trace.os_call("futex", start + 20, start + 3010 + wake_us)
    end = 6000 * (timely + late)
    trace.kernel(end, end + 10, end + 3010)
    assert ("sync" in trace.ledger()) == is_sync


@pytest.mark.parametrize("passes", [1, 6])
def test_layers_with_no_upload_sync_or_range_between_them_are_not_steps(trace, passes):
    """One pass has no steps, though its layers repeat. Where the pass itself repeats, the pass is the step."""
    forward, backward = ["norm", "gemm_nn", "gelu"] * 12, ["gelu_grad", "gemm_nt", "norm_grad"] * 12
    names = ["embed", *forward, "loss", *backward, "update"]
    for number, name in enumerate(names * passes):
        trace.kernel(100 * number, 100 * number + 10, 100 * number + 90, name)
    steps = trace.diagnose(window="auto").steps
    assert (steps and steps.mean_ns) == (None if passes == 1 else len(names) * 100_000)


@pytest.mark.parametrize(("compute_us", "bottleneck"), [(740, "h2d_transfer"), (820, "gpu_bound")])
def test_a_segment_is_gpu_bound_only_if_it_computes_three_quarters_of_the_time(trace, compute_us, bottleneck):
    """No other cause reaches a tenth. Together they take 260 us: 26% of the first run and 24% of the second."""
    trace.kernel(0, 100, 100 + compute_us)
    start = 100 + compute_us
    for number, (kind, length_us) in enumerate([(H2D, 95), (D2H, 85), (D2D, 80)], 1):
        trace.copy(kind, MB, (10 * number, 10 * number + 5), (start, start + length_us))
        start += length_us
    (segment,) = trace.diagnose(window="1s:1.0002s").segments  # or it would have the verdict of the window
    assert segment.bottleneck == bottleneck


def test_a_replay_that_misses_the_trace_gives_a_wider_range(tmp_path):
    """The replay starts every kernel after the mean latency, 4 us. So it ends the second run 12 us early, of 232."""

    def faster_host(latencies_us):
        trace = Builder(tmp_path)
        for number, latency_us in enumerate(latencies_us):
            start = 50 * number + 5 + latency_us
            trace.kernel(50 * number, start, start + 20, f"kernel{number}")
        diagnosis = trace.diagnose(what_if="host=2")
        return diagnosis.replay, diagnosis.what_if.speedup

    (exact, narrow), (missed, wide) = faster_host([4, 4, 4, 4, 4]), faster_host([4, 0, 0, 0, 16])

    assert (exact.error, missed.error) == (0, pytest.approx(-12 / 232, abs=1e-4))
    assert wide.expected == pytest.approx(narrow.expected)
    assert wide.low < narrow.low - 0.01
    assert wide.high > narrow.high + 0.01
