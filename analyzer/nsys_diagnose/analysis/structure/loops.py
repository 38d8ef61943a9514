"""Find the program's loop, from NVTX or from the kernel sequence, and time its steps on the GPU."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from nsys_diagnose.analysis.structure.periods import (
    MIN_REPEATS,
    Period,
    kernel_period,
    nvtx_period,
    openings,
    usual_length,
)
from nsys_diagnose.analysis.structure.sequence import LaunchSequence
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.model import catalogue

MIN_WORK_SHARE = 0.25  # of the kernel time; a loop of tiny set-up kernels beside one long kernel is not the job
ONE_PASS_SHARE = 0.75  # repeats that lie this much within one forward or backward pass are its layers

Source = Literal["nvtx", "kernels"]


@dataclass(frozen=True)
class Loop:
    source: Source
    period: Period
    cuts: Ints
    """Positions in the sequence at which a step of any kind opens, such as a validation batch."""
    starts_ns: Ints
    """When the first kernel launched in each step began to run."""


def _timed(sequence: LaunchSequence, source: Source, period: Period, cuts: Ints) -> Loop:
    last = min(int(period.positions[-1]) + period.length, len(sequence))
    starts_ns = np.minimum.reduceat(column(sequence.kernels, "start_ns")[:last], period.positions)
    return Loop(source, period, cuts, np.unique(starts_ns))


def loop_from_marker(sequence: LaunchSequence, ranges: pl.DataFrame, marker: str) -> Loop | None:
    """The loop whose steps the user says these ranges open, regular or not."""
    positions = openings(sequence, sequence.process_ranges(ranges))
    if len(positions) < 2:
        return None
    return _timed(sequence, "nvtx", Period(marker, positions, usual_length(positions), 1.0), positions)


def _is_main_loop(sequence: LaunchSequence, passes: pl.DataFrame, period: Period) -> bool:
    if len(period.positions) < MIN_REPEATS:
        return False
    time_ns = sequence.time_ns
    if time_ns[period.positions[0] : period.positions[-1] + period.length].sum() < MIN_WORK_SHARE * time_ns.sum():
        return False
    opened_ns = sequence.launch_ns[period.positions]
    inside = np.searchsorted(opened_ns, column(passes, "end_ns")) - np.searchsorted(
        opened_ns, column(passes, "start_ns")
    )
    return bool(inside.max(initial=0) < ONE_PASS_SHARE * len(opened_ns))


def find_loop(sequence: LaunchSequence, ranges: pl.DataFrame) -> Loop | None:
    if len(sequence) < MIN_REPEATS:
        return None
    ranges = sequence.process_ranges(ranges)
    passes = catalogue.named(ranges, "label", catalogue.SINGLE_PASS_RANGE)
    if (period := nvtx_period(sequence, ranges)) and _is_main_loop(sequence, passes, period):
        return _timed(sequence, "nvtx", period, period.positions)
    if (kernel_loop := kernel_period(sequence)) and _is_main_loop(sequence, passes, kernel_loop[0]):
        return _timed(sequence, "kernels", *kernel_loop)
    return None
