"""Arithmetic, traffic and their peaks, from one launch's counters."""

import re

from nsys_diagnose.readers.ncu.labels import ELAPSED
from nsys_diagnose.readers.ncu.values import Values, first, product, ratio, total

SECTOR_BYTES = 32
L1_WRITEBACK_BYTES = 128
MIN_PEAK_SHARE = 0.005  # percentages have two decimals, so a smaller one gives the peak to worse than 1%

# FLOPs for each instruction: add, multiply, fused multiply-add. Half precision works on two lanes.
_SCALAR = {"fp64": ("d", (1, 1, 2)), "fp32": ("f", (1, 1, 2)), "fp16": ("h", (2, 2, 4))}
_PACKED_FP32 = {"fadd2": 2, "fmul2": 2, "ffma2": 4}  # on compute capability 10
_TENSOR_PATH = re.compile(r"sm__ops_path_tensor_((?:op_\w+?_)?src_\w+)\.sum(\.per_second|\.per_cycle_elapsed)?")


def _instructions(values: Values, op: str) -> float | None:
    return values.summed(*(f"{unit}__sass_thread_inst_executed_op_{op}_pred_on" for unit in ("sm", "smsp")))


def _fma_flops(values: Values, unit: str, letter: str, lanes: int) -> float | None:
    """FLOPs a cycle from the derived metric, for pages that show only that."""
    return values(
        *(f"derived__{unit}__sass_thread_inst_executed_op_{letter}fma_pred_on_{end}" for end in (f"x{lanes}", "flops"))
    )


def scalar_flops(values: Values) -> tuple[dict[str, float], dict[str, float]]:
    """FLOPs and peak FLOP/s by precision, off the tensor cores."""
    flops, peaks = {}, {}
    for precision, (letter, weights) in _SCALAR.items():
        add, multiply, fused = (
            product(_instructions(values, letter + op), weight)
            for op, weight in zip(("add", "mul", "fma"), weights, strict=True)
        )
        fused = first(fused, product(_fma_flops(values, "smsp", letter, weights[2]), values.clock_hz, values.time_s))
        if precision == "fp16":  # some versions count only the fused form
            add, multiply = add or 0, multiply or 0
        if (count := total(add, multiply, fused)) is not None:
            packed = _PACKED_FP32 if precision == "fp32" else {}
            flops[precision] = count + sum((_instructions(values, op) or 0) * weight for op, weight in packed.items())
        sustained = values(f"sm__sass_thread_inst_executed_op_{letter}fma_pred_on.sum.peak_sustained")
        per_cycle = first(product(sustained, weights[2]), _fma_flops(values, "sm", letter, weights[2]))
        if peak := product(per_cycle, values.clock_hz):
            peaks[precision] = peak
    return flops, peaks


def _ancestors(path: str) -> set[str]:
    """The totals of which this path is a part: without its instruction, its destination type or its sparsity."""
    totals = {path}
    for part in (r"^op_\w+?_(?=src_)", r"_sparsity_(on|off)$", r"_dst_[a-z]+\d+"):
        totals |= {re.sub(part, "", total_path) for total_path in totals}
    return totals - {path}


def tensor_flops(values: Values) -> tuple[dict[str, float], dict[str, float]] | None:
    """As `scalar_flops`, for the types that did any work. None if the report has no tensor op counters."""
    paths = {match[1] for name in values.raw.cells if (match := _TENSOR_PATH.fullmatch(name))}
    counts = {
        path: count for path in sorted(paths) if (count := values.summed(f"sm__ops_path_tensor_{path}")) is not None
    }
    flops: dict[str, float] = {}
    peaks: dict[str, float] = {}
    for path, count in counts.items():
        key = "tensor_" + re.sub(r".*src_|_(dst|sparsity)_.*", "", path).replace("fp16_bf16_tf32", "fp16")
        key = key.replace("fp4_fp6_fp8", "fp8").replace("fp4_fp6", "fp4")
        if count and not _ancestors(path) & counts.keys():
            flops[key] = flops.get(key, 0) + count
        # The peak of a total is the sparse one, so only a path that ran dense can give the roof.
        dense = path.endswith("_sparsity_off") or (path == "src_fp64")
        peak = product(values(f"sm__ops_path_tensor_{path}.sum.peak_sustained"), values.clock_hz)
        if count and dense and peak:
            peaks[key] = max(peaks.get(key, 0), peak)
    return (flops, peaks) if counts else None


def _dram(values: Values) -> tuple[float | None, float | None]:
    moved_bytes = first(
        values("dram__bytes.sum"),
        total(*(values(f"dram__bytes_{way}.sum", f"dram__bytes_op_{way}.sum") for way in ("read", "write"))),
        values.summed("dram__bytes"),
        product(total(values("dram__sectors_read.sum"), values("dram__sectors_write.sum")), SECTOR_BYTES),
    )
    memory_hz = product(values("device__attribute_memory_clock_rate"), 1000)
    peak = first(
        product(values("dram__bytes.sum.peak_sustained"), values("dram__cycles_elapsed.avg.per_second")),
        product(memory_hz, 2, ratio(values("device__attribute_global_memory_bus_width"), 8)),
        ratio(ratio(moved_bytes, values.time_s), values.share(f"gpu__dram_throughput.{ELAPSED}")),
    )
    return moved_bytes, peak


def _cache(values: Values, unit: str, counters: tuple[str, ...], width_bytes: int) -> tuple[float | None, float | None]:
    """Writeback traffic where the report has it with its peak; else all requested bytes, with the peak of those."""
    clock_hz = values(f"{unit}__cycles_elapsed.avg.per_second") or (values.clock_hz if unit == "l1tex" else None)
    moved_bytes = product(values.summed(*counters), width_bytes)
    peak = product(values(*(f"{counter}.sum.peak_sustained" for counter in counters)), width_bytes, clock_hz)
    if moved_bytes is not None and peak:
        return moved_bytes, peak
    moved_bytes = first(values(f"{unit}__t_bytes.sum"), product(values(f"{unit}__t_sectors.sum"), SECTOR_BYTES))
    # A counter's mean over the units, and its sum, are the same share of their peaks.
    names = (
        f"{unit}__t_{what}.{end}" for what in ("sectors", "bytes") for end in (ELAPSED, ELAPSED.replace("avg", "sum"))
    )
    share = values.share(*names) or 0
    return moved_bytes, ratio(ratio(moved_bytes, values.time_s), share) if share >= MIN_PEAK_SHARE else None


def traffic(values: Values) -> tuple[dict[str, float], dict[str, float]]:
    """Bytes and peak bytes a second, by memory level."""
    writebacks = ("l1tex__lsu_writeback_active_mem_lg", "l1tex__lsu_writeback_active_mem_lgds")
    levels = {
        "dram": _dram(values),
        "l2": _cache(values, "lts", ("lts__lts2xbar_cycles_active",), SECTOR_BYTES),
        "l1": _cache(values, "l1tex", writebacks, L1_WRITEBACK_BYTES),
    }
    return (
        {level: moved for level, (moved, _) in levels.items() if moved is not None},
        {level: peak for level, (_, peak) in levels.items() if peak},
    )
