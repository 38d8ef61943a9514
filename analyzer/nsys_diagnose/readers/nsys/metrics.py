"""Sampled GPU metrics. Their names vary with the version and the chip."""

import re

import polars as pl

from nsys_diagnose.readers.nsys.export import Export
from nsys_diagnose.readers.tables import Columns

_PERCENT = r"( \[Throughput %\])?$"
_METRICS = {
    "sm_active": rf"^SMs? Active{_PERCENT}",
    "occupancy": rf"^Compute Warps( in Flight)?{_PERCENT}",
    "tensor_active": rf"^Tensor Active( / FP16 Active)?{_PERCENT}",
    "dram_read": rf"^DRAM Read (Throughput|Bandwidth){_PERCENT}",
    "dram_write": rf"^DRAM Write (Throughput|Bandwidth){_PERCENT}",
    "clock_hz": r"^GPC Clock Frequency",
}
_GPU_IDS = 256  # a metric's type id ends in the id of its GPU
_LOWEST_CLOCK_HZ = 10**6  # clocks are labelled MHz and stored in Hz; anything smaller must be what its label says


def read_metrics(export: Export, gpu_by_id: dict[int, int]) -> pl.DataFrame:
    """`GpuEvents.metrics`. `gpu_by_id` maps the export's GPU ids to our indices."""
    ids: Columns = {"type": ("typeId", pl.Int64), "metric_id": ("metricId", pl.Int32)}
    listed = export.file.read("TARGET_INFO_GPU_METRICS", {**ids, "name": ("metricName", pl.String)}).drop_nulls()
    rows = [
        (type_id, metric_id, gpu_by_id[type_id % _GPU_IDS], metric)
        for type_id, metric_id, name in listed.iter_rows()
        for metric, pattern in _METRICS.items()
        if type_id % _GPU_IDS in gpu_by_id and re.search(pattern, name, re.I)
    ]
    schema = pl.Schema(
        {"type": pl.Int64(), "metric_id": pl.Int32(), "gpu": pl.Int16(), "metric": pl.Enum(list(_METRICS))}
    )
    wanted = pl.DataFrame(rows, schema=schema, orient="row").unique(["gpu", "metric"], keep="first")
    usable = wanted.height and {"metricId", "value"} <= export.file.columns("GPU_METRICS")
    columns: Columns = {**ids, "start_ns": ("timestamp", pl.Int64), "value": ("value", pl.Float64)}
    where = f'"metricId" IN ({", ".join(map(str, wanted["metric_id"].unique()))})'
    samples = export.file.read("GPU_METRICS" if usable else "", columns, where=where if usable else None).drop_nulls()
    value = pl.col("value")
    clock_hz = (
        pl.when(value < 0).then(value + 2**32).when(value < _LOWEST_CLOCK_HZ).then(value * 10**6).otherwise(value)
    )
    return (
        samples.join(wanted, on=["type", "metric_id"])
        .select(
            "start_ns",
            "gpu",
            "metric",
            value=pl.when(pl.col("metric") == "clock_hz").then(clock_hz).otherwise(value / 100),
        )
        .sort("start_ns")
    )
