"""A simulated Nsight Compute CSV (the raw page) for a workload's kernels, with counters that fit their times."""

import csv
from pathlib import Path

from sample_traces.simulator.cuda import Kernel
from sample_traces.simulator.model import build_model, use_of
from sample_traces.simulator.recording import GPU_NAME
from sample_traces.simulator.workload import Workload

SMS, CLOCK_HZ, DRAM_BYTES_PER_CYCLE, DRAM_HZ, L2_SLICES = 108, 1.41e9, 1280, 1.215e9, 80
ELAPSED = "avg.pct_of_peak_sustained_elapsed"
BF16 = "sm__ops_path_tensor_src_bf16_dst_fp32_sparsity_off.sum"
FP32 = "sm__sass_thread_inst_executed_op_{}_pred_on.sum"


def metrics(kernel: Kernel) -> dict[str, tuple[str, float]]:
    """Unit and value by metric name."""
    use = use_of(kernel)
    time_s = kernel.time_ns / 1e9
    cycles = time_s * CLOCK_HZ * SMS
    return {
        "gpu__time_duration.sum": ("ns", round(kernel.time_ns)),
        "launch__sm_count": ("SM", SMS),
        "sm__cycles_elapsed.avg.per_second": ("hz", CLOCK_HZ),
        "dram__cycles_elapsed.avg.per_second": ("hz", DRAM_HZ),
        "lts__cycles_elapsed.avg.per_second": ("hz", CLOCK_HZ),
        "dram__bytes.sum": ("byte", round(use.dram * DRAM_BYTES_PER_CYCLE * DRAM_HZ * time_s)),
        "dram__bytes.sum.peak_sustained": ("byte/cycle", DRAM_BYTES_PER_CYCLE),
        "lts__lts2xbar_cycles_active.sum.per_second": ("hz", use.l2 * L2_SLICES * CLOCK_HZ),
        "lts__lts2xbar_cycles_active.sum.peak_sustained": ("", L2_SLICES),
        FP32.format("fadd"): ("inst", 0),
        FP32.format("fmul"): ("inst", 0),
        FP32.format("ffma"): ("inst", round(use.fp32 * 64 * cycles)),
        BF16: ("", round(use.tensor * 2048 * cycles)),
        f"{BF16}.peak_sustained": ("", 2048 * SMS),
        f"sm__throughput.{ELAPSED}": ("%", 100 * max(use.tensor, use.fp32, use.dram / 4)),
        f"gpu__compute_memory_throughput.{ELAPSED}": ("%", 100 * max(use.dram, use.l2)),
        f"gpu__dram_throughput.{ELAPSED}": ("%", 100 * use.dram),
        f"lts__throughput.{ELAPSED}": ("%", 100 * use.l2),
        "sm__maximum_warps_per_active_cycle_pct": ("%", 100 * use.occupancy),
    }


def counter_rows(workload: Workload) -> list[list[str]]:
    model = build_model(workload)
    kernels = list({kernel.name: kernel for kernel in model.forward + model.backward + model.update}.values())
    first = metrics(kernels[0])
    headings = ["ID", "Kernel Name", "Block Size", "Grid Size", "CC", "device__attribute_display_name"]
    rows = [[*headings, *first], [""] * len(headings) + [unit for unit, _ in first.values()]]
    for number, kernel in enumerate(kernels):
        # Nsight Compute drops namespaces and casts from names.
        name = kernel.name.replace("at::native::", "").replace("(int)", "")
        sizes = [f"({size}, 1, 1)" for size in (kernel.shape.threads, kernel.shape.blocks)]
        values = [f"{value:,}" if isinstance(value, int) else f"{value:,.2f}" for _, value in metrics(kernel).values()]
        rows.append([str(number), name, *sizes, "8.0", GPU_NAME, *values])
    return rows


def write_counters(workload: Workload, path: Path) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        file.write("==PROF== Simulated counters: no GPU ran.\n")
        csv.writer(file, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(counter_rows(workload))
    return path
