"""The options that `nsys profile` was given, as far as an export records them."""

import re

import polars as pl

from nsys_diagnose.core.units import MS
from nsys_diagnose.readers.nsys.export import SETTING, Export

# The table also holds the command line and the environment, so no text of it is passed on: only our names for these.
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
_EVENTS = "CUPTI_ACTIVITY_KIND_CUDA_EVENT"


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


def read_capture_options(export: Export) -> tuple[str, ...] | None:
    """None if the export does not record them."""
    table = export.file.read("META_DATA_CAPTURE", SETTING).drop_nulls()
    # Older versions keep the CUDA options with the process that they launched.
    rows = table.with_columns(pl.col("name").str.replace(r"^PROCESS_\d+:", "")).sort("name", "value").rows()
    if not any(name == "CAPTURE_EVENT_TYPE" for name, _ in rows):
        return None
    # Only with this option does an event have the time at which the GPU reached it.
    timed_events = "timestamp" in export.file.columns(_EVENTS) and export.file.count(_EVENTS, '"timestamp" > 0')
    return (
        *(option for row, option in _OPTIONS.items() if row in rows),
        *_options_with_values(dict(rows)),
        *(["--cuda-event-trace=true"] if timed_events else []),
    )
