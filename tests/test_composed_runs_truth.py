"""The truth of a composed run agrees with what was recorded."""

from itertools import pairwise

import pytest

from sample_traces.simulator.composed import compose
from sample_traces.simulator.parts import Loop
from sample_traces.simulator.recording import GRAPH, KERNEL, MEMCPY
from sample_traces.simulator.truth import operation_times_ns


@pytest.fixture(scope="module")
def runs():
    return [compose(seed, nvtx=False) for seed in range(30)]


def rows_in(run, segment, *tables):
    rows = [row for table in tables for row in run.recording.rows.get(table, ())]
    return sorted((row for row in rows if segment.start_ns <= row["start"] < segment.end_ns), key=lambda r: r["start"])


def test_every_kind_of_segment_occurs(runs):
    kinds = {segment.kind for run in runs for segment in run.truth}
    assert kinds == {"setup", "warmup", "loop", "pass", "pause", "teardown"}


def test_segments_are_in_order_and_hold_every_operation_once(runs):
    for run in runs:
        times_ns = operation_times_ns(run.recording)
        assert (run.truth[0].start_ns, run.truth[-1].end_ns) == (times_ns[0][0], times_ns[-1][1])
        assert all(before.end_ns <= after.start_ns for before, after in pairwise(run.truth))
        assert sum(len(rows_in(run, segment, KERNEL, MEMCPY, GRAPH)) for segment in run.truth) == len(times_ns) < 6_000


def test_step_time_agrees_with_the_recorded_operations(runs):
    loops = [(run, segment) for run in runs for segment in run.truth if segment.step_ns]
    assert len(loops) == sum(isinstance(part, Loop) for run in runs for part in run.parts)
    for run, loop in loops:
        rows = rows_in(run, loop, KERNEL, MEMCPY, GRAPH)
        size, left_over = divmod(len(rows), loop.step_count)
        assert left_over == 0
        assert loop.step_ns == pytest.approx((rows[-size]["start"] - rows[0]["start"]) / (loop.step_count - 1))


def test_token_time_agrees_with_the_readbacks(runs):
    bursts = [(run, segment) for run in runs for segment in run.truth if segment.token_ns]
    assert bursts
    for run, segment in bursts:
        copies = rows_in(run, segment, MEMCPY)
        gaps_ns = [b["start"] - a["start"] for a, b in pairwise(copies) if a["bytes"] == b["bytes"] == 4]
        assert len(gaps_ns) == segment.step_count
        assert sum(row["bytes"] > 4 for row in copies) == segment.request_count
        assert segment.token_ns == pytest.approx(sum(gaps_ns) / len(gaps_ns), rel=0.02)


def test_a_pause_is_twenty_steps_of_every_loop_beside_it(runs):
    for run in runs:
        loops = [segment for segment in run.truth if segment.kind != "warmup"]
        for pair in pairwise(loops):
            for pause, other in (pair, pair[::-1]):
                if pause.kind == "pause":
                    assert pause.end_ns - pause.start_ns >= 20 * (other.step_ns or other.token_ns or 0)


@pytest.mark.parametrize("seed", range(4))
def test_ranges_change_nothing_else(runs, seed):
    plain, ranged = runs[seed], compose(seed, nvtx=True)
    assert ranged.recording.rows.pop("NVTX_EVENTS")
    assert (ranged.truth, ranged.recording.rows) == (plain.truth, plain.recording.rows)
