"""Findings and the table of lines name the user's own code."""

import json

import pytest

from builders import add_table, finding, ns
from nsys_diagnose import Diagnosis, diagnose
from sample_traces.simulator.recording import PID, global_tid

STEP_US = 1000


def loop(trace, kernels=("first", "second")):
    """Kernels of 600 and 200 us, and 185 us of idle time after a sync."""
    for start in range(0, 40 * STEP_US, STEP_US):
        trace.kernel(start, start + 10, start + 610, kernels[0])
        trace.kernel(start + 20, start + 611, start + 811, kernels[1])
        trace.sync(start + 30, start + 815)


def shares(diagnosis):
    window_ns = diagnosis.devices[0].window_ns
    return {
        (line.place.file, line.place.line, line.place.function): pytest.approx(
            (line.gpu_ns / window_ns, line.idle_ns / window_ns), abs=0.015
        )
        for line in diagnosis.lines
    }


def with_directives(trace):
    loop(trace)
    file, function = trace.out.intern("/home/someone/src/heat.f90"), trace.out.intern("solve")
    rows = [
        (ns(start + begins), ns(start + ends), global_tid(PID, PID), function, file, line)
        for start in range(0, 40 * STEP_US, STEP_US)
        for begins, ends, line in ((-1, 8, 84), (19, 820, 97))
    ]
    add_table(
        path := trace.write(), "CUPTI_ACTIVITY_KIND_OPENACC_OTHER", "start end globalTid funcName srcFile lineNo", rows
    )
    return path


def test_openacc_records_give_each_line_its_gpu_time_and_its_idle_time(trace):
    diagnosis = diagnose(with_directives(trace))

    assert shares(diagnosis) == {("heat.f90", 84, "solve"): (0.6, 0.005), ("heat.f90", 97, "solve"): (0.2, 0.195)}
    assert finding(diagnosis, "blocking-sync").places[0].place.line == 97
    assert finding(diagnosis, "dominant-kernel").places[0].place.line == 84
    for text in (diagnosis.to_html(), diagnosis.to_markdown()):
        assert "heat.f90:97, solve" in text
        assert "someone" not in text
    assert Diagnosis.from_json(diagnosis.to_json()).lines == diagnosis.lines


def test_redaction_withholds_files_and_functions(trace):
    diagnosis = diagnose(with_directives(trace), redact=True)
    assert len(diagnosis.lines) == 2
    assert not [name for name in ("heat", "solve") if name in diagnosis.to_json()]


@pytest.mark.parametrize("kernel", ["relax_57_gpu", "nvkernel_relax_F1L57_2", "__omp_offloading_fd02_1a2b_relax_l57"])
def test_a_compiler_s_name_for_a_kernel_gives_its_line(trace, kernel):
    loop(trace, (kernel, "other"))
    place = trace.diagnose().lines[0].place
    assert (place.function, place.line, place.origin) == ("relax", 57, "kernel_name")


def test_with_no_stacks_the_range_stands_in_and_the_next_capture_asks_for_them(trace):
    loop(trace)
    for start in range(0, 40 * STEP_US, STEP_US):
        trace.range("check", start + 28, start + 900)
    diagnosis = trace.diagnose()
    place = finding(diagnosis, "blocking-sync").places[0].place

    assert (place.function, place.origin) == ("check", "range")
    assert "--cudabacktrace=all:1000" in diagnosis.capture.command
    assert "Lines that cost most" not in diagnosis.to_html()


@pytest.mark.parametrize(
    ("outer", "place"),
    [("train.py(12): step", ("train.py", 12, "step")), ("vllm/worker.py(3): run", (None, None, "Attention"))],
)
def test_a_library_s_frames_are_skipped(tmp_path, outer, place):
    events = []
    for number, start in enumerate(range(1000, 20_000, 1000), 1):
        host = {"ph": "X", "pid": 7, "tid": 7}
        frames = (
            outer,
            "nn.Module: Attention_3",
            "transformers/models/llama.py(40): forward",
            "torch/nn/functional.py(9): linear",
        )
        events += [
            {**host, "cat": "python_function", "name": name, "ts": start + depth, "dur": 50 - 2 * depth}
            for depth, name in enumerate(frames)
        ]
        args = {"correlation": number, "device": 0, "stream": 7}
        events.append(
            {**host, "cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": start + 10, "dur": 5, "args": args}
        )
        events.append({**host, "pid": 0, "cat": "kernel", "name": "work", "ts": start + 20, "dur": 995, "args": args})
    (path := tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))

    found = diagnose(path).lines[0].place
    assert (found.file, found.line, found.function) == place


def sampled(trace, time_us, *symbols):
    number = round(time_us)
    trace.out.add("COMPOSITE_EVENTS", id=number, start=ns(time_us), globalTid=global_tid(PID, PID))
    for depth, (symbol, module) in enumerate(symbols):
        names = {"symbol": trace.out.intern(symbol), "module": trace.out.intern(module)}
        trace.out.add("SAMPLING_CALLCHAINS", id=number, stackDepth=depth, **names)


def test_samples_with_no_backtrace_do_not_dilute_a_place(trace):
    """As nsys does by default, every fourth has one."""
    trace.kernel(0, 10, 100)
    trace.kernel(100_000, 100_010, 100_100)
    for number, time_us in enumerate(range(200, 100_000, 100)):
        sampled(trace, time_us, ("memcpy", "/usr/lib/libc.so.6"), *[("pack", "/opt/solver")] * (number % 4 == 0))
    found = finding(trace.diagnose(), "host-code")
    assert [(own.place.function, own.share) for own in found.places] == [("pack", 1)]
    assert [(own.function, own.share) for own in found.frames] == [("pack", 1)]


def test_a_kernel_s_launch_stub_is_not_its_caller(trace):
    for at in range(0, 20_000, 200):
        trace.call("cudaLaunchKernel", at, at + 150)
        trace.out.kernel(
            "solve(float *)", ns(at + 151), ns(at + 160), trace.out.place(trace.last_call["correlationId"])
        )
        for time_us in range(at, at + 200, 50):
            sampled(trace, time_us, ("solve(float*)", "/opt/solver"), ("main", "/opt/solver"))
    assert {own.place.function for own in trace.diagnose().lines} == {"main"}
