"""Read Nsight Compute output into `Profile`s."""

import math
import re
from pathlib import Path

import polars as pl

from nsys_diagnose.core.units import SECOND
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.profile import Dims, Profile
from nsys_diagnose.readers.events import public_text
from nsys_diagnose.readers.ncu import work as ncu_work
from nsys_diagnose.readers.ncu.csv_file import RawLaunch
from nsys_diagnose.readers.ncu.labels import ELAPSED, STALL, WARP_CYCLES
from nsys_diagnose.readers.ncu.numbers import Numbers
from nsys_diagnose.readers.ncu.values import Values, first, ratio, total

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


def _dims(values: Values, what: str) -> Dims | None:
    # Dimensions follow the locale too, so only a comma with a space after it separates them.
    parts = re.split(r"[,;]\s+", values.raw.columns.get(f"{what} size", "").strip("() "))
    parts = parts if len(parts) == 3 else re.split(r"[,;]", parts[0])
    sizes = [re.sub(r"\D", "", part) for part in parts]
    if len(sizes) == 3 and all(0 < len(size) <= 10 for size in sizes):
        return int(sizes[0]), int(sizes[1]), int(sizes[2])
    x, y, z = (values(f"launch__{what}_dim_{axis}") for axis in "xyz")
    return None if x is None or y is None or z is None else (round(x), round(y), round(z))


def _capability(values: Values) -> tuple[int, int] | None:
    text = values.raw.columns.get("cc", "").replace(",", ".")
    # A spreadsheet may save 8.0 as 8 or as 8.0E+00, and may also lose the point, or make a date of it.
    if re.fullmatch(r"\d\d?(\.\d+)?([eE]\+?0?[01])?", text) and int(float(text)) in _MAJOR_CAPABILITIES:
        return divmod(round(float(text) * 10), 10)
    major, minor = (values(f"device__attribute_compute_capability_{part}") for part in ("major", "minor"))
    return None if major is None or minor is None else (round(major), round(minor))


def _wasted_sectors(values: Values) -> float | None:
    sectors = values("memory_l2_theoretical_sectors_global")
    ideal = ratio(values("memory_l2_theoretical_sectors_global_ideal"), sectors)
    used = first(
        ideal,
        ratio(values("smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.ratio") or None, ncu_work.SECTOR_BYTES),
        values.share("smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.pct") or None,
    )
    return (0.0 if sectors == 0 else None) if used is None else max(1 - used, 0)


def _conflicts(values: Values) -> float | None:
    wavefronts = values("memory_l1_wavefronts_shared", "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum")
    # The hardware counter also counts arbitration between clients, so the source-level excess is preferred.
    extra = values(
        "derived__memory_l1_wavefronts_shared_excessive", "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
    )
    return 0.0 if extra == 0 else None if (share := ratio(extra, wavefronts)) is None else min(share, 1)


def _local_share(values: Values) -> float | None:
    local = total(*(values(f"smsp__sass_inst_executed_op_local_{way}.sum") for way in ("ld", "st")))
    spills = first(values("sass__inst_executed_register_spilling"), local, values("derived__local_spilling_requests"))
    return (
        0.0
        if spills == 0
        else ratio(spills, values("smsp__inst_executed.sum", "sm__inst_executed.sum", "inst_executed"))
    )


def _stalls(values: Values) -> dict[str, float]:
    reasons = {match[1]: values(name) or 0 for name in values.raw.cells if (match := _STALL.fullmatch(name))}
    # A few reasons chosen with --metrics do not add up to all the cycles. A whole set has "selected", the issuing one.
    cycles = sum(reasons.values()) if "selected" in reasons else values(WARP_CYCLES)
    return {reason: min(own / cycles, 1) for reason, own in reasons.items() if cycles and reason != "selected"}


def _capped(values: Values, *names: str) -> float | None:
    """A ratio of counters from different passes can come out above 100%."""
    share = values.share(*names)
    return None if share is None else min(share, 1)


def _rounded(value: float | None) -> int | None:
    return round(value) if value else None


def _profile(values: Values, name: str, gpu_name: str | None) -> Profile:
    grid, block = _dims(values, "grid"), _dims(values, "block")
    flops, peaks = ncu_work.scalar_flops(values)
    tensor = ncu_work.tensor_flops(values)
    moved_bytes, peak_rates = ncu_work.traffic(values)
    pipe = "sm__inst_executed_pipe_tensor_op_{}.avg.pct_of_peak_sustained_active"
    return Profile(
        name=name,
        launches=_rounded(values.number("Invocations", values.raw.columns.get("invocations", "1"), whole=True)) or 1,
        grid=grid,
        block=block,
        blocks=math.prod(grid) if grid else _rounded(values("launch__grid_size")),
        threads=math.prod(block) if block else _rounded(values("launch__block_size")),
        gpu_name=gpu_name,
        capability=_capability(values),
        sm_count=_rounded(values("launch__sm_count", "device__attribute_multiprocessor_count")),
        clock_hz=values.clock_hz,
        duration_ns=values.time_s * SECOND if values.time_s else None,
        flops=flops | (tensor[0] if tensor else {}),
        tensor_counted=tensor is not None,
        peak_flops=peaks | (tensor[1] if tensor else {}),
        moved_bytes=moved_bytes,
        dram_written_bytes=values("dram__bytes_write.sum", "dram__bytes_op_write.sum"),
        hit_rates={key: rate for key, name in _HIT_RATES.items() if (rate := _capped(values, name)) is not None},
        peak_bytes_per_s=peak_rates,
        speed_of_light={
            key: share for key, names in _SPEED_OF_LIGHT.items() if (share := _capped(values, *names)) is not None
        },
        tensor_active=values.share(
            f"sm__pipe_tensor_cycles_active.{ELAPSED}", f"sm__pipe_tensor_cycles_active_v2.{ELAPSED}"
        ),
        tensor_type=next((kind for kind, op in _TENSOR_PIPES.items() if values(pipe.format(op))), None),
        fp64_active=values.share(f"sm__pipe_fp64_cycles_active.{ELAPSED}"),
        theoretical_occupancy=values.share("sm__maximum_warps_per_active_cycle_pct"),
        achieved_occupancy=_capped(values, "sm__warps_active.avg.pct_of_peak_sustained_active"),
        block_limits={
            key: round(limit) for key, end in _LIMITS.items() if (limit := values(f"launch__occupancy_limit_{end}"))
        },
        waves=values("launch__waves_per_multiprocessor"),
        stalls=_stalls(values),
        wasted_sector_share=_wasted_sectors(values),
        conflict_share=_conflicts(values),
        spill_share=_local_share(values),
    )


def _ran(values: Values) -> bool:
    """A failed launch has a grid of zeros, and nothing but `nan` for what was to be measured."""
    measured = (text for name, (text, _) in values.raw.cells.items() if not name.startswith(("device__", "launch__")))
    return _dims(values, "grid") != (0, 0, 0) and any(re.search(r"\d", text) for text in measured)


def to_profiles(path: Path, launches: list[RawLaunch]) -> tuple[list[Profile], int]:
    """The launches that ran, and how many failed."""
    numbers = Numbers(text for launch in launches for name, (text, _) in launch.cells.items() if "version" not in name)
    ran = [values for launch in launches if _ran(values := Values(path, launch, numbers))]
    if not ran:
        raise InputError(
            f"{path} has no measured launch: every value is missing or nan; see ncu's errors, and profile again"
        )
    gpu_names = [
        values.raw.columns.get("device name") or values.raw.cells.get("device__attribute_display_name", ("",))[0]
        for values in ran
    ]
    texts = pl.DataFrame({"name": [values.raw.name for values in ran], "gpu": gpu_names}).select(public_text(pl.all()))
    profiles = [_profile(values, name, gpu or None) for values, (name, gpu) in zip(ran, texts.iter_rows(), strict=True)]
    return profiles, len(launches) - len(ran)
