"""Round trips, pinning with overlap, the legacy default stream, and the rate of each GPU's link."""

import pytest

from builders import facts, finding, ns
from sample_traces.simulator.recording import D2H, H2D, PAGEABLE, PID, PINNED

MB = 10**6


def serial_loop(trace, up=(80 * MB,), down=(80 * MB,), host_us=0, kernel="step"):
    """Pageable copies of 10 ms each around a kernel of 1 ms."""
    trace.out.gpu()
    time = 0
    for _ in range(8):
        for kind, sizes in ((H2D, up), (D2H, down)):
            for size in sizes:
                trace.copy(kind, size, (time, time + 10_015), (time + 10, time + 10_010), PAGEABLE, "cudaMemcpy")
                time += 10_020
            if kind == H2D:
                trace.kernel(time, time + 10, time + 1010, kernel)
                trace.sync(time + 6, time + 1015)
                time += 1020
        time += host_us
    return trace.diagnose(window="auto")


def test_a_round_trip_is_removed_in_both_directions(trace):
    diagnosis = serial_loop(trace)
    assert [found.id for found in diagnosis.findings] == ["round-trip-transfer"]
    assert diagnosis.findings[0].speedup.expected == pytest.approx(21.06 / 1.04, rel=0.03)
    assert "Round trips" in next(check.reason for check in diagnosis.checks if check.id == "h2d-transfer")


@pytest.mark.parametrize(
    ("kernel", "words"),
    [("nvkernel_solve_F1L204_2", "omp target data"), ("relax_57_gpu", "acc data"), ("step", "Upload once")],
)
def test_the_remedy_is_in_the_program_s_own_terms(trace, kernel, words):
    assert words in serial_loop(trace, kernel=kernel).findings[0].actions[0]


def test_host_work_between_a_download_and_an_upload_moves_to_the_gpu_with_its_copies(trace):
    diagnosis = serial_loop(trace, host_us=30_000)
    found = diagnosis.findings[0]
    assert (found.id, found.confidence) == ("round-trip-transfer", "inferred")
    assert found.share == pytest.approx(50 / 51.06, abs=0.01)
    assert 51.06 / 16.06 < found.speedup.expected <= 1.02 * 51.06
    assert "host-code" not in {own.id for own in diagnosis.findings}


@pytest.mark.parametrize(
    "changes",
    [{"up": (80 * MB, 80 * MB)}, {"down": (79 * MB,)}],
    ids=["two inputs and a result", "another size"],
)
def test_copies_that_only_look_like_a_round_trip(trace, changes):
    assert "round-trip-transfer" not in {found.id for found in serial_loop(trace, **changes).findings}


def test_pinning_and_overlap_in_both_directions_are_one_recipe(trace):
    """At 24 GB/s, 160 MB go up in 6.7 ms, and the 80 MB that come down beside them add a quarter of their 3.3."""
    diagnosis = serial_loop(trace, up=(80 * MB, 80 * MB))
    uploads, downloads = finding(diagnosis, "h2d-transfer"), finding(diagnosis, "d2h-transfer")

    assert uploads.title == "Pin and overlap the uploads and downloads"
    assert uploads.speedup.expected == pytest.approx(31.08 / 7.5, rel=0.02)
    assert "cudaStreamNonBlocking" in " ".join(uploads.actions)
    assert downloads.speedup is None
    assert [step.finding for step in diagnosis.plan] == ["h2d-transfer"]


def two_streams(trace, flag):
    """An upload on stream 14 and a kernel on the legacy default stream take turns, with the host far ahead."""
    for stream, stream_flag in ((7, 3), (14, flag)):
        trace.out.add("TARGET_INFO_CUDA_STREAM", streamId=stream, processId=PID, flag=stream_flag)
    for number in range(20):
        launch, start = 20 * number, 1000 + 2004 * number
        trace.copy(H2D, 24 * MB, (launch, launch + 5), (start, start + 1000), stream=14)
        trace.kernel(launch + 10, start + 1002, start + 2002)


@pytest.mark.parametrize(("flag", "said"), [(1, True), (2, False)])
def test_a_blocking_second_stream_is_named_as_the_reason_for_no_overlap(trace, flag, said):
    two_streams(trace, flag)
    assert ("Streams" in facts(finding(trace.diagnose(), "h2d-transfer"))) == said


def test_the_legacy_stream_s_waits_are_replayed_even_where_they_held_nothing_up(trace):
    """Each 1 ms, an upload of 0.2 ms and then a kernel of 0.2 ms. Four times as slow, they need 1.6 ms, not 1."""
    for stream, flag in ((7, 3), (14, 1)):
        trace.out.add("TARGET_INFO_CUDA_STREAM", streamId=stream, processId=PID, flag=flag)
    for start in range(0, 100_000, 1000):
        trace.copy(H2D, 4 * MB, (start, start + 5), (start + 10, start + 210), stream=14)
        trace.kernel(start + 500, start + 510, start + 710)
    slowed = trace.diagnose(what_if=["h2d=0.25", "kernels=0.25"]).what_if.speedup.expected
    assert slowed == pytest.approx(1 / 1.6, rel=0.03)


def test_one_slow_link_shows(trace):
    for device, length in enumerate((1000, 4000)):
        for start in range(0, 50_000, 5000):
            place = trace.out.place(trace.call("cudaMemcpyAsync", start, start + 5, tid=PID + device), device=device)
            trace.out.copy(H2D, 24 * MB, PINNED, ns(start + 10), ns(start + 10 + length), place)
    diagnosis = trace.diagnose()

    assert diagnosis.transfers[0].bytes_per_s_by_device == {"gpu0": 24 * 10**9, "gpu1": 6 * 10**9}
    assert "the link of gpu1 looks slow" in facts(finding(diagnosis, "h2d-transfer"))["Rate on each GPU"]
