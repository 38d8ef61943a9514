"""The commands that we print must work a second time, and lose nothing that this capture had."""

import re
import shlex

import pytest

from builders import add_table, codes, ns
from conftest import ROOT
from nsys_diagnose import diagnose
from sample_traces.simulator import device_faults
from sample_traces.simulator.program import simulate
from sample_traces.simulator.workload import Workload

CUDA = ("CAPTURE_EVENT_TYPE", "Cuda")
ONE, OTHER = "06b23ef7-0fe0-4bba-91b5-13fd260d5fe9", "6040a52f-4cd4-4b36-93e4-d3fd260d5fe9"


def capture_of(trace, *settings):
    trace.kernel(0, 10, 100)
    trace.kernel(5000, 5010, 5100)
    path = trace.write()
    if settings:
        add_table(path, "META_DATA_CAPTURE", "name value", settings)
    return diagnose(path).capture


def options(capture):
    words = [word.split("=") for word in shlex.split(capture.command.splitlines()[0]) if word.startswith("--")]
    assert len(words) == len(dict(words))  # nsys refuses a flag that is given twice
    return dict(words)


def test_every_whole_command_in_the_docs_and_messages_overwrites():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "analyzer").rglob("*.py")]
    text = "\n".join(page.read_text().replace("\\\n", "") for page in pages)
    commands = re.findall(r"nsys profile [^\n`]* -o .*|nsys export --type[ =]sqlite.*", text)
    assert len(commands) >= 4
    assert [line for line in commands if not re.search(r"--force-overwrite=true|_OVERWRITE", line)] == []


def test_the_next_capture_keeps_the_options_that_the_export_lists(trace):
    capture = capture_of(
        trace,
        CUDA,
        ("CAPTURE_EVENT_TYPE", "CuBLAS"),
        ("PROCESS_0:CUDA_GRAPH_TRACE_OPTIONS:MODE", "Node"),
        ("PROCESS_0:COLLECT_UVM_CPU_PAGE_FAULTS", "true"),
        ("GPU_METRICS_OPTIONS:GPU_0:ID", "0"),
        ("GPU_METRICS_OPTIONS:SAMPLING_FREQUENCY", "20000"),
        ("CUDA_BACKTRACE_OPTIONS:COLLECT_MEMORY_BACKTRACES", "true"),
        ("CUDA_BACKTRACE_OPTIONS:COLLECT_SYNCHRONOIZATION_BACKTRACES", "true"),
        ("CUDA_FLUSH_PERIOD", "100000000; rm x"),
    )
    assert options(capture) == {
        "--trace": "cuda,nvtx,osrt,cublas",
        "--cuda-graph-trace": "node",
        "--cuda-um-cpu-page-faults": "true",
        "--gpu-metrics-devices": "all",
        "--gpu-metrics-frequency": "20000",
        "--cudabacktrace": "memory,sync",
        "--sample": "process-tree",
        "--capture-range": "cudaProfilerApi",
        "--capture-range-end": "stop",
        "--force-overwrite": "true",
        "--export": "sqlite",
    }
    (caution,) = capture.cautions  # only for what is new to the user
    assert "records nothing unless" in caution


def test_it_keeps_those_that_only_the_records_show(tmp_path):
    job = device_faults.changing_clock(1)
    job.out.call("cuProfilerStart", 1, 2, 0)
    job.out.call("cudaGraphLaunch", ns(0), ns(5), 0)
    job.out.rows["NVTX_EVENTS"].clear()
    capture = diagnose(job.out.write(tmp_path / "t.sqlite")).capture
    assert {"--gpu-metrics-devices", "--cuda-graph-trace", "--capture-range"} <= set(options(capture))


@pytest.mark.parametrize("by_nsys", [True, False])
def test_operator_shapes_are_asked_for_again_unless_the_program_records_them(trace, by_nsys):
    trace.range("aten::mm, op_id = 1, sizes = [[128, 64], [64, 128]]", -1, 8)
    if by_nsys:
        trace.named("PROFILER_OVERHEAD", "PyTorch autograd_nvtx initialization", -900, -800)
    assert options(capture_of(trace)).get("--pytorch") == ("autograd-shapes-nvtx" if by_nsys else None)


def test_python_samples_get_the_export_that_keeps_them(trace):
    command = capture_of(trace, CUDA, ("PYTHON_BACKTRACE_SAMPLING_OPTIONS:COLLECT_SAMPLES", "true")).command
    profile, export = command.splitlines()
    assert "--python-sampling=true" in profile and "--export" not in profile
    assert export == "nsys export --type sqlite --force-overwrite=true --include-json=true next.nsys-rep"


def test_a_flag_that_can_crash_the_program_is_named_with_its_risk_and_not_added(trace):
    trace.call("cudaMalloc", 0, 10)
    capture = diagnose(trace.write()).capture
    assert "--trace-fork-before-exec" not in options(capture)
    assert "--trace-fork-before-exec=true, which can crash" in capture.notes[0].value


@pytest.mark.parametrize(("major", "asked"), [(8, True), (7, False)])
def test_gpu_metrics_come_with_a_caution_and_only_where_the_gpu_has_them(tmp_path, major, asked):
    job = device_faults.changing_clock(1)
    job.out.rows["GPU_METRICS"].clear()
    job.out.rows["TARGET_INFO_GPU"][0]["computeMajor"] = major
    diagnosis = diagnose(job.out.write(tmp_path / "t.sqlite"))
    assert ("--gpu-metrics-devices" in diagnosis.to_json()) == asked
    assert [("refuses to start" in text) for text in (diagnosis.to_html(), diagnosis.to_markdown())] == [asked] * 2


def test_ranks_do_not_overwrite_each_other(tmp_path):
    recordings = simulate(Workload(ranks=2, nvtx=False, steps=6, layers=1), file_per_rank=True).recordings
    capture = diagnose(*(own.write(tmp_path / f"rank{rank}.sqlite") for rank, own in enumerate(recordings))).capture
    assert " -o next_rank%q{RANK} " in capture.command
    assert "Replace `RANK`" in capture.cautions[-1]


@pytest.mark.parametrize(("beside", "stale"), [(f"${OTHER}", True), (f"${ONE}", False), ("no id", False)])
def test_an_export_that_is_older_than_its_report_is_pointed_out(trace, beside, stale):
    trace.kernel(0, 10, 100)
    add_table(trace.write(), "META_DATA_CAPTURE", "name value", [("PROFILING_SESSION_UUID", ONE)])
    trace.path.with_suffix(".nsys-rep").write_text(f"NVIDIA Tegra Profiler Report 1.\n{beside}\n")
    assert ("stale_export" in codes(diagnose(trace.path))) == stale


def test_graph_nodes_are_kept_where_the_listed_options_do_not_name_them(trace):
    trace.call("cudaGraphLaunch", -20, -10)
    assert options(capture_of(trace, CUDA))["--cuda-graph-trace"] == "node"


def test_the_markdown_says_what_the_next_capture_is_for(trace):
    trace.kernel(0, 10, 100)
    assert "- No NVTX: Ranges around the step" in trace.diagnose().to_markdown()


@pytest.mark.parametrize(
    ("text", "is_refused"),
    [
        ("Collection of CPU IP samples, backtraces, and scheduling data disabled.", True),
        ("Unable to collect CPU kernel IP/backtrace samples. perf event paranoid level is 2.", False),
    ],
)
def test_a_system_that_refused_samples_is_to_be_set_up_first(trace, text, is_refused):
    trace.kernel(0, 10, 100)
    trace.kernel(5000, 5010, 5100)
    add_table(path := trace.write(), "DIAGNOSTIC_EVENT", "globalPid text", [(0, text)])
    assert any("perf_event_paranoid" in own for own in diagnose(path).capture.cautions) == is_refused
