"""A last wave of blocks, or the edge tiles of a matrix, that are mostly empty."""

import math
import re

from nsys_diagnose import units
from nsys_diagnose.kernels import families
from nsys_diagnose.kernels.groups import Group
from nsys_diagnose.rules.kernels.base import FINE, KernelRule, Loss
from nsys_diagnose.study import PLAIN_CUDA, Study

MIN_WASTE = 0.15  # blocks never take exactly equal time, which fills in smaller holes
# PyTorch's emit_nvtx(record_shapes=True) gives the operands: the last two are [..., m, k] and [..., k, n].
_OPERANDS = re.compile(r"^aten::(?:add|b|badd)?b?mm\b.*\[(?:\d+, )?(\d+), (\d+)\], \[(?:\d+, )?\2, (\d+)\]")


def _tile_loss(study: Study, group: Group) -> Loss:
    if not (tile := families.tile(group.name)) or not (path := study.launch_path(group)):
        return FINE
    if not (operands := _OPERANDS.match(path[-1])):
        return FINE
    rows, columns = int(operands[1]), int(operands[3])
    # Libraries may transpose the problem, so take the kinder orientation.
    padded = min(math.ceil(rows / a) * a * math.ceil(columns / b) * b for a, b in (tile, tile[::-1]))
    waste = 1 - rows * columns / max(padded, 1)
    return Loss(
        waste, f"a {rows} by {columns} result in tiles of {tile[0]} by {tile[1]}: {units.percent(waste)} is padding"
    )


def _wave_loss(group: Group) -> Loss:
    if not group.blocks or not group.sm_count or group.blocks <= group.sm_count:
        return FINE
    # Blocks on one SM share its units, so what counts is how many more the fullest SM gets than the average one.
    each = group.blocks / group.sm_count
    waste = 1 - each / math.ceil(each)
    return Loss(
        waste, f"{group.blocks:,} blocks on {group.sm_count} SMs: the last round leaves {units.percent(waste)} unused"
    )


def _judge(study: Study, group: Group) -> Loss | None:
    if not group.blocks or not group.sm_count:
        return None
    worst = max(_wave_loss(group), _tile_loss(study, group))
    return worst if worst.share >= MIN_WASTE else FINE


RULE = KernelRule(
    id="quantisation",
    name="Wave and tile quantisation",
    title="Choose sizes that fill whole waves and tiles",
    seen="with a partly empty last wave or edge tiles",
    why="A partial wave of blocks takes as long as a full one, and a partial tile as long as a whole one.",
    advice={
        PLAIN_CUDA: (
            "Make matrix dimensions and the batch multiples of the tile (64 or 128), and the number of blocks a "
            "multiple of the SM count, or many times it.",
        )
    },
    confirm="Grow the size to the next multiple: the kernel should take no longer, and do more.",
    judge=_judge,
)
