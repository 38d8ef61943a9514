"""Which physical GPU each process's CUDA ordinal means, what is known about that GPU, and its sampled metrics."""

import re
from collections import Counter, defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import Ints, column, run_starts, translated
from nsys_diagnose.hardware.gpus import capability_of
from nsys_diagnose.model.trace import THREADS_PER_PID, Gpu
from nsys_diagnose.readers.events import public_text
from nsys_diagnose.readers.nsys.export import THREAD, Export, unpack_ids
from nsys_diagnose.readers.tables import Columns

# Our name: the column of TARGET_INFO_GPU, and that of TARGET_INFO_CUDA_GPU in files from before 2021.
_PROPERTIES = {
    "sm_count": ("smCount", "numMultiprocessors"),
    "clock_hz": ("clockRate", "coreClockRate"),
    "memory_bytes_per_s": ("memoryBandwidth", "globalMemoryBandwidth"),
    "memory_bytes": ("totalMemory", "globalMemorySize"),
    "major": ("computeMajor", "computeCapabilityMajor"),
    "minor": ("computeMinor", "computeCapabilityMinor"),
    "max_warps": ("maxWarpsPerSm", "maxWarpsPerMultiprocessor"),
    "max_blocks": ("maxBlocksPerSm", "maxBlocksPerMultiprocessor"),
    "registers": ("maxRegistersPerSm", "maxRegistersPerMultiprocessor"),
    "shared_bytes": ("maxShmemPerSm", "maxSharedMemoryPerMultiprocessor"),
}
_NO_GPU = -1
_ORDINAL_BITS = 16

_PERCENT = r"( \[Throughput %\])?$"
# Their names vary with the version and the chip.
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


def _device_keys(frame: pl.DataFrame) -> Ints:
    """For each row, its process id and CUDA device ordinal packed into one number."""
    keys = column(frame, "pid").astype(np.int64)
    keys <<= _ORDINAL_BITS
    keys += frame["ordinal"].fill_null(_NO_GPU).to_numpy()
    return keys


class Gpus(NamedTuple):
    listed: tuple[Gpu, ...]
    index_by_key: dict[int, int]

    def with_ranks(self, rank_by_pid: dict[int, int]) -> tuple[Gpu, ...]:
        """A GPU has a rank if all the processes that use it have that one."""
        ranks: defaultdict[int, set[int | None]] = defaultdict(set)
        for key, index in self.index_by_key.items():
            ranks[index].add(rank_by_pid.get(key >> _ORDINAL_BITS))
        return tuple(
            replace(gpu, rank=ranks[index].pop()) if len(ranks[index]) == 1 else gpu
            for index, gpu in enumerate(self.listed)
        )

    def with_gpu_column(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The frame with `gpu`, an index into `listed`, for `ordinal`. It is null where the process ran nothing."""

        def indexes(part: pl.DataFrame) -> pl.DataFrame:
            gpu = translated(_device_keys(part), self.index_by_key, _NO_GPU, np.int16)
            return pl.Series("gpu", gpu).scatter(np.flatnonzero(gpu == _NO_GPU), None).to_frame()

        return frame.drop("ordinal").with_columns(frames.mapped(indexes, frame))


def _properties(export: Export) -> list[dict[str, Any]]:
    def read(table: str, generation: int, identity: str, ordinal: str) -> pl.DataFrame:
        numbers = {name: (sources[generation], pl.Int64) for name, sources in _PROPERTIES.items()}
        ids = {"id": (identity, pl.Int64), "ordinal": (ordinal, pl.Int64)}
        frame = export.file.read(table, {**ids, **numbers, "name": ("name", pl.String), "uuid": ("uuid", pl.String)})
        known = [pl.when(pl.col(name) > 0).then(name) for name in numbers]
        return frame.with_columns(*known, public_text(pl.col("name")))

    old = read("TARGET_INFO_CUDA_GPU", 1, "deviceId", "deviceId")
    if not old.is_empty():
        # The old table gives the clock in kHz, and a bandwidth and a size that have overflowed 32 bits.
        return old.with_columns(pl.col("clock_hz") * 1000, memory_bytes_per_s=None, memory_bytes=None).to_dicts()
    # Windows lists display adapters too, all with ordinal 0: the one with SMs is the CUDA device.
    return read("TARGET_INFO_GPU", 0, "id", "cuDevice").sort(pl.col("sm_count").is_null(), "id").to_dicts()


def _only_model(properties: list[dict[str, Any]]) -> dict[str, Any]:
    """Old exports do not say which GPU an ordinal is. Where all are of one model, that much is still known."""
    if any(row["ordinal"] is not None for row in properties) or len({row["name"] for row in properties}) != 1:
        return {}
    return {name: properties[0][name] for name in ("name", *_PROPERTIES)}


def read_ranks(export: Export, thread_names: pl.DataFrame) -> dict[int, int]:
    """MPI rank by process id. `thread_names` has the thread and name of NVTX's naming rows."""
    ranks = {
        thread // THREADS_PER_PID: int(match[1])
        for thread, name in thread_names.drop_nulls().iter_rows()
        if (match := re.fullmatch(r"MPI Rank (\d{1,9})", name))
    }
    listed = export.file.read("MPI_RANKS", {**THREAD, "rank": ("rank", pl.Int64)}, unpack_ids).drop_nulls()
    return ranks | {thread // THREADS_PER_PID: rank for thread, rank in listed.iter_rows()}


def identify_gpus(export: Export, ops: pl.DataFrame) -> Gpus:
    """The GPUs that `ops` ran on, going by their pid and ordinal."""
    devices = ops.select("ordinal", "pid")
    distinct = pl.concat(frames.in_blocks(lambda part: part.filter(run_starts(_device_keys(part))).unique(), devices))
    key_of = dict(zip(distinct.iter_rows(), _device_keys(distinct).tolist(), strict=True))
    properties = _properties(export)
    columns = {"pid": ("pid", pl.Int64), "ordinal": ("cudaId", pl.Int64), "id": ("gpuId", pl.Int64)}
    mapping = export.file.read("TARGET_INFO_CUDA_DEVICE", columns).drop_nulls()
    mapped = {(pid, ordinal): identity for pid, ordinal, identity in mapping.iter_rows()}
    by_ordinal = {row["ordinal"]: row["id"] for row in reversed(properties)}
    by_ordinal |= {ordinal: identity for (_, ordinal), identity in sorted(mapped.items())}

    groups: defaultdict[object, list[tuple[int, int]]] = defaultdict(list)
    for ordinal, pid in sorted(key_of):
        identity = mapped.get((pid, ordinal), by_ordinal.get(ordinal))
        groups[("unlisted", ordinal) if identity is None else identity].append((ordinal, pid))

    ordinal_uses = Counter(group[0][0] for group in groups.values())
    gpus = []
    index_by_key: dict[int, int] = {}
    for index, (identity, group) in enumerate(groups.items()):
        ordinal, first_pid = group[0]
        known = next((row for row in properties if row["id"] == identity), _only_model(properties))
        key = f"gpu{ordinal}" if ordinal_uses[ordinal] == 1 else f"gpu{ordinal}-pid{first_pid}"
        facts: dict[str, Any] = {name: known.get(name) for name in ("name", "uuid", *_PROPERTIES)}
        if not facts["major"] and (capability := capability_of(facts["name"])):
            facts["major"], facts["minor"] = capability
        gpus.append(Gpu(key, ordinal, export_id=known.get("id"), **facts))
        index_by_key |= {key_of[ordinal_and_pid]: index for ordinal_and_pid in group}
    return Gpus(tuple(gpus), index_by_key)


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
    schema = {"type": pl.Int64(), "metric_id": pl.Int32(), "gpu": pl.Int16(), "metric": pl.Enum(list(_METRICS))}
    wanted = pl.DataFrame(rows, schema=schema, orient="row").unique(["gpu", "metric"], keep="first")
    usable = wanted.height and {"metricId", "value"} <= export.file.columns("GPU_METRICS")
    columns: Columns = {**ids, "start_ns": ("timestamp", pl.Int64), "value": ("value", pl.Float64)}
    where = f'"metricId" IN ({", ".join(map(str, wanted["metric_id"].unique()))})'
    samples = export.file.read("GPU_METRICS" if usable else "", columns, where=where if usable else None).drop_nulls()
    value = pl.col("value")
    hz = pl.when(value < 0).then(value + 2**32).when(value < _LOWEST_CLOCK_HZ).then(value * 10**6).otherwise(value)
    scaled = pl.when(pl.col("metric") == "clock_hz").then(hz).otherwise(value / 100)
    samples = samples.join(wanted, on=["type", "metric_id"])
    return samples.select("start_ns", "gpu", "metric", value=scaled).sort("start_ns")
