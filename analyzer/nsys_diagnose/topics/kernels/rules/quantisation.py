"""A last wave of blocks, or the edge tiles of a matrix, that are mostly empty."""

import math
import re

from nsys_diagnose.catalogue import families
from nsys_diagnose.catalogue.families import Family
from nsys_diagnose.catalogue.meanings import is_library
from nsys_diagnose.core import units
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.core.once import once
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.launches import NO_THREAD
from nsys_diagnose.findings.rule import MAJORITY_SHARE
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule

MIN_WASTE = 0.15  # blocks never take exactly equal time, which fills in smaller holes
# These wait for DRAM, which all SMs share, so a partial wave runs faster than a full one.
_STREAMING = (Family.OPTIMIZER, Family.POINTWISE, Family.NORMALISATION, Family.DATA_MOVEMENT, Family.POOLING)
_WHOLE_WAVES = ("Make the number of blocks a multiple of the SM count, or many times it.",)
_WAVES_OF_TILES = (
    "The library launches a block for each tile of the result: choose sizes, or a batch, that make the number of "
    "blocks a multiple of the SM count, or many times it.",
)
_WHOLE_TILES = ("Make the result's dimensions multiples of the tile.",)
# PyTorch's emit_nvtx(record_shapes=True) gives the operands: the last two are [..., m, k] and [..., k, n].
_OPERANDS = re.compile(r"^aten::(?:add|b|badd)?b?mm\b.*\[(?:\d+, )?(\d+), (\d+)\], \[(?:\d+, )?\2, (\d+)\]")


def _tile_loss(group: KernelGroup, timeline: Timeline) -> Headroom:
    if not (tile := families.tile(group.name)) or group.longest is None or timeline.host.ranges.is_empty():
        return NO_HEADROOM
    index, row = group.longest
    thread, launch_ns = timeline.gpus[index].ops.select("thread", "launch_ns").row(row)
    path = timeline.threads.ranges_at(thread, launch_ns)["name"].to_list() if thread != NO_THREAD else []
    if not path or not (operands := _OPERANDS.match(path[-1])):
        return NO_HEADROOM
    rows, columns = int(operands[1]), int(operands[3])
    # Libraries may transpose the problem, so take the kinder orientation.
    padded = min(math.ceil(rows / a) * a * math.ceil(columns / b) * b for a, b in (tile, tile[::-1]))
    waste = 1 - rows * columns / max(padded, 1)
    tiled = f"a {rows} by {columns} result in tiles of {tile[0]} by {tile[1]}"
    note = f"{tiled}: {units.percent(waste)} of the work is padding"
    return Headroom(waste, note, {"padding_share": waste}, advice=_WHOLE_TILES)


@once
def _by_name(run: KernelNeeds) -> dict[str, list[KernelGroup]]:
    return grouped((own.name, own) for own in run.kernels.groups if own.count and own.blocks)


def _has_no_step(group: KernelGroup, run: KernelNeeds, waves: int) -> bool:
    """Whether the same kernel, with a few blocks fewer and so a wave less, takes nearly as long."""
    whole = waves * (group.sm_count or 0)
    even = [own for own in _by_name(run).get(group.name, ()) if (1 - MIN_WASTE) * whole < (own.blocks or 0) <= whole]
    if not (even and group.count):
        return False
    ratio = group.total_ns / group.count / max(sum(own.total_ns for own in even) / sum(own.count for own in even), 1)
    return abs(ratio - 1) < MAJORITY_SHARE / waves


def _wave_loss(group: KernelGroup, run: KernelNeeds) -> Headroom:
    if not group.blocks or not group.sm_count or group.blocks <= group.sm_count or group.family in _STREAMING:
        return NO_HEADROOM
    is_tuned = group.family in families.MATRIX_FAMILIES and is_library(group.name)
    if not is_tuned and (group.waves or 2) <= 1:
        return NO_HEADROOM  # all its blocks are resident at once, and rarely keep an SM busy alone
    # Blocks on one SM share its units, so what counts is how many more the fullest SM gets than the average one.
    each = group.blocks / group.sm_count
    waste = 1 - each / math.ceil(each)
    if waste < MIN_WASTE or _has_no_step(group, run, math.floor(each)):
        return NO_HEADROOM
    return Headroom(
        waste,
        f"{group.blocks:,} blocks on {group.sm_count} SMs: the fullest SM gets {math.ceil(each):,} and the average "
        f"one {each:,.2f}, which wastes {units.percent(waste)} of SM time",
        {"block_count": group.blocks, "sm_count": group.sm_count, "unused_share": waste},
        advice=_WAVES_OF_TILES if is_tuned else None,
    )


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    if not group.blocks or not group.sm_count:
        return None
    if run.traits.runs_by_sample(group):
        return NO_HEADROOM
    worst = max(_wave_loss(group, run), _tile_loss(group, run.timeline), key=lambda headroom: headroom.share)
    return worst if worst.share >= MIN_WASTE else NO_HEADROOM


RULE = KernelRule(
    id="quantisation",
    name="Wave and tile quantisation",
    title="Avoid wave and tile quantisation",
    seen="with blocks that divide unevenly among the SMs, or partly empty edge tiles",
    why="A kernel lasts until its fullest SM is done, and a partial tile takes as long as a whole one.",
    advice=_WHOLE_WAVES,
    confirm="Grow the size to the next multiple: the kernel should take no longer, and do more.",
    headroom=_headroom,
)
