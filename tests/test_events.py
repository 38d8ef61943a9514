"""Every event outside the page: the Perfetto file and the frames."""

import base64
import gzip
import json
import re
from collections import defaultdict

import polars as pl
import pytest

from builders import add_table, ns
from conftest import sample
from nsys_diagnose import Diagnosis, InputError, OutputError, diagnose
from sample_traces.simulator import recording
from sample_traces.simulator.recording import PID, global_tid


def perfetto(diagnosis, folder):
    """The slices of each track, by its name."""
    diagnosis.write_perfetto(folder / "events.json")
    events = json.loads((folder / "events.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append(event)
    return tracks


def test_perfetto_gets_every_operation_with_its_launch_and_tracks_for_the_diagnosis(stalled, tmp_path):
    tracks, launches = perfetto(stalled, tmp_path), stalled.launches_frame()
    ops = [event for name, events in tracks.items() if name.startswith("Stream") for event in events]
    calls = {event["bind_id"]: event for events in tracks.values() for event in events if event.get("flow_out")}

    assert sorted(
        (round(op["ts"] * 1000), op["name"], round(calls[op["bind_id"]]["ts"] * 1000)) for op in ops
    ) == sorted(launches.select("start_ns", "short_name", "launch_start_ns").rows())
    assert [event["name"] for event in tracks["Steps"]] == [f"step {step}" for step in stalled.steps_frame()["step"]]
    device = stalled.devices[0]
    stalls_us = sum(event["dur"] for event in tracks["GPU time by cause"] if event["name"] == "data stall")
    ledgers = (device.before_ns, device.ledger_ns, device.after_ns)
    assert stalls_us * 1000 == pytest.approx(sum(ledger["data_stall"] for ledger in ledgers))
    path_us = sum(event["dur"] for event in tracks["Critical path"])
    assert path_us * 1000 == pytest.approx(device.window_ns, rel=0.05)


@pytest.mark.parametrize("chunk_events", [1, 2, 100])
def test_events_that_partly_overlap_get_tracks_of_their_own(trace, tmp_path, monkeypatch, chunk_events):
    monkeypatch.setattr("nsys_diagnose.report.perfetto.CHUNK_EVENTS", chunk_events)
    for start in (10, 100, 190, 280):
        trace.kernel(start - 10, start, start + 100, f"at {start}")
    for name, start, end in (("outer", 0, 300), ("inner", 10, 100), ("crossing", 50, 150), ("late", 60, 120)):
        trace.range(name, start, end)
    names = {name: [event["name"] for event in events] for name, events in perfetto(trace.diagnose(), tmp_path).items()}

    assert names["Stream 7"] == ["at 10"]
    assert names["Stream 7 (overlapping, 1)"] == ["at 100", "at 280"]
    assert names["Stream 7 (overlapping, 2)"] == ["at 190"]
    assert names[f"Thread {PID}: NVTX ranges"] == ["outer", "inner"]
    assert names[f"Thread {PID}: NVTX ranges (overlapping, 2)"] == ["late"]


def test_the_command_gzips_by_name_and_never_writes_over_a_profile(command, stalled, tmp_path):
    assert command(sample("data-stall"), "--perfetto", "events.json.gz").returncode == 0
    stalled.write_perfetto(tmp_path / "events.json")
    assert gzip.decompress((tmp_path / "events.json.gz").read_bytes()) == (tmp_path / "events.json").read_bytes()
    assert command(sample("data-stall"), "--perfetto", "events.json.gz").returncode == 0  # over its own earlier output

    (tmp_path / "other.sqlite").write_bytes(sample("healthy").read_bytes())
    with pytest.raises(OutputError, match="holds a profile"):
        stalled.write_perfetto(tmp_path / "other.sqlite")
    with pytest.raises(InputError, match="diagnose the trace itself"):
        Diagnosis.from_json(stalled.to_json()).write_perfetto(tmp_path / "none.json")
    with pytest.raises(InputError, match="not of the PyTorch profiler"):
        diagnose(tmp_path / "events.json")


def test_a_trace_with_no_gpu_work_gives_empty_frames_and_its_host_events(trace, tmp_path):
    trace.range("only", 0, 10)
    diagnosis = trace.diagnose()
    assert diagnosis.launches_frame().is_empty()
    assert diagnosis.segments_frame().is_empty()
    assert [event["name"] for event in perfetto(diagnosis, tmp_path)[f"Thread {PID}: NVTX ranges"]] == ["only"]


@pytest.mark.parametrize("redact", [False, True])
def test_redaction_reaches_the_timeline_the_perfetto_file_and_the_frames(trace, tmp_path, redact):
    for start in range(0, 5000, 1000):
        trace.range(f"SECRET range {start}", start, start + 900)
        trace.range("aten::SECRET, op_id = 1", start, start + 8)
        trace.kernel(start + 1, start + 10, start + 400, "SECRET_kernel")
    trace.named("PROFILER_OVERHEAD", "dlopen(SECRET.so)", 100, 200)
    name_id, path = trace.out.intern("SECRET thread"), trace.write()
    add_table(path, "ThreadNames", "nameId globalTid", [(name_id, global_tid(PID, PID))])
    diagnosis = diagnose(path, redact=redact)
    packed = re.search('id="timeline-description">([^<]+)', diagnosis.to_html())[1]
    outputs = (
        gzip.decompress(base64.b64decode(packed)).decode(),
        json.dumps(perfetto(diagnosis, tmp_path)),
        diagnosis.launches_frame().write_json(),
        diagnosis.gaps_frame().write_json(),
    )
    assert ["SECRET" in text for text in outputs] == [not redact] * 4


def test_a_launch_has_its_times_shape_and_ranges_and_a_gap_its_thread_and_range(trace):
    trace.range("forward", 0, 100)
    trace.range("attention", 0, 50)
    trace.kernel(1, 10, 100, "first")
    trace.copy(recording.H2D, 4096, (60, 65), (100, 120))
    trace.range("backward", 200, 2000)
    trace.kernel(1900, 1905, 1950, "on another thread", tid=PID + 1)
    trace.kernel(None, 2100, 2200, "no launch record", stream=8)
    diagnosis = trace.diagnose()
    launches = diagnosis.launches_frame()

    assert launches.select(
        "kind", "start_ns", "stream", "size_bytes", "launch_start_ns", "tid", "range_path"
    ).rows() == [
        ("kernel", ns(10), 7, None, ns(1), PID, ["forward", "attention"]),
        ("h2d", ns(100), 7, 4096, ns(60), PID, ["forward"]),
        ("kernel", ns(1905), 7, None, ns(1900), PID + 1, ["backward"]),
        ("kernel", ns(2100), 8, None, None, None, []),
    ]
    assert launches["grid"][0].to_list() == list(diagnosis.kernels[1].shapes[0].grid)
    assert launches["grid"][1] is None
    longest = diagnosis.gaps_frame().sort("duration_ns").row(-1, named=True)
    assert (longest["tid"], longest["range"], longest["next_operation"]) == (PID + 1, "backward", "on another thread")


def test_the_frames_agree_with_the_result(stalled):
    device, launches, segments = stalled.devices[0], stalled.launches_frame(), stalled.segments_frame()
    kernels = launches.filter("in_window", kind="kernel")

    assert (kernels.height, kernels["duration_ns"].sum()) == (device.kernel_count, device.kernel_time_ns)
    assert kernels["step"].unique().sort().to_list() == stalled.steps_frame()["step"].to_list()
    assert launches.filter(~pl.col("in_window"))["step"].count() == 0
    assert segments["kind"].to_list() == [segment.kind for segment in stalled.segments]
    assert segments.filter("judged")["data_stall_ns"].sum() >= device.ledger_ns["data_stall"] > 0
    worst = stalled.findings[0].instances[0]
    gap = stalled.gaps_frame().filter(start_ns=worst.start_ns).row(0, named=True)
    assert (gap["tid"], tuple(gap["range_path"])) == (worst.tid, worst.nvtx_path)


def test_operators_come_with_their_shapes_and_work(trace):
    trace.range("aten::mm, op_id = 1, sizes = [[64, 32], [32, 16]]", 0, 8)
    trace.kernel(1, 10, 100, "ampere_sgemm_128x64_nn")
    row = trace.diagnose().operators_frame().row(0, named=True)
    assert (row["name"], row["shapes"], row["flops"]) == ("aten::mm", [[64, 32], [32, 16]], 2 * 64 * 32 * 16)
