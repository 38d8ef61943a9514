"""Read Nsight Compute output into `Profile`s."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Flags, Floats, column
from nsys_diagnose.core.units import SECOND
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.profile import Dims, Profile
from nsys_diagnose.readers.events import public_text
from nsys_diagnose.readers.ncu import work as ncu_work
from nsys_diagnose.readers.ncu.labels import ELAPSED, STALL, WARP_CYCLES
from nsys_diagnose.readers.ncu.launches import RawLaunches
from nsys_diagnose.readers.ncu.values import Values, first, nonzero, only, ratio

_SPEED_OF_LIGHT = {
    "compute": (f"sm__throughput.{ELAPSED}",),
    "memory": (f"gpu__compute_memory_throughput.{ELAPSED}",),
    "dram": (f"gpu__dram_throughput.{ELAPSED}", f"dram__throughput.{ELAPSED}"),
    "l2": (f"lts__throughput.{ELAPSED}",),
    "l1": ("l1tex__throughput.avg.pct_of_peak_sustained_active", f"l1tex__throughput.{ELAPSED}"),
}
_LIMITS = {"registers": "registers", "shared memory": "shared_mem", "block size": "warps", "blocks per SM": "blocks"}
_HIT_RATES = {"l1": "l1tex__t_sector_hit_rate.pct", "l2": "lts__t_sector_hit_rate.pct"}
_STALL = re.compile(STALL.format(r"(\w+)"))
_MAJOR_CAPABILITIES = range(3, 30)  # 30 and more are 3.0 and later without their point
_TENSOR_PIPES = {"int8": "imma", "fp64": "dmma"}

Whole = tuple[int, ...]
Value = TypeVar("Value")


def _parse_dims(text: str) -> Dims | None:
    # Dimensions follow the locale too, so only a comma with a space after it separates them.
    parts = re.split(r"[,;]\s+", text.strip("() "))
    parts = parts if len(parts) == 3 else re.split(r"[,;]", parts[0])
    sizes = [re.sub(r"\D", "", part) for part in parts]
    if len(sizes) == 3 and all(0 < len(size) <= 10 for size in sizes):
        return int(sizes[0]), int(sizes[1]), int(sizes[2])
    return None


def _parse_capability(text: str) -> tuple[int, int] | None:
    text = text.replace(",", ".")
    # A spreadsheet may save 8.0 as 8 or as 8.0E+00, and may also lose the point, or make a date of it.
    if re.fullmatch(r"\d\d?(\.\d+)?([eE]\+?0?[01])?", text) and int(float(text)) in _MAJOR_CAPABILITIES:
        return divmod(round(float(text) * 10), 10)
    return None


def _tuples(values: Values, key: str, parse: Callable[[str], Whole | None], metrics: list[str]) -> list[Whole | None]:
    """A tuple from each launch's column `key` or, where that does not tell, from one metric for each part."""
    texts = [launch.columns.get(key, "") for launch in values.launches]
    found = list(map({text: parse(text) for text in set(texts)}.__getitem__, texts))
    told = np.array([0 if own else np.nan for own in found])
    parts = np.column_stack([values(metric, unless=told) for metric in metrics])
    for launch in np.flatnonzero(~np.isnan(parts).any(axis=1)):
        found[launch] = tuple(map(round, parts[launch].tolist()))
    return found


def _dims(values: Values, what: str) -> list[Whole | None]:
    return _tuples(values, f"{what} size", _parse_dims, [f"launch__{what}_dim_{axis}" for axis in "xyz"])


def _sizes(values: Values, what: str, dims: list[Whole | None]) -> list[int | None]:
    sizes = _counts(values(f"launch__{what}_size", unless=np.array([0 if own else np.nan for own in dims])))
    return [math.prod(own) if own else size for own, size in zip(dims, sizes, strict=True)]


def _wasted_sectors(values: Values) -> Floats:
    sectors = values("memory_l2_theoretical_sectors_global")
    used = first(
        ratio(values("memory_l2_theoretical_sectors_global_ideal"), sectors),
        nonzero(values("smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.ratio")) / ncu_work.SECTOR_BYTES,
        nonzero(values.share("smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct")),
    )
    return first(np.maximum(1 - used, 0), only(sectors == 0, sectors))


def _conflicts(values: Values) -> Floats:
    wavefronts = values("memory_l1_wavefronts_shared", "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum")
    # The hardware counter also counts arbitration between clients, so the source-level excess is preferred.
    extra = values(
        "derived__memory_l1_wavefronts_shared_excessive", "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
    )
    return np.where(extra == 0, 0, np.minimum(ratio(extra, wavefronts), 1))


def _local_share(values: Values) -> Floats:
    local = values("smsp__sass_inst_executed_op_local_ld.sum") + values("smsp__sass_inst_executed_op_local_st.sum")
    spills = first(values("sass__inst_executed_register_spilling"), local, values("derived__local_spilling_requests"))
    none = only(spills == 0, spills)
    executed = values("smsp__inst_executed.sum", "sm__inst_executed.sum", "inst_executed", unless=none)
    return first(none, ratio(spills, executed))


def _stalls(values: Values) -> dict[str, Floats]:
    reasons = {
        match[1]: only(values.has(name), first(values(name), 0))
        for name in values.names
        if (match := _STALL.fullmatch(name))
    }
    # A few reasons chosen with --metrics do not add up to all the cycles. A whole set has "selected", the issuing one.
    summed = only(values.has(STALL.format("selected")), np.asarray(sum(first(own, 0) for own in reasons.values())))
    cycles = first(summed, values(WARP_CYCLES, unless=summed))
    return {reason: np.minimum(ratio(own, cycles), 1) for reason, own in reasons.items() if reason != "selected"}


def _capped(values: Values, *names: str) -> Floats:
    """A ratio of counters from different passes can come out above 100%."""
    return np.minimum(values.share(*names), 1)


def _numbers(values: Floats) -> list[float | None]:
    return pl.Series(values, nan_to_null=True).to_list()


def _counts(values: Floats) -> list[int | None]:
    return [round(value) if value else None for value in _numbers(values)]


def _dicts(by_key: Mapping[str, Sequence[Value | None]], count: int) -> list[dict[str, Value]]:
    """For each launch, the values that it has."""
    dicts: list[dict[str, Value]] = [{} for _ in range(count)]
    for key, values in by_key.items():
        for own, value in zip(dicts, values, strict=True):
            if value is not None:
                own[key] = value
    return dicts


def _measured(values: Values) -> dict[str, Sequence[Any]]:
    """The fields of `Profile` that come from counters, each with a value for each launch."""
    flops, peaks = ncu_work.scalar_flops(values)
    tensor_flops, tensor_peaks, tensor_counted = ncu_work.tensor_flops(values)
    moved_bytes, peak_rates = ncu_work.traffic(values)
    numbers = {
        "clock_hz": values.clock_hz,
        "duration_ns": values.time_s * SECOND,
        "dram_written_bytes": values("dram__bytes_write.sum", "dram__bytes_op_write.sum"),
        "tensor_active": values.share(
            f"sm__pipe_tensor_cycles_active.{ELAPSED}", f"sm__pipe_tensor_cycles_active_v2.{ELAPSED}"
        ),
        "fp64_active": values.share(f"sm__pipe_fp64_cycles_active.{ELAPSED}"),
        "fma_active": values.share(f"sm__pipe_fma_cycles_active.{ELAPSED}"),
        "theoretical_occupancy": values.share("sm__maximum_warps_per_active_cycle_pct"),
        "achieved_occupancy": _capped(values, "sm__warps_active.avg.pct_of_peak_sustained_active"),
        "registers": values("launch__registers_per_thread"),
        "waves": values("launch__waves_per_multiprocessor"),
        "wasted_sector_share": _wasted_sectors(values),
        "conflict_share": _conflicts(values),
        "spill_share": _local_share(values),
    }
    tables = {
        "flops": flops | tensor_flops,
        "peak_flops": peaks | tensor_peaks,
        "moved_bytes": moved_bytes,
        "hit_rates": {key: _capped(values, name) for key, name in _HIT_RATES.items()},
        "peak_bytes_per_s": peak_rates,
        "speed_of_light": {key: _capped(values, *names) for key, names in _SPEED_OF_LIGHT.items()},
        "stalls": _stalls(values),
    }
    count, pipe = len(values.launches), "sm__inst_executed_pipe_tensor_op_{}.avg.pct_of_peak_sustained_active"
    pipes = _dicts({kind: _numbers(nonzero(values(pipe.format(op)))) for kind, op in _TENSOR_PIPES.items()}, count)
    limits = {key: _counts(values(f"launch__occupancy_limit_{end}")) for key, end in _LIMITS.items()}
    return {
        **{name: _numbers(own) for name, own in numbers.items()},
        **{name: _dicts({key: _numbers(own) for key, own in table.items()}, count) for name, table in tables.items()},
        "tensor_counted": tensor_counted.tolist(),
        "tensor_type": [next(iter(busy), None) for busy in pipes],
        "block_limits": _dicts(limits, count),
    }


def _launched(values: Values, grids: list[Whole | None]) -> dict[str, Sequence[Any]]:
    """The fields of `Profile` that say what was launched and on what, each with a value for each launch."""
    displayed, blocks = values.texts("device__attribute_display_name"), _dims(values, "block")
    gpu_names = [own.columns.get("device name") or displayed.get(row, "") for row, own in enumerate(values.launches)]
    names = [own.name for own in values.launches]
    texts = pl.DataFrame({"name": names, "gpu": gpu_names}).select(public_text(pl.all()))
    capability = [f"device__attribute_compute_capability_{part}" for part in ("major", "minor")]
    return {
        "name": texts["name"].to_list(),
        "launches": [count or 1 for count in _counts(values.invocations())],
        "grid": grids,
        "block": blocks,
        "blocks": _sizes(values, "grid", grids),
        "threads": _sizes(values, "block", blocks),
        "gpu_name": [name or None for name in texts["gpu"]],
        "capability": _tuples(values, "cc", _parse_capability, capability),
        "sm_count": _counts(values("launch__sm_count", "device__attribute_multiprocessor_count")),
    }


def _ran(values: Values, grids: list[Whole | None]) -> Flags:
    """A failed launch has a grid of zeros, and nothing but `nan` for what was to be measured."""
    measured = values.cells(lambda name: not name.startswith(("device__", "launch__")))
    launches = column(measured.filter(pl.col("text").str.contains(r"\d")), "launch")
    ran: Flags = (np.bincount(launches, minlength=len(grids)) > 0) & [grid != (0, 0, 0) for grid in grids]
    return ran


def to_profiles(path: Path, raw: RawLaunches) -> tuple[list[Profile], int]:
    """The launches that ran, and how many failed."""
    values = Values(path, raw)
    grids = _dims(values, "grid")
    values.used = _ran(values, grids)
    if not values.used.any():
        raise InputError(
            f"{path} has no measured launch: every value is missing or nan; see ncu's errors, and profile again"
        )
    with np.errstate(over="ignore", invalid="ignore"):  # damaged values can be anything
        fields = _launched(values, grids) | _measured(values)
    rows = compress(zip(*fields.values(), strict=True), values.used)
    profiles = [Profile(**dict(zip(fields, row, strict=True))) for row in rows]
    return profiles, len(grids) - len(profiles)
