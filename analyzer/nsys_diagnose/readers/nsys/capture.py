"""What an export says of its capture as a whole: the options, the counts of events, the machine, and which it was."""

import os
import re
from pathlib import Path
from typing import Any

import polars as pl

from nsys_diagnose.core.units import MS
from nsys_diagnose.model.trace import CaptureInfo, EventCounts, Platform
from nsys_diagnose.readers import unpack
from nsys_diagnose.readers.events import MAX_TIME_NS, managed_memory_use
from nsys_diagnose.readers.formats import PACKED_ENDING, PACKED_ENDINGS
from nsys_diagnose.readers.nsys.export import PROCESS, SETTING, Export, unpack_ids
from nsys_diagnose.readers.tables import Tables

# Their table also holds the command line and the environment, so only our names for these options are passed on.
_OPTIONS = {
    ("CAPTURE_EVENT_TYPE", "NvtxEvents"): "--trace=nvtx",
    ("CAPTURE_EVENT_TYPE", "OSRuntime"): "--trace=osrt",
    ("CAPTURE_EVENT_TYPE", "CuBLAS"): "--trace=cublas",
    ("CAPTURE_EVENT_TYPE", "CuDNN"): "--trace=cudnn",
    ("CAPTURE_EVENT_TYPE", "OpenACC"): "--trace=openacc",
    ("CAPTURE_EVENT_TYPE", "OpenMP"): "--trace=openmp",
    ("CAPTURE_EVENT_TYPE", "NvDecode"): "--trace=nvvideo",
    ("MPI_TRACE_OPTIONS:COLLECT_MPI_TRACE", "true"): "--trace=mpi",
    ("UCX_OPTIONS:COLLECT_UCX_TRACE", "true"): "--trace=ucx",
    ("COLLECT_OPENSHMEM_TRACE", "true"): "--trace=oshmem",
    ("LINUX_PERF_OPTIONS:COLLECT_IP_BACKTRACE_SAMPLES", "true"): "--sample=process-tree",
    ("PYTHON_BACKTRACE_SAMPLING_OPTIONS:COLLECT_SAMPLES", "true"): "--python-sampling=true",
    ("CUDA_BACKTRACE_OPTIONS:COLLECT_KERNEL_BACKTRACES", "true"): "--cudabacktrace=kernel",
    ("CUDA_BACKTRACE_OPTIONS:COLLECT_MEMORY_BACKTRACES", "true"): "--cudabacktrace=memory",
    ("CUDA_BACKTRACE_OPTIONS:COLLECT_SYNCHRONOIZATION_BACKTRACES", "true"): "--cudabacktrace=sync",  # so spelled
    ("CUDA_BACKTRACE_OPTIONS:COLLECT_OTHER_BACKTRACES", "true"): "--cudabacktrace=other",
    ("CUDA_BACKTRACE_OPTIONS:COLLECT_PYTHON_BACKTRACES", "true"): "--python-backtrace=cuda",
    ("COLLECT_GPU_CTX_SW_TRACE", "true"): "--gpuctxsw=true",
    ("COLLECT_GPU_MEMORY_USAGE", "true"): "--cuda-memory-usage=true",
    ("COLLECT_UVM_CPU_PAGE_FAULTS", "true"): "--cuda-um-cpu-page-faults=true",
    ("COLLECT_UVM_GPU_PAGE_FAULTS", "true"): "--cuda-um-gpu-page-faults=true",
    ("CUDA_GRAPH_TRACE_OPTIONS:MODE", "Node"): "--cuda-graph-trace=node",
    ("TRACE_AFTER_FORK_BEFORE_EXEC", "true"): "--trace-fork-before-exec=true",
}
_DEFAULT_METRICS_HZ = 10_000
_SYSTEM_TABLES = ("TARGET_INFO_SYSTEM_ENV",)
_VERSION_TABLES = ("META_DATA_EXPORT", "EXPORT_META_DATA")
# The messages of Nsight Systems hold paths and names, so only numbers are taken from them.
_PRODUCED = r"^Number of CUPTI events produced:\s*([0-9]{1,15})\b"
_COLLECTED = r"^Number of CUDA events collected:\s*([0-9]{1,15})\b"
_NO_SAMPLING = (
    r"^(Unable to configure the collection|Collection) of (CPU )?IP.*(nsys status|disabled)|scheduling data disabled"
)
_UNSUPPORTED = r"^Installed CUDA driver version \(([0-9]{1,3}\.[0-9]{1,3})\) is not supported"

REPORT_HEAD_BYTES = 1 << 20  # a report begins with its session's settings, of which only the environment can be long
_SESSION_ID = re.compile(rb"\$([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")  # `$` is the length, 36
_EXPORT_ENDING = re.compile(rf"(\.(sqlite3?|db){PACKED_ENDING}?|_pqtdir)$", re.I)


def _options_with_values(settings: dict[str, str]) -> list[str]:
    def number(name: str) -> int:
        return int(text) if re.fullmatch(r"[0-9]{1,15}", text := settings.get(name, "")) else 0

    metrics = any(name.startswith("GPU_METRICS_OPTIONS:GPU_") for name in settings)
    metrics_hz, flush_ms = number("GPU_METRICS_OPTIONS:SAMPLING_FREQUENCY"), number("CUDA_FLUSH_PERIOD") // MS
    annotations = settings.get("PYTHON_NVTX_ANNOTATIONS_OPTIONS:JSON_PATH", "")
    was_given = {
        "--gpu-metrics-devices=all": metrics,
        f"--gpu-metrics-frequency={metrics_hz}": metrics and metrics_hz not in (0, _DEFAULT_METRICS_HZ),
        f"--cuda-flush-interval={flush_ms}": flush_ms > 0,
        "--mpi-impl=mpich": settings.get("MPI_TRACE_OPTIONS:MPI_IMPLEMENTATION", "").lower() == "mpich",
        "--pytorch=functions-trace": annotations.endswith("PythonFunctionsTrace/pytorch.json"),
    }
    return [option for option, given in was_given.items() if given]


def _capture_options(export: Export) -> tuple[str, ...] | None:
    """The options that `nsys profile` was given. None if the export does not record them."""
    settings = export.file.read("META_DATA_CAPTURE", SETTING).drop_nulls()
    # Older versions keep the CUDA options with the process that they launched.
    rows = settings.with_columns(pl.col("name").str.replace(r"^PROCESS_\d+:", "")).sort("name", "value").rows()
    if not any(name == "CAPTURE_EVENT_TYPE" for name, _ in rows):
        return None
    # Only with this option does an event have the time at which the GPU reached it.
    table = "CUPTI_ACTIVITY_KIND_CUDA_EVENT"
    timed_events = "timestamp" in export.file.columns(table) and export.file.count(table, '"timestamp" > 0')
    return (
        *(option for row, option in _OPTIONS.items() if row in rows),
        *_options_with_values(dict(rows)),
        *(["--cuda-event-trace=true"] if timed_events else []),
    )


def _diagnostics(export: Export) -> dict[str, Any]:
    """The fields of `CaptureInfo` that nsys's own messages give. Events count for processes that give both counts."""
    messages = export.file.read("DIAGNOSTIC_EVENT", {**PROCESS, "text": ("text", pl.String)}, unpack_ids)
    text = pl.col("text").str
    produced = text.extract(_PRODUCED).cast(pl.Int64).max()  # a running total
    counts = messages.group_by("pid").agg(produced=produced, collected=text.extract(_COLLECTED).cast(pl.Int64).sum())
    counts = counts.filter(pl.col("produced") > 0, pl.col("collected") > 0)
    events = EventCounts(sum(counts["produced"]), sum(counts["collected"])) if counts.height else None
    return {
        "event_counts": events,
        "unsupported_driver": next(iter(messages["text"].str.extract(_UNSUPPORTED).drop_nulls()), None),
        "sampling_refused": messages["text"].str.contains(_NO_SAMPLING).any(),
    }


def _matching(pattern: str, value: str | None) -> str | None:
    """Metadata is kept only if it matches the expected pattern, since it goes into the result."""
    return value if value and re.fullmatch(pattern, value) else None


def _number(export: Export, table: str, column: str) -> int | None:
    values = export.file.read(table, {"value": (column, pl.Int64)})["value"].drop_nulls()
    return int(values[0]) if len(values) and values[0] > 0 else None


def _time_zero_utc_ns(export: Export, calls: pl.DataFrame, began_ns: int | None) -> int | None:
    """`nsys export --ts-normalize` and `--ts-shift` add to every time, and leave the session's start as it was."""
    if began_ns is None:
        return None
    if shift_ns := int(_matching(r"-?[0-9]{1,19}", export.setting(_VERSION_TABLES, "EXPORT_CONFIG_TIME_SHIFT")) or 0):
        return began_ns - shift_ns if abs(shift_ns) <= MAX_TIME_NS else None
    # Older exports do not record the shift, but no capture lasts as long as the epoch is old.
    return 0 if calls.height and calls["start_ns"][-1] >= began_ns else began_ns


def _platform(export: Export) -> Platform:
    """WSL shows in the name of its kernel."""
    if export.setting(_SYSTEM_TABLES, "SoftwarePlatform") == "Windows":
        return Platform.WINDOWS
    kernel = export.setting(_SYSTEM_TABLES, "KernelVersion")
    return Platform.WSL if re.search("microsoft|wsl", kernel or "", re.I) else Platform.LINUX


def read_capture(export: Export, calls: pl.DataFrame) -> CaptureInfo:
    """Call it last, since it holds the counts of the rows that reading has dropped."""
    version = export.setting(_VERSION_TABLES, "EXPORT_PRODUCT_VERSION")
    cores = _matching(r"[1-9]\d{0,4}", export.setting(_SYSTEM_TABLES, "CpuCores"))
    began_ns = _number(export, "TARGET_INFO_SESSION_START_TIME", "utcEpochNs")
    return CaptureInfo(
        duration_ns=_number(export, "ANALYSIS_DETAILS", "duration"),
        began_utc_ns=began_ns,
        zero_utc_ns=_time_zero_utc_ns(export, calls, began_ns),
        dropped_rows=dict(export.dropped_rows),
        missing_values=dict(export.missing_values),
        **managed_memory_use(calls),
        exporter_version=_matching(r"\d{4}(\.\d+){1,3}", version),
        cpu_cores=int(cores) if cores else None,
        **_diagnostics(export),
        profiler_options=_capture_options(export),
        platform=_platform(export),
    )


def reports_beside(export: Path) -> list[Path]:
    """The reports of the same name."""
    if not (ending := _EXPORT_ENDING.search(export.name)):
        return []
    stem = export.name[: ending.start()]
    names = (f"{stem}.{kind}{packing}" for kind in ("nsys-rep", "qdrep") for packing in ("", *PACKED_ENDINGS))
    return [export.with_name(name) for name in names if os.path.isfile(export.with_name(name))]  # noqa: PTH113 - never raises


def is_stale(export: Tables) -> bool:
    """Whether a report beside it is of another session. Ids tell, if both have one: copying changes files' times."""
    heads = (unpack.head_of(path, unpack.packing_of(path), REPORT_HEAD_BYTES) for path in reports_beside(export.path))
    if not (reported := [found for head in heads if (found := set(_SESSION_ID.findall(head)))]):
        return False
    settings = export.read("META_DATA_CAPTURE", SETTING)
    exported = settings.filter(name="PROFILING_SESSION_UUID")["value"].drop_nulls()
    ids = _SESSION_ID.findall("".join(f"${text}" for text in exported).encode())
    return bool(ids) and any(others.isdisjoint(ids) for others in reported)
