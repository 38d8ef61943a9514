"""Read an Nsight Systems export into a `Trace`."""

import re
from collections.abc import Callable

import polars as pl

from nsys_diagnose import parallel
from nsys_diagnose.readers import nsys_device, nsys_host
from nsys_diagnose.readers.budget import Stretch, stretch_to_read
from nsys_diagnose.readers.export import Export, in_time_order
from nsys_diagnose.readers.nsys_gpus import Gpus, identify_gpus, read_ranks
from nsys_diagnose.readers.nsys_metrics import read_metrics
from nsys_diagnose.readers.nsys_nvtx import read_nvtx
from nsys_diagnose.readers.nsys_samples import ExportStacks
from nsys_diagnose.readers.tables import Tables
from nsys_diagnose.trace import Trace

TABLES_AT_ONCE = 2  # reading uses every core and sorting does not, so one table is sorted while another is read


def _matching(pattern: str, value: str | None) -> str | None:
    """Metadata enters a result only in the shape that we expect of it."""
    return value if value and re.fullmatch(pattern, value) else None


def _number(export: Export, table: str, column: str) -> int | None:
    values = export.file.read(table, {"value": (column, pl.Int64)})["value"].drop_nulls()
    return int(values[0]) if len(values) and values[0] > 0 else None


def _read_work(export: Export, thread_names: Callable[[], pl.DataFrame]) -> tuple[pl.DataFrame, Gpus]:
    ops = nsys_device.read_ops(export)
    gpus = identify_gpus(export, ops, read_ranks(export, thread_names()))
    return in_time_order(gpus.place(ops), "gpu", "kind", "name", "stream"), gpus


def read_trace(tables: Tables, asked: Stretch | None = None) -> Trace:
    export = Export(tables, stretch_to_read(tables, asked))
    with parallel.threads(TABLES_AT_ONCE) as pool:
        nvtx = pool.submit(read_nvtx, export)
        work = pool.submit(_read_work, export, lambda: nvtx.result()[1])
        api, system = pool.submit(nsys_host.read_calls, export), pool.submit(nsys_host.read_os_calls, export)
        (ops, gpus), calls, os_calls = work.result(), api.result(), system.result()
    call_names = calls["name"].unique().to_list()
    version = export.setting(("META_DATA_EXPORT", "EXPORT_META_DATA"), "EXPORT_PRODUCT_VERSION")
    cores = _matching(r"[1-9]\d{0,4}", export.setting(("TARGET_INFO_SYSTEM_ENV",), "CpuCores"))
    return Trace(
        gpus=gpus.listed,
        ops=ops,
        calls=calls,
        stream_refs=gpus.place(nsys_device.read_stream_refs(export)),
        ranges=nvtx.result()[0],
        os_calls=os_calls,
        mpi_calls=nsys_host.read_mpi_calls(export),
        overhead=nsys_host.read_overhead(export),
        faults=in_time_order(gpus.place(nsys_device.read_faults(export)).drop("pid")),
        metrics=read_metrics(
            export, {gpu.export_id: index for index, gpu in enumerate(gpus.listed) if gpu.export_id is not None}
        ),
        partial=export.stretch is not None,
        capture_ns=None if export.stretch else _number(export, "ANALYSIS_DETAILS", "duration"),
        began_utc_ns=_number(export, "TARGET_INFO_SESSION_START_TIME", "utcEpochNs"),
        stacks=ExportStacks(export),
        dropped_rows=dict(export.dropped_rows),
        missing_values=dict(export.missing_values),
        uses_managed_memory=any(name.endswith("Managed") for name in call_names),
        prefetches_managed_memory=any("Prefetch" in name for name in call_names),
        exporter_version=_matching(r"\d{4}(\.\d+){1,3}", version),
        cpu_cores=int(cores) if cores else None,
    )
