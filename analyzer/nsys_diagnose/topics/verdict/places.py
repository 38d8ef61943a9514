"""Which of the window's loops, passes and pauses a finding is in, and whether it happens only once."""

from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames, units
from nsys_diagnose.core.arrays import columns
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import largest, sums
from nsys_diagnose.findings import names
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Detection
from nsys_diagnose.model.causes import BUSY_REASONS
from nsys_diagnose.model.fixes import savings_of, work_of
from nsys_diagnose.model.ledger import reasons_of
from nsys_diagnose.program.labelling import Kind
from nsys_diagnose.program.window import Stretch, Window

MIN_NAMED_SHARE = 0.1  # of a finding's cost
MIN_STEPS = 3  # with fewer, a gap in one step may be a gap in every other
_ONLY_LOOP = "the loop"


class Place(NamedTuple):
    loop: int | None = None
    sentence: str = ""


def stretch_name(window: Window, stretch: Stretch) -> str:
    segment = stretch.segment
    loop = (
        f"loop {segment.number}" if len({own.segment.number for own in window.stretches} - {None}) > 1 else _ONLY_LOOP
    )
    if segment.loop:
        label = f"\u201c{names.range(segment.loop.label)}\u201d, " if segment.loop.label else ""
        first = next(
            own.segment.loop for own in window.stretches if own.segment.loop and own.segment.number == segment.number
        )
        return f"{loop} ({label}steps of {units.duration(first.step_ns)})" if loop != _ONLY_LOOP else loop
    return f"a pause in {loop}" if segment.kind == Kind.PAUSE else "work in which no loop was found"


def _cost_ns(detection: Detection, stretch: Window) -> int:
    if cost := detection.cost:
        return cost.in_stretch_ns(stretch)
    if work_of(detection.recommendation.fixes) != 1:
        return 0  # another batch changes every step, and has no cost to place
    if not (kernels := detection.recommendation.kernels):
        return stretch.time_ns(detection.cause)
    grids = [saving.grid for saving in savings_of(detection.recommendation.fixes)]
    changed = pl.col("name").is_in(kernels) & (pl.col("grid").is_in(grids) if grids else pl.lit(True))
    named = (frames.filtered(gpu.ops.select("name", "grid", "start_ns", "end_ns"), changed) for gpu in stretch.gpus)
    return sum(blocks.summed(np.subtract, *columns(ops, "end_ns", "start_ns")) for ops in named)


def _one_gap(window: Window, detection: Detection) -> str:
    gpu, cost = window.leader, detection.cost
    if gpu is None or cost is None or gpu.step_count < MIN_STEPS:
        return ""
    idle = [reason for reason in reasons_of(cost.causes) if reason not in BUSY_REASONS]
    gap = Spans.merge(cost.pieces(gpu, reason).longest(1) for reason in idle).longest(1)
    if gap.total_ns * len(
        window.gpus
    ) <= MAJORITY_SHARE * cost.total_ns or gap.total_ns <= MAJORITY_SHARE * cost.on_gpu_ns(gpu, *cost.causes):
        return ""
    return " Most of it is a single gap: if that does not recur, a longer run gains less."


def place_of(window: Window, detection: Detection) -> Place:
    once = _one_gap(window, detection)
    costs_ns = [(own, _cost_ns(detection, own.window)) for own in window.stretches]
    by_name = sums((stretch_name(window, own), cost_ns) for own, cost_ns in costs_ns)
    if not (total_ns := sum(by_name.values())):
        return Place(None, once)
    by_loop = sums((own.segment.number or 0, cost_ns) for own, cost_ns in costs_ns)
    [(loop, _)] = largest(by_loop, 1)
    shares = [(name, time_ns / total_ns) for name, time_ns in largest(by_name, 2)]
    if shares[0][0].startswith(_ONLY_LOOP) and shares[0][1] > MAJORITY_SHARE:
        return Place(loop or None, once)
    if shares[0][1] > 1 - MIN_NAMED_SHARE:
        where = f"It is {'' if shares[0][1] == 1 else 'nearly all '}in {shares[0][0]}."
    else:
        listed = (f"{units.percent(share)} is in {name}" for name, share in shares)
        is_part = detection.cost is not None and detection.cost_ns > detection.cost.total_ns
        where = f"Of {'the part outside kernels' if is_part else 'that time'}, {' and '.join(listed)}."
    return Place(loop or None, f" {where}{once}")
