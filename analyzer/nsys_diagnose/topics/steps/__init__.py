"""The shape of the run: its GPUs, segments, steps, ranges and critical path."""

from functools import partial
from typing import Protocol

from nsys_diagnose.findings import names
from nsys_diagnose.findings.rule import Section
from nsys_diagnose.model.figures import total_ledger
from nsys_diagnose.model.memory import Memory
from nsys_diagnose.model.result import DiagnosisFields, NvtxRange
from nsys_diagnose.program.range_totals import range_totals
from nsys_diagnose.topics.steps import paced_loop
from nsys_diagnose.topics.steps.critical_path import path_table
from nsys_diagnose.topics.steps.segments import device_row, phase_table, segment_table
from nsys_diagnose.topics.steps.slow import StepNeeds
from nsys_diagnose.topics.steps.steps import step_table
from nsys_diagnose.topics.verdict.verdict import VerdictNeeds, limit_of

RULES = (paced_loop.RULE,)
MAX_RANGES = 200  # names; programs that put values into names can have millions


def _ranges(run: StepNeeds) -> tuple[NvtxRange, ...]:
    totals = range_totals(run.timeline, run.window).head(MAX_RANGES)
    return tuple(
        NvtxRange(name=names.range(label), count=count, host_ns=host_ns, gpu_ns=gpu_ns, idle_ns=idle_ns)
        for label, count, host_ns, gpu_ns, idle_ns in totals.iter_rows()
    )


class ShapeNeeds(StepNeeds, VerdictNeeds, Protocol):
    memory: dict[int, Memory]


def section(run: ShapeNeeds) -> Section:
    devices = tuple(device_row(gpu, run.memory.get(gpu.index)) for gpu in run.window.gpus)
    steps, ranges = step_table(run), _ranges(run)  # before the verdict, which waits for every rule
    limit = limit_of(run) if len(run.window.gpus) == 1 else None
    return partial(
        DiagnosisFields,
        devices=devices,
        ledger_ns=total_ledger(devices),
        steps=steps,
        phases=phase_table(run.window, run.lost, limit),
        segments=segment_table(run.window, run.timeline, limit),
        nvtx_ranges=ranges,
        critical_path=path_table(run.window, run.critical_path),
    )
