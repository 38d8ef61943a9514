"""Ranks whose clocks disagree, repeated captures, and ranks that were not traced."""

import random
import sqlite3
from contextlib import closing

import pytest

from builders import Builder, codes, message, ns
from nsys_diagnose import InputError, diagnose
from sample_traces.simulator import recording
from sample_traces.simulator.recording import PID

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)"
EPOCH_NS = 1_790_000_000 * 10**9


def written(trace, name, began_s, gpu):
    trace.out.gpu()
    trace.out.add("TARGET_INFO_SESSION_START_TIME", utcEpochNs=EPOCH_NS + began_s * 10**9)
    path = trace.out.write(trace.path.with_name(name))
    with closing(sqlite3.connect(path)) as database:
        database.execute(f"ALTER TABLE TARGET_INFO_GPU ADD COLUMN uuid DEFAULT '{gpu}'")
    return path


def rank(folder, number, seed=0):
    """40 unevenly spaced all-reduces, in each of which rank 0 waits 300 us for rank 1."""
    trace, chance, end = Builder(folder), random.Random(seed), 0
    for _ in range(40):
        end += chance.randrange(1000, 3000)
        start = end - 400 + 300 * number
        trace.kernel(start - 10, start, end, ALL_REDUCE)
    return trace


def normalised(trace, began_s, says_so=True):
    shift_ns = EPOCH_NS + began_s * 10**9
    for row in (*trace.out.rows[recording.KERNEL], *trace.out.rows[recording.RUNTIME]):
        row["start"] += shift_ns
        row["end"] += shift_ns
    if says_so:
        trace.out.add("META_DATA_EXPORT", name="EXPORT_CONFIG_TIME_SHIFT", value=str(shift_ns))
    return trace


def capture(folder, name, began_s, pid=PID, in_flight=0):
    """Ten steps of 1 ms, each a 990 us kernel and a sync. Starting the capture took the 500 ms before them."""
    trace = Builder(folder)
    trace.call("cudaProfilerStart", -500_000, -1, pid)
    for start in range(0, 10_000, 1000):
        trace.kernel(start, start + 6, start + 996, pid=pid)
        trace.call("cudaStreamSynchronize", start + 5, start + 1000, pid)
    for number in range(in_flight):
        trace.call("cudaLaunchKernel", 10_000 + number, 10_001 + number, pid)
    return written(trace, name, began_s, "one")


@pytest.mark.parametrize("skew_s", [0, 3, -3600])
def test_ranks_align_by_their_collectives_whatever_the_clocks_say(tmp_path, skew_s):
    paths = [written(rank(tmp_path, number), f"rank{number}", number * skew_s, number) for number in (0, 1)]
    ranks = diagnose(*paths, window="full").ranks
    assert ([row.waiting_ns for row in ranks.rows], ranks.straggler.device) == ([40 * 300_000, 0], "rank1")
    assert ("clocks disagree" in ranks.alignment) == bool(skew_s)


def test_another_run_of_the_same_program_is_not_taken_for_a_rank(tmp_path):
    paths = [written(rank(tmp_path, number, seed=number), f"rank{number}", 60 * number, number) for number in (0, 1)]
    with pytest.raises(InputError, match="not ranks of one job"):
        diagnose(*paths)


@pytest.mark.parametrize("says_so", [True, False])
def test_normalised_exports_are_not_shifted_twice(tmp_path, says_so):
    """Both kernels ran at one moment, though the second capture began 1 s later."""
    paths = []
    for number in (0, 1):
        trace, start = Builder(tmp_path), 1_000_000 * (1 - number)
        trace.kernel(start, start + 10, start + 110)
        paths.append(written(normalised(trace, number, says_so), f"rank{number}", number, number))
    assert [device.shift_ns for device in diagnose(*paths).devices] == [0, 0]


def test_repeated_captures_are_one_gpu_without_the_time_between_them(tmp_path):
    paths = [capture(tmp_path, f"run.{number}", 60 * number, in_flight=5) for number in (2, 1, 3)]
    diagnosis = diagnose(*paths, window="full")
    (device,) = diagnosis.devices

    assert (device.window_ns, device.ledger_ns["compute"]) == (29_990_000, 30 * 990_000)
    assert (diagnosis.steps.max_ns, diagnosis.verdict.bottleneck) == (1_000_000, "gpu_bound")
    assert codes(diagnosis) == {"repeated_captures"}
    assert message(diagnosis, "repeated_captures").endswith("0.010000 s, 0.020000 s.")


def test_two_runs_on_one_gpu_are_pointed_to_batch(tmp_path):
    with pytest.raises(InputError, match=r"one after the other on one GPU.* batch"):
        diagnose(capture(tmp_path, "a", 0), capture(tmp_path, "b", 1, pid=PID + 1))


@pytest.mark.parametrize(("opened", "untraced"), [(("load", "forward", "backward"), True), (("load",), False)])
def test_a_process_with_a_rank_s_ranges_and_no_cuda_records_is_untraced(trace, opened, untraced):
    trace.kernel(0, 10, 110)
    for pid, names in ((PID, ("load", "forward", "backward")), (PID + 1, opened)):
        for number, name in enumerate(names):
            trace.out.range(name, ns(40 * number), ns(40 * number + 30), pid)
    diagnosis = trace.diagnose()
    assert (len(diagnosis.devices), "untraced_ranks" in codes(diagnosis)) == (1, untraced)


def test_a_lone_rank_says_that_its_peers_are_untraced(tmp_path):
    assert "other ranks are untraced" in message(rank(tmp_path, 0).diagnose(), "untraced_ranks")
