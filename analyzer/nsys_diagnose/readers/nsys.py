"""Read an Nsight Systems export into a `Trace`."""

import re

import polars as pl

from nsys_diagnose.readers import nsys_device, nsys_host
from nsys_diagnose.readers.budget import Stretch, stretch_to_read
from nsys_diagnose.readers.export import Export, in_time_order
from nsys_diagnose.readers.nsys_gpus import identify_gpus, read_ranks
from nsys_diagnose.readers.nsys_metrics import read_metrics
from nsys_diagnose.readers.nsys_samples import ExportStacks
from nsys_diagnose.readers.tables import Tables
from nsys_diagnose.trace import Trace


def _matching(pattern: str, value: str | None) -> str | None:
    """Metadata enters a result only in the shape that we expect of it."""
    return value if value and re.fullmatch(pattern, value) else None


def _number(export: Export, table: str, column: str) -> int | None:
    values = export.file.read(table, {"value": (column, pl.Int64)})["value"].drop_nulls()
    return int(values[0]) if len(values) and values[0] > 0 else None


def read_trace(tables: Tables, asked: Stretch | None = None) -> Trace:
    export = Export(tables, stretch_to_read(tables, asked))
    ops = nsys_device.read_ops(export)
    ranges, thread_names = nsys_host.read_nvtx(export)
    gpus, users = identify_gpus(export, ops.select("pid", "ordinal").unique(), read_ranks(export, thread_names))

    def on_gpu(frame: pl.DataFrame) -> pl.DataFrame:
        user = pl.col("pid").cast(pl.Int64) * 2**16 + pl.col("ordinal")
        gpu = user.replace_strict(users.select(user).to_series(), users["gpu"], default=None, return_dtype=pl.Int16)
        return frame.with_columns(gpu=gpu).drop("ordinal")

    ops = in_time_order(on_gpu(ops), "gpu", "kind", "name", "stream")
    calls = nsys_host.read_calls(export)
    call_names = calls["name"].unique().to_list()
    version = export.setting(("META_DATA_EXPORT", "EXPORT_META_DATA"), "EXPORT_PRODUCT_VERSION")
    cores = _matching(r"[1-9]\d{0,4}", export.setting(("TARGET_INFO_SYSTEM_ENV",), "CpuCores"))
    return Trace(
        gpus=gpus,
        ops=ops,
        calls=calls,
        stream_refs=on_gpu(nsys_device.read_stream_refs(export)),
        ranges=ranges,
        os_calls=nsys_host.read_os_calls(export),
        mpi_calls=nsys_host.read_mpi_calls(export),
        overhead=nsys_host.read_overhead(export),
        faults=in_time_order(on_gpu(nsys_device.read_faults(export)).drop("pid")),
        metrics=read_metrics(
            export, {gpu.export_id: index for index, gpu in enumerate(gpus) if gpu.export_id is not None}
        ),
        partial=export.stretch is not None,
        capture_ns=None if export.stretch else _number(export, "ANALYSIS_DETAILS", "duration"),
        began_utc_ns=_number(export, "TARGET_INFO_SESSION_START_TIME", "utcEpochNs"),
        stacks=ExportStacks(export),
        dropped_rows=dict(export.dropped_rows),
        uses_managed_memory=any(name.endswith("Managed") for name in call_names),
        prefetches_managed_memory=any("Prefetch" in name for name in call_names),
        exporter_version=_matching(r"\d{4}(\.\d+){1,3}", version),
        cpu_cores=int(cores) if cores else None,
    )
