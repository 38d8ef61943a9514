"""What findings say, and that the committed samples show what their names promise."""

import json
from dataclasses import replace

import pytest

from builders import facts, finding, ns, numbers
from conftest import diagnosed
from nsys_diagnose import diagnose
from sample_traces.simulator.program import simulate
from sample_traces.simulator.recording import H2D, PID, Shape, global_tid
from sample_traces.simulator.scenarios import SAMPLES
from sample_traces.simulator.workload import MS, Machine, Workload

VERDICTS = ["data_stall", "launch_overhead", "sync", "h2d_transfer", "gpu_bound"]


@pytest.mark.parametrize(("name", "verdict"), list(zip(SAMPLES, VERDICTS, strict=True)))
def test_samples_are_current_labelled_and_diagnosed(name, verdict, tmp_path):
    committed = diagnosed(name)
    fresh = diagnose(simulate(SAMPLES[name]).recording.write(tmp_path / "fresh.sqlite"))

    assert committed.verdict.bottleneck == verdict
    assert committed.devices[0].name.startswith("Simulated")
    assert committed.devices == fresh.devices, "run: python -m sample_traces"


def test_every_rule_ends_one_way(stalled):
    ids = [check.id for check in stalled.checks]
    assert len(set(ids)) == len(ids)
    assert {check.id for check in stalled.checks if check.status == "found"} == {found.id for found in stalled.findings}


def test_a_data_stall_counts_the_workers_that_would_close_it():
    found = diagnosed("data-stall").findings[0]
    worst = found.instances[0]

    # Two workers take 90 ms a batch and the GPU 12.3 ms, so 90 / 12.3 rounds up to 8.
    assert (numbers(found)["workers_needed"], numbers(found)["workers_seen"]) == (8, 2)
    assert "`num_workers`" in found.actions[0]
    assert (worst.tid, worst.host_call, worst.nvtx_path[-1]) == (PID, "poll", "data loading")


def test_too_few_cores_are_pointed_out(simulated):
    found = simulated(Workload(workers=2, load_ns=90 * MS, machine=Machine(cores=4))).findings[0]
    assert (found.id, "more CPU cores" in found.actions[0]) == ("cpu-contention", True)


def test_a_sync_is_named_by_its_site():
    found = diagnosed("sync-every-step").findings[0]
    (site,) = found.facts
    assert site.label == "readback of 4 B (cudaMemcpyAsync) in “metrics”"
    assert site.value.startswith("holds the thread once a step, on average for 11.")


def test_a_harmless_sync_is_cleared_with_the_reason(simulated):
    check = next(
        check for check in simulated(Workload(item_sync=True, kernel_ns=2 * MS)).checks if check.id == "blocking-sync"
    )
    assert check.status == "clear"
    assert "overlap the GPU's work" in check.reason


def test_launch_advice_has_numbers():
    found = facts(diagnosed("launch-bound-decode").findings[0])
    assert found["Kernels"] == "74 a step"
    assert "74 (" in found["Capturable launch sequences"]


@pytest.mark.parametrize(
    ("changes", "title"),
    [
        ({"pinned": False}, "Pin and overlap the uploads"),
        ({}, "Overlap the uploads with compute"),
        ({"batch_bytes": 2_000_000_000}, "Upload fewer bytes"),
    ],
)
def test_transfer_advice_fits_what_is_left_to_do(simulated, changes, title):
    assert simulated(replace(Workload(batch_bytes=120_000_000), **changes)).findings[0].title == title


def test_a_slow_link_is_pointed_out(simulated):
    found = simulated(Workload(batch_bytes=50_000_000, machine=Machine(pinned_bytes_per_ns=6))).findings[0]
    assert numbers(found)["bytes_per_s"] == pytest.approx(6e9, rel=0.01)
    assert "The link" in facts(found)


def test_many_tiny_copies_are_told_to_merge(trace):
    for start in range(0, 1000, 10):
        trace.copy(H2D, 64, (start, start + 2), (start + 4, start + 10))
    assert finding(trace.diagnose(), "h2d-transfer").title == "Merge the many small uploads"


@pytest.mark.parametrize(("kernel", "words"), [("loop_add_fusion", "jax.jit"), ("saxpy(float *)", "cudaGraphLaunch")])
def test_advice_is_in_the_framework_s_terms(trace, kernel, words):
    for start in range(0, 500, 50):
        trace.kernel(start, start + 10, start + 15, kernel)
    assert words in trace.diagnose().findings[0].actions[0]


@pytest.fixture
def gap(trace):
    trace.kernel(0, 10, 110)
    trace.kernel(20_100, 20_110, 20_210)
    return trace


def test_cpu_samples_name_the_user_s_function_inside_the_gap(gap):
    out = gap.out
    for number in range(20):
        stack = [
            ("memcpy", "/lib/libc.so.6"),
            ("mesh::refine(int)" if number < 10 else "after_the_gap()", "/opt/x/solver"),
        ]
        time_us = 1000 * (number + 1) + 50_000 * (number >= 10)
        out.add("COMPOSITE_EVENTS", id=number, start=ns(time_us), globalTid=global_tid(PID, PID), cpuCycles=1)
        for depth, (symbol, module) in enumerate(stack):
            out.add(
                "SAMPLING_CALLCHAINS", id=number, symbol=out.intern(symbol), module=out.intern(module), stackDepth=depth
            )
    (frame,) = gap.diagnose().findings[0].frames
    assert (frame.function, frame.place, frame.share) == ("mesh::refine", "solver", 1)


def test_python_samples_name_the_user_s_line(gap):
    out = gap.out
    stack = [("dumps", "/usr/lib/python3.11/json/__init__.py", 231), ("log_step", "/home/someone/job/train.py", 88)]
    frames = [{"Function": out.intern(name), "File": out.intern(file), "Line": line} for name, file, line in stack]
    payload = json.dumps({"Python Periodic Sampling": {"Frames": frames}})
    for time_us in range(1000, 20_000, 1000):
        out.add("NVTX_EVENTS", start=ns(time_us), eventType=34, globalTid=global_tid(PID, PID), jsonText=payload)
    (frame,) = gap.diagnose().findings[0].frames
    assert (frame.function, frame.place, frame.source) == ("log_step", "train.py:88", "Python samples (only 19)")


def test_call_chains_name_the_caller_of_an_allocation(gap):
    out = gap.out
    gap.call("cudaMalloc", 200, 20_000)
    gap.last_call["callchainId"] = 1
    for depth, (symbol, module) in enumerate([("cudaMalloc", "libcudart.so.12"), ("Grid::resize()", "solver")]):
        out.add("CUDA_CALLCHAINS", id=1, symbol=out.intern(symbol), module=out.intern(module), stackDepth=depth)
    assert gap.diagnose().findings[0].frames[0].function == "Grid::resize"


def test_a_poor_capture_gets_the_command_that_would_mend_it(gap):
    diagnosis = gap.diagnose()
    assert [note.label for note in diagnosis.capture.notes] == ["Too short", "No NVTX", "No OS trace", "No CPU samples"]
    assert diagnosis.capture.command == (
        "nsys profile --trace=cuda,nvtx,osrt --capture-range=cudaProfilerApi --capture-range-end=stop "
        "--sample=process-tree --force-overwrite=true --export=sqlite -o next APP ARGS"
    )
    assert diagnosis.checks[0].status == "not_checkable"


def test_a_graph_is_told_to_need_fixed_shapes_first(trace):
    for number in range(400):
        shape = Shape(blocks=32 + number // 100 * (number % 10 == 3))
        trace.kernel(20 * number, 20 * number + 8, 20 * number + 10, f"layer{number % 10}", shape=shape)
    assert facts(trace.diagnose(window="auto").findings[0])["Shapes change"].startswith("the last step has 1 launch")
