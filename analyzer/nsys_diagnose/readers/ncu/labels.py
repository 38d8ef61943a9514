"""The metric behind each label of Nsight Compute's details page."""

import re
from functools import lru_cache

ELAPSED = "avg.pct_of_peak_sustained_elapsed"

WARP_CYCLES = "smsp__average_warp_latency_per_inst_issued.ratio"
STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"

_LABELS = {
    "Duration": "gpu__time_duration.sum",
    "SM Frequency": "sm__cycles_elapsed.avg.per_second",
    "DRAM Frequency": "dram__cycles_elapsed.avg.per_second",
    "Memory Frequency": "dram__cycles_elapsed.avg.per_second",
    "L2 Cache Frequency": "lts__cycles_elapsed.avg.per_second",
    "L1/TEX Cache Frequency": "l1tex__cycles_elapsed.avg.per_second",
    **dict.fromkeys(("Compute (SM) Throughput", "SOL SM", "SM [%]", "Compute (SM) [%]"), f"sm__throughput.{ELAPSED}"),
    **dict.fromkeys(("SOL Memory", "Memory [%]"), f"gpu__compute_memory_throughput.{ELAPSED}"),
    **dict.fromkeys(("DRAM Throughput", "SOL DRAM", "SOL FB"), f"gpu__dram_throughput.{ELAPSED}"),
    **dict.fromkeys(("L2 Cache Throughput", "SOL L2 Cache", "SOL L2"), f"lts__throughput.{ELAPSED}"),
    **dict.fromkeys(
        ("L1/TEX Cache Throughput", "SOL L1/TEX Cache", "SOL TEX"), "l1tex__throughput.avg.pct_of_peak_sustained_active"
    ),
    "SM: Pipe Tensor Cycles Active": f"sm__pipe_tensor_cycles_active.{ELAPSED}",
    "SM: Pipe Fp64 Cycles Active": f"sm__pipe_fp64_cycles_active.{ELAPSED}",
    "DRAM Bandwidth": "dram__bytes.sum.per_second",
    "Theoretical DRAM Bytes Accessible": "dram__bytes.sum.peak_sustained",
    "L2 active writeback cycles per second": "lts__lts2xbar_cycles_active.sum.per_second",
    "L2 peak writeback cycles": "lts__lts2xbar_cycles_active.sum.peak_sustained",
    "L1/TEX active local/global writeback cycles per second": "l1tex__lsu_writeback_active_mem_lg.sum.per_second",
    "L1/TEX peak local/global writeback cycles": "l1tex__lsu_writeback_active_mem_lg.sum.peak_sustained",
    **dict.fromkeys(("L1/TEX Hit Rate", "L1 Hit Rate"), "l1tex__t_sector_hit_rate.pct"),
    "L2 Hit Rate": "lts__t_sector_hit_rate.pct",
    "Warp Cycles Per Issued Instruction": WARP_CYCLES,
    "Grid Size": "launch__grid_size",
    "Block Size": "launch__block_size",
    "# SMs": "launch__sm_count",
    "Registers Per Thread": "launch__registers_per_thread",
    "Waves Per SM": "launch__waves_per_multiprocessor",
    "Block Limit SM": "launch__occupancy_limit_blocks",
    "Block Limit Registers": "launch__occupancy_limit_registers",
    "Block Limit Shared Mem": "launch__occupancy_limit_shared_mem",
    "Block Limit Warps": "launch__occupancy_limit_warps",
    "Theoretical Occupancy": "sm__maximum_warps_per_active_cycle_pct",
    "Achieved Occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "Average Bytes Per Sector For Global Loads": "smsp__sass_average_data_bytes_per_sector_mem_global_op_ld.ratio",
    "L2 Theoretical Sectors Global Excessive": "derived__memory_l2_theoretical_sectors_global_excessive",
    "L1 Wavefronts Shared Excessive": "derived__memory_l1_wavefronts_shared_excessive",
    "Local Memory Spilling Requests": "derived__local_spilling_requests",
}
_TENSOR_SUFFIXES = {
    "Tensor Operations Per Cycle": "per_cycle_elapsed",
    "Theoretical Tensor Operations": "peak_sustained",
}


@lru_cache(maxsize=2**12)  # every block of a long file has the same labels
def metric_of(label: str, unit: str, item: str) -> str | None:
    """`label` is a label, a metric's name, or `Label (name)`. `item` is the row's Body Item Label."""
    if named := re.fullmatch(r"(?:.* \()?([\w.:]*(?:__|memory_l\d_)[\w.:]+)\)?", label):
        return named[1]
    if label == "Memory Throughput":  # a percentage in one section, and a byte rate in another
        return f"gpu__compute_memory_throughput.{ELAPSED}" if unit == "%" else "dram__bytes.sum.per_second"
    if op := re.fullmatch(r"Theoretical Predicated-On (\w+) Thread Instructions Executed", label):
        return f"sm__sass_thread_inst_executed_op_{op[1].lower()}_pred_on.sum.peak_sustained"
    if op := re.fullmatch(r"Predicated-On (\w+) Thread Instructions Executed Per Cycle", label):
        return f"smsp__sass_thread_inst_executed_op_{op[1].lower()}_pred_on.sum.per_cycle_elapsed"
    if op := re.fullmatch(r"(Theoretical )?Predicated-On ([DFH]FMA) Operations( Per Cycle)?", label):
        return f"derived__{'sm' if op[1] else 'smsp'}__sass_thread_inst_executed_op_{op[2].lower()}_pred_on_flops"
    if stall := re.fullmatch(r"Stall ([\w ]+)|(Selected)", label):
        return STALL.format((stall[1] or stall[2]).lower().replace(" ", "_"))
    if label in _TENSOR_SUFFIXES and (path := re.search(r"\(((?:Op|Src):.*)\)", item)):
        return f"sm__ops_path_tensor_{re.sub(r'[ :,]+', '_', path[1].lower())}.sum.{_TENSOR_SUFFIXES[label]}"
    return _LABELS.get(label)
