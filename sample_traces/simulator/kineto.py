"""Write a recording as the PyTorch profiler would: Trace Event JSON, one file for each process."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sample_traces.simulator import recording
from sample_traces.simulator.recording import PID, Recording

Event = dict[str, Any]
BASE_NS = 1_767_189_312_000_000_000
FIRST_US = 919_730_000_000  # after the base, as in real files
_MEMORY = {recording.PAGEABLE: "Pageable", recording.PINNED: "Pinned", recording.DEVICE: "Device"}
_DIRECTIONS = {recording.H2D: "HtoD", recording.D2H: "DtoH", recording.D2D: "DtoD"}


def event(category: str, name: str, start_ns: int, end_ns: int, pid: int = PID, tid: int = PID, **args: Any) -> Event:
    times = {"ts": FIRST_US + start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": args}


def _rows(out: Recording, table: str, pid: int) -> list[Any]:
    rows: list[Any] = out.rows.get(table, [])
    return [row for row in rows if (row.get("globalTid") or row["globalPid"]) >> 24 & 0xFFFFFF == pid]


def _on_gpu(category: str, name: str, row: Any, **args: Any) -> Event:
    place = {"device": row["deviceId"], "stream": row["streamId"], "correlation": row["correlationId"]}
    return event(category, name, row["start"], row["end"], row["deviceId"], row["streamId"], **place, **args)


def _device_events(out: Recording, pid: int, texts: dict[Any, Any]) -> Iterator[Event]:
    for row in _rows(out, recording.KERNEL, pid):
        launch = {part: [row[f"{part}{axis}"] for axis in "XYZ"] for part in ("grid", "block")}
        resources = {"registers per thread": row["registersPerThread"], "shared memory": row["dynamicSharedMemory"]}
        yield _on_gpu("kernel", texts[row["demangledName"]], row, **launch, **resources)
    for row in _rows(out, recording.MEMCPY, pid):
        name = f"Memcpy {_DIRECTIONS[row['copyKind']]} ({_MEMORY[row['srcKind']]} -> {_MEMORY[row['dstKind']]})"
        yield _on_gpu("gpu_memcpy", name, row, bytes=row["bytes"])
    for row in _rows(out, recording.MEMSET, pid):
        yield _on_gpu("gpu_memset", "Memset (Device)", row, bytes=row["bytes"])
    records = {row["eventId"]: row for row in _rows(out, recording.EVENT, pid)}
    for row in _rows(out, recording.SYNC, pid):
        if record := records.get(row.get("eventId")):
            awaited = {
                "wait_on_stream": record["streamId"],
                "wait_on_cuda_event_record_corr_id": record["correlationId"],
            }
            yield _on_gpu("cuda_sync", "Stream Wait Event", row, **awaited)
        else:
            yield _on_gpu("cuda_sync", "Stream Sync", row)


def _host_events(out: Recording, pid: int, texts: dict[Any, Any]) -> Iterator[Event]:
    def on_host(category: str, name: str, row: Any, **args: Any) -> Event:
        return event(category, name, row["start"], row["end"], pid, row["globalTid"] & 0xFFFFFF, **args)

    for row in _rows(out, recording.RUNTIME, pid):
        name = texts[row["nameId"]].removesuffix("_v7000")
        yield on_host("cuda_runtime", name, row, correlation=row["correlationId"])
    for row in _rows(out, "NVTX_EVENTS", pid):
        name, _, sizes = row["text"].partition(", sizes = ")
        if sizes:
            yield on_host("cpu_op", name.partition(",")[0], row, **{"Input Dims": json.loads(sizes)})
        elif row["eventType"] == recording.PUSH_POP:
            yield on_host("user_annotation", name, row)


def kineto_document(out: Recording, pid: int = PID, rank: int | None = None) -> dict[str, Any]:
    texts = {row["id"]: row["value"] for row in out.rows["StringIds"]}
    limits = {
        "maxThreadsPerMultiprocessor": 2048,
        "regsPerMultiprocessor": 65_536,
        "sharedMemPerMultiprocessor": 167_936,
    }
    gpus = [
        {"id": row["id"], "name": row["name"], "computeMajor": 8, "computeMinor": 0, "numSms": row["smCount"], **limits}
        for row in out.rows["TARGET_INFO_GPU"]
    ]
    return {
        "schemaVersion": 1,
        "deviceProperties": gpus,
        **({} if rank is None else {"distributedInfo": {"backend": "nccl", "rank": rank}}),
        "baseTimeNanoseconds": BASE_NS,
        "traceEvents": [*_host_events(out, pid, texts), *_device_events(out, pid, texts)],
        "traceName": "Simulated by nsys-diagnose's sample_traces",
    }


def write_kineto(out: Recording, path: Path, pid: int = PID, rank: int | None = None) -> Path:
    path.write_text(json.dumps(kineto_document(out, pid, rank)), encoding="utf-8")
    return path
