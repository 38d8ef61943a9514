"""Memory records of both profilers, and what follows from them."""

import json

import pytest

from builders import add_table, finding, ns
from nsys_diagnose import diagnose
from sample_traces.simulator.kineto import event
from sample_traces.simulator.recording import PID

MB, GEMM = 10**6, "ampere_bf16_s16816gemm_bf16_128x128_tn"
COLUMNS = "start globalPid deviceId address bytes memKind memoryOperationType correlationId"


def pytorch_trace(path, leak_bytes=0, capacity=1000 * MB, frees=False):
    """100 MB persist. A step's product adds 50 MB and its activation 20 MB, and both are freed."""
    events, held = [], 100 * MB

    def change(time_ns, address, size_bytes):
        nonlocal held
        held += size_bytes
        args = {"Device Type": 1, "Device Id": 0, "Addr": address, "Bytes": size_bytes}
        totals = {"Total Allocated": held, "Total Reserved": 200 * MB}
        events.append(event("cpu_instant_event", "[memory]", time_ns, time_ns, **args, **totals) | {"ph": "i"})

    for step in range(12):
        start = (step + 1) * 10**6
        events.append(event("user_annotation", f"ProfilerStep#{step}", start, start + 990_000))
        for place, (name, size_bytes) in enumerate((("aten::mm", 50 * MB), ("aten::relu", 20 * MB))):
            at, correlation = start + 1000 + place * 400_000, 2 * step + place + 1
            events += [
                event("cpu_op", name, at, at + 30_000),
                event("cpu_op", "aten::empty", at + 1000, at + 3000),
                event("cuda_runtime", "cudaLaunchKernel", at + 10_000, at + 15_000, correlation=correlation),
                event(
                    "kernel",
                    (GEMM, "relu")[place],
                    at + 20_000,
                    at + 400_000,
                    device=0,
                    stream=7,
                    correlation=correlation,
                ),
            ]
            change(at + 2000, place + 1, size_bytes)
        change(start + 500_000, 1, -50 * MB)
        change(start + 501_000, 2, -20 * MB)
        if leak_bytes:
            change(start + 502_000, 10 + step, leak_bytes)
        if frees:
            events.append(event("cuda_runtime", "cudaFree", start + 810_000, start + 980_000, correlation=100 + step))
    gpu = {"id": 0, "name": "NVIDIA A100-SXM4-40GB", "totalGlobalMem": capacity, "numSms": 108, "computeMajor": 8}
    host_memory = event("cpu_instant_event", "[memory]", 10, 10, **{"Device Type": 0, "Total Reserved": 10**12})
    path.write_text(json.dumps({"deviceProperties": [gpu], "traceEvents": [*events, host_memory | {"ph": "i"}]}))
    return path


def test_the_peak_is_split_into_what_persists_and_what_each_operator_adds(tmp_path):
    diagnosis = diagnose(pytorch_trace(tmp_path / "trace.json"))
    memory = diagnosis.devices[0].memory

    assert (memory.capacity_bytes, memory.peak_reserved_bytes, memory.peak_allocated_bytes) == (
        1000 * MB,
        200 * MB,
        170 * MB,
    )
    assert (memory.persistent_bytes, memory.step_bytes, memory.growth_bytes_per_step) == (100 * MB, 70 * MB, 0)
    assert [(own.operator, own.size_bytes) for own in memory.holders] == [
        ("aten::mm", 50 * MB),
        ("aten::relu", 20 * MB),
    ]
    assert max(level.allocated_bytes for level in memory.series) == 170 * MB
    assert type(diagnosis).from_json(diagnosis.to_json()).devices == diagnosis.devices


def test_a_leak_is_given_for_a_step(tmp_path):
    assert diagnose(pytorch_trace(tmp_path / "trace.json", MB)).devices[0].memory.growth_bytes_per_step == MB


def test_a_batch_fits_up_to_the_capacity(tmp_path):
    path = pytorch_trace(tmp_path / "trace.json")
    assert [diagnose(path, what_if=f"batch={n}").what_if.fits for n in (1, 2)] == [True, True]
    tight = pytorch_trace(tmp_path / "tight.json", capacity=250 * MB)
    answer = diagnose(tight, what_if="batch=2").what_if
    assert answer.fits is False
    assert "264 MB" in answer.notes[0]  # 100 and twice 70, with a tenth for the cache


@pytest.mark.parametrize(("capacity", "name"), [(210 * MB, "memory-pressure"), (1000 * MB, "allocation")])
def test_frees_are_pressure_only_when_the_memory_is_full(tmp_path, capacity, name):
    diagnosis = diagnose(pytorch_trace(tmp_path / "trace.json", capacity=capacity, frees=True))
    assert {own.id for own in diagnosis.findings if own.cause == "allocation"} == {name}
    assert ("empty_cache" in str(finding(diagnosis, name).actions)) == (name == "allocation")


@pytest.mark.parametrize(("first_ns", "is_complete"), [(0, True), (ns(50), False)])
def test_an_export_counts_device_memory_that_it_saw_allocated(trace, first_ns, is_complete):
    trace.kernel(0, 10, 900)
    rows = [(1, 30, 2, 0), (2, 500, 1, 0), (3, 700, 4, 0), (9, 80, 2, 1), (4, 20, 2, 0), (1, 30, 2, 1), (5, 25, 2, 0)]
    rows = [(first_ns + 1000 * row, PID << 24, 0, *own, 0) for row, own in enumerate(rows)]
    add_table(path := trace.write(), "CUDA_GPU_MEMORY_USAGE_EVENTS", COLUMNS, rows)
    memory = diagnose(path).devices[0].memory
    assert (memory.peak_reserved_bytes, memory.peak_allocated_bytes, memory.is_complete) == (750, None, is_complete)
