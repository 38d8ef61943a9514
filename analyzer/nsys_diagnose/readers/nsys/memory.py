"""The records of `--cuda-memory-usage`."""

import polars as pl

from nsys_diagnose.model.schemas import SCHEMAS
from nsys_diagnose.model.trace import THREADS_PER_PID
from nsys_diagnose.readers.events import usable_size
from nsys_diagnose.readers.nsys.export import PROCESS, Export, unpack_ids
from nsys_diagnose.readers.nsys.gpus import Gpus
from nsys_diagnose.readers.tables import Columns

_ON_DEVICE = (2, 3, 4, 5, 6)  # plain, array, managed and static memory; managed pages that do not fit cost migrations
_ALLOCATION = 0
_COLUMNS: Columns = {
    **PROCESS,
    "start_ns": ("start", pl.Int64),
    "ordinal": ("deviceId", pl.Int16),
    "address": ("address", pl.Int64),
    "size_bytes": ("bytes", pl.Int64),
    "kind": ("memKind", pl.Int64),
    "operation": ("memoryOperationType", pl.Int64),
    "correlation": ("correlationId", pl.UInt32),
}


def read_memory(export: Export, gpus: Gpus, calls: pl.DataFrame) -> pl.DataFrame:
    """`GpuEvents.memory`. The free of a block that was allocated before the capture began is left out."""
    rows = export.file.read("CUDA_GPU_MEMORY_USAGE_EVENTS", _COLUMNS, unpack_ids).with_columns(usable_size())
    rows = rows.filter(pl.col("kind").is_in(_ON_DEVICE)).drop_nulls(["start_ns", "size_bytes", "operation"])
    allocates = pl.col("operation") == _ALLOCATION
    rows = gpus.with_gpu_column(rows).drop_nulls("gpu").sort("start_ns", maintain_order=True)
    rows = rows.filter(allocates | allocates.shift().over("gpu", "pid", "address"))
    callers = calls.select("thread", "correlation")[: calls.height if rows.height else 0]
    callers = callers.filter(pl.col("correlation").is_in(rows["correlation"].implode()), pl.col("correlation") > 0)
    callers = callers.with_columns(pid=(pl.col("thread") // THREADS_PER_PID).cast(pl.Int32))
    rows = rows.join(callers, on=["pid", "correlation"], how="left", maintain_order="left")
    change = pl.when(allocates).then("size_bytes").otherwise(-pl.col("size_bytes"))
    rows = rows.filter(pl.col("size_bytes") > 0).with_columns(
        pl.col("thread").fill_null(pl.col("pid").cast(pl.Int64) * (THREADS_PER_PID + 1)),
        end_ns="start_ns",
        change_bytes=change,
        allocated_bytes=pl.lit(None, pl.Int64),
        reserved_bytes=change.cum_sum().over("gpu"),
    )
    return rows.select(*SCHEMAS["memory"])
