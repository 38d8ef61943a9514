"""The options of `nsys profile` that change how much it slows the program."""

import polars as pl

from nsys_diagnose.readers.nsys.export import Export

# The table also holds the command line and the environment, so no text of it is passed on: only our names for these.
_OPTIONS = {
    ("CAPTURE_EVENT_TYPE", "NvtxEvents"): "--trace=nvtx",
    ("CAPTURE_EVENT_TYPE", "OSRuntime"): "--trace=osrt",
    ("CAPTURE_EVENT_TYPE", "CuBLAS"): "--trace=cublas",
    ("CAPTURE_EVENT_TYPE", "CuDNN"): "--trace=cudnn",
    ("CAPTURE_EVENT_TYPE", "OpenACC"): "--trace=openacc",
    ("LINUX_PERF_OPTIONS:COLLECT_IP_BACKTRACE_SAMPLES", "true"): "--sample",
    ("COLLECT_GPU_CTX_SW_TRACE", "true"): "--gpuctxsw",
    ("COLLECT_GPU_MEMORY_USAGE", "true"): "--cuda-memory-usage",
    ("COLLECT_UVM_CPU_PAGE_FAULTS", "true"): "--cuda-um-cpu-page-faults",
    ("COLLECT_UVM_GPU_PAGE_FAULTS", "true"): "--cuda-um-gpu-page-faults",
    ("CUDA_GRAPH_TRACE_OPTIONS:MODE", "Node"): "--cuda-graph-trace=node",
}


def read_capture_options(export: Export) -> tuple[str, ...] | None:
    """None if the export does not record them."""
    rows = set(export.file.read("META_DATA_CAPTURE", {key: (key, pl.String) for key in ("name", "value")}).rows())
    if not any(name == "CAPTURE_EVENT_TYPE" for name, _ in rows):
        return None
    metrics = any(name and name.startswith("GPU_METRICS_OPTIONS:GPU_") for name, _ in rows)
    return (*(flag for row, flag in _OPTIONS.items() if row in rows), *(["--gpu-metrics-devices"] if metrics else []))
