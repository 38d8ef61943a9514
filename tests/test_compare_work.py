"""A comparison sets like against like."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from builders import Builder
from conftest import sample
from nsys_diagnose import Diagnosis, Gate, compare, diagnose
from sample_traces.simulator.recording import D2H, H2D, Shape
from sample_traces.simulator.workload import MS, Workload

MB = 1_000_000
LAYERS = [("scale", 100, 400), ("blur", 200, 800), ("clip", 100, 400)]  # name, microseconds, blocks


def times(factor, kernels=LAYERS):
    return [(name, time_us * factor, round(blocks * factor)) for name, time_us, blocks in kernels]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """Diagnose steps that upload, run kernels and download. A megabyte takes 100 us."""

    def run(kernels=LAYERS, up=4 * MB, down=4 * MB, steps=40, marker="step", **options):
        trace, now = Builder(tmp_path_factory.mktemp("program")), 0
        for _ in range(steps):
            start = now
            for kind, size, listed in ((H2D, up, kernels), (D2H, down, [])):
                if size:
                    trace.copy(kind, size, (now, now + 1), (now + 1, now + size / 10_000))
                    now += size / 10_000
                for name, time_us, blocks in listed:
                    trace.kernel(now - 6, now, now + time_us, name, shape=Shape(blocks=blocks))
                    now += time_us
            trace.range(marker, start, now - 1)
        return diagnose(trace.write(), step_marker=marker if steps > 1 else None, **options)

    return run


@pytest.fixture(scope="module")
def usual(program):
    return program()


def without_new_fields(diagnosis):
    saved = diagnosis.to_dict()
    for rows, key in ((saved["kernels"], "threads"), (saved["checks"], "cost_ns")):
        for row in rows:
            del row[key]
    del saved["capture"]["profiler_options"], saved["capture"]["worker_processes"]
    return Diagnosis.from_json(json.dumps(saved))


@pytest.mark.parametrize(
    ("fix", "speedup"),
    [
        pytest.param({"up": 0, "down": 0}, 3, id="data kept on the device"),
        pytest.param({"up": MB}, 12 / 9, id="fewer bytes uploaded"),
        pytest.param({"kernels": [("fused", 200, 800)]}, 1.2, id="fusion"),
        pytest.param({"kernels": times(0.25) * 4}, 1, id="chunks inside a step"),
        pytest.param({"kernels": [("scale", 100, 400), ("blur", 50, 100), ("clip", 100, 400)]}, 12 / 10.5, id="tuning"),
        pytest.param({"kernels": [("half", 200, 800)], "up": 2 * MB, "down": 2 * MB}, 2, id="a narrower type"),
        pytest.param({"kernels": LAYERS * 2}, 0.75, id="a second pass over the same input"),
    ],
)
def test_a_fix_that_changes_bytes_or_kernels_is_compared_step_for_step(program, usual, fix, speedup):
    before, after = usual, program(**fix)
    for comparison in (compare(before, after), compare(without_new_fields(before), after)):
        assert comparison.speedup.expected == pytest.approx(speedup, rel=0.01)


@pytest.mark.parametrize(
    ("other", "ratio"),
    [
        pytest.param({"kernels": times(0.25), "up": MB, "down": MB, "steps": 160}, 0.25, id="a step for each chunk"),
        pytest.param({"kernels": LAYERS * 4, "up": 16 * MB, "down": 16 * MB, "steps": 10}, 4, id="an outer loop"),
        pytest.param({"kernels": [("new", 100, 9)], "up": MB, "down": MB, "steps": 160}, 0.25, id="new kernels too"),
    ],
)
def test_steps_of_another_size_are_matched_and_it_is_said(program, usual, other, ratio):
    before, after = usual, program(marker="part", **other)
    comparison = compare(before, after)

    assert (comparison.work.status, comparison.work.ratio, comparison.outcome) == ("matched", ratio, "unchanged")
    assert compare(after, before).work.ratio == 1 / ratio
    assert compare(without_new_fields(before), after).work.ratio == ratio
    assert "The steps were matched" in comparison.to_markdown()
    assert "for the same work" in comparison.to_html()


def test_a_larger_batch_is_declined_with_the_option_that_settles_it(program):
    optimizer = [("adam", 100, 50)]
    small = program(LAYERS + optimizer)
    large = program(times(2) + optimizer, 8 * MB, 0, gate=Gate(baseline=small, max_regression=9))
    comparison = compare(small, large)

    assert (comparison.outcome, comparison.speedup, comparison.work.ratio) == ("not_comparable", None, 2)
    assert "--items-per-step 1 2" in comparison.summary
    assert comparison.summary in large.gate.failures[0]
    assert compare(without_new_fields(small), large).outcome == "not_comparable"
    assert compare(small, large, items_per_step=(1, 2)).speedup.expected == pytest.approx(2 * 13 / 17, rel=0.01)


def test_grids_alone_show_a_larger_batch(program):
    assert "8\N{MULTIPLICATION SIGN} the work" in compare(program(up=0, down=0), program(times(8), 0, 0)).summary


def test_a_larger_batch_shows_though_it_replaced_every_kernel(program, usual):
    assert compare(usual, program([("large tiles", 1400, 9)], 16 * MB)).work.status == "different"


def test_a_graph_of_several_iterations_is_matched(simulated):
    eager = Workload(steps=40, nvtx=False, batch_bytes=8)
    graph = replace(eager, steps=10, layers=16, graph=True, graph_nodes=False)
    work = compare(simulated(eager), simulated(graph)).work
    assert (work.status, work.ratio) == ("matched", pytest.approx(4, rel=0.2))


def test_runs_with_no_loop_are_compared_unless_their_work_differs(program):
    single = program(steps=1)
    assert compare(single, program([("fused", 200, 800)], steps=1)).speedup.expected == pytest.approx(1.2, rel=0.01)
    assert compare(single, program(times(2), 8 * MB, 8 * MB, steps=1)).work.status == "different"
    assert "share no work" in compare(single, program([("other", 9, 9)], 0, 0, steps=1)).summary


def test_a_loop_that_was_batched_away_is_compared_whole(program, usual):
    comparison = compare(usual, program([("batched", 8000, 9)], 160 * MB, 160 * MB, steps=1))
    assert (comparison.basis, comparison.speedup.expected) == ("window", pytest.approx(1.2, rel=0.01))


def test_a_graph_that_hides_the_kernels_holds_the_same_work(simulated):
    eager = Workload(kernel_ns=5000)
    comparison = compare(simulated(eager), simulated(replace(eager, graph=True, graph_nodes=False)))
    assert (comparison.work.status, comparison.outcome) == ("same", "faster")


def test_renumbered_kernels_are_paired_and_noise_is_hidden(program):
    before = program([("triton_poi_fused_add_0", 100, 9), ("triton_red_fused_sum_1", 300, 9), ("steady", 200, 9)])
    after = program([("triton_poi_fused_add_4", 100, 9), ("triton_red_fused_sum_7", 100, 9), ("steady", 201, 9)])
    comparison = compare(before, after)

    assert {change.name: change.is_noise for change in comparison.kernels} == {
        "triton_red_fused_sum_*": False,
        "triton_poi_fused_add_*": True,
        "steady": True,
    }
    assert [change.name for change in comparison.causes if not change.is_noise] == ["compute"]
    assert all("steady" not in text for text in (comparison.to_markdown(), comparison.to_html()))


def differences(before, after):
    return {row.name: (row.before, row.after) for row in compare(before, after).differences}


def test_what_differs_is_listed(program, simulated):
    assert differences(program([("ampere_sgemm_nn", 99, 9)]), program([("gemm_bf16", 50, 9)], up=MB)) == {
        "Main precision": ("FP32", "BF16"),
        "Uploaded in a step": ("4 MB", "1 MB"),
    }
    before, after = simulated(Workload(pinned=False)), simulated(Workload())
    before = replace(before, capture=replace(before.capture, worker_processes=2))
    after = replace(
        after, capture=replace(after.capture, worker_processes=8), devices=(replace(after.devices[0], name="H100"),)
    )
    assert differences(before, after) == {
        "GPU": ("Simulated A100-SXM4-40GB", "H100"),
        "Host memory of copies": ("pageable", "pinned"),
        "Worker processes": ("2", "8"),
    }


def test_profiler_options_come_by_allow_list(tmp_path):
    runs = []
    for traced in ("NvtxEvents", "OSRuntime"):
        path = tmp_path / f"{traced}.sqlite"
        path.write_bytes(sample("healthy").read_bytes())
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS META_DATA_CAPTURE (name TEXT, value TEXT)")
            rows = [("CAPTURE_EVENT_TYPE", traced), ("CAPTURE_EVENT_TYPE", "SECRET")]
            database.executemany("INSERT INTO META_DATA_CAPTURE VALUES (?, ?)", rows)
        runs.append(diagnose(path))

    assert runs[0].capture.profiler_options == ("--trace=nvtx",)
    assert differences(*runs) == {
        "Profiler option --trace=nvtx": ("on", "off"),
        "Profiler option --trace=osrt": ("off", "on"),
    }
    assert differences(without_new_fields(runs[0]), runs[1]) == {}


def change_of(comparison, finding_id):
    return next(change for change in comparison.findings if change.id == finding_id)


def test_a_finding_that_slipped_under_its_threshold_is_not_resolved(program):
    before, after = program([("work", 9000, 900)], MB, 0), program([("work", 9000, 900)], 85 * MB // 100, 0)
    comparison = compare(before, after)
    change = change_of(comparison, "h2d-transfer")
    assert (change.status, change.trend, change.after_ns) == ("remaining", "unchanged", None)
    assert "now under the threshold" in comparison.to_markdown()
    assert change_of(compare(before, without_new_fields(after)), "h2d-transfer").status == "not_checkable"
    assert "newly reported, but no larger" in compare(after, before).to_markdown()


def test_a_finding_that_lost_most_of_its_cost_says_so(simulated):
    comparison = compare(simulated(Workload(load_ns=300 * MS)), simulated(Workload(load_ns=30 * MS)))
    change = change_of(comparison, "cpu-contention")
    assert (change.status, change.trend, change.later_title) == ("remaining", "mostly_gone", "Speed up data loading")
    assert "data-stall" not in {own.id for own in comparison.findings}
    assert f"mostly fixed: {change.removed_share:.0%} of its cost has gone" in comparison.to_markdown()


def test_a_finding_whose_advice_moved_on_shows_both(simulated):
    pageable = Workload(batch_bytes=200 * MB, pinned=False)
    comparison = compare(simulated(pageable), simulated(replace(pageable, pinned=True)))
    assert "Pin and overlap the uploads (now: Overlap the uploads" in comparison.to_markdown()
