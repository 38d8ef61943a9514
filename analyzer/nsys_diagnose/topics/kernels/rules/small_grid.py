"""Fewer blocks than the GPU has SMs."""

import re

from nsys_diagnose.catalogue.meanings import CUDNN_HELPER_KERNEL, WEIGHT_REDUCTION_KERNEL, is_library
from nsys_diagnose.core import units
from nsys_diagnose.hardware.occupancy import WARP_THREADS
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.topics.kernels import roofline
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule

MIN_FILL = 0.75  # libraries leave this much of the GPU idle on purpose, for better tiles
FULL_BLOCK_THREADS = 128
_MORE_THREADS = ("Split the work over many more threads: several blocks for each SM, of 128 threads or more each.",)
_BY_WIDTH = (
    "A norm's weight gradient has its blocks by the layer's width, so a larger batch adds none: use a fused norm, "
    "or compile the model.",
)
_OF_A_LIBRARY = ("A library chooses its own grid: give each call more data, or make the calls on several streams.",)


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    if (fill := group.sm_fill) is None:
        return None
    if fill >= MIN_FILL or run.traits.runs_by_sample(group):
        return NO_HEADROOM
    if re.search(CUDNN_HELPER_KERNEL, group.name):
        return NO_HEADROOM  # its grid does not follow the problem's size
    note = f"{units.count(group.blocks or 0, 'block')} for {group.sm_count} SMs"
    # A library's block keeps its SM busy. One of the program's own may have too few threads even for that.
    threads = 0 if is_library(group.name) else group.block_threads
    room = WARP_THREADS * ((group.gpu and group.gpu.max_warps) or 0)
    if 0 < threads < room:
        fill, note = fill * threads / room, f"{note}, of {units.count(threads, 'thread')} where an SM holds {room:,}"
    share = min(1 - fill, roofline.headroom(group.profile))
    advice = _OF_A_LIBRARY if is_library(group.name) and not run.program.framework.runs_models else None
    if run.program.framework.name == "PyTorch" and WEIGHT_REDUCTION_KERNEL.search(group.name):
        advice = _BY_WIDTH
    if 0 < threads < FULL_BLOCK_THREADS and not run.program.framework.runs_models:
        advice = _MORE_THREADS
    return Headroom(share, note, {"block_count": group.blocks or 0, "sm_count": group.sm_count or 0}, advice=advice)


RULE = KernelRule(
    id="small-grid",
    name="Grids too small",
    title="Launch enough blocks to fill the GPU",
    seen="with so few blocks that over a quarter of the SMs get none",
    why="A block runs on one SM, so the other SMs have nothing of this kernel to run.",
    advice={
        "PyTorch": ("Use a larger batch, or join small operations into one (`torch.bmm`, `torch._foreach_*`).",),
        "JAX": ("Use a larger batch, or `jax.vmap` over independent problems.",),
        PLAIN_CUDA: ("Split the work over more, smaller blocks, or run independent kernels on several streams.",),
    },
    confirm="Launch as many blocks as there are SMs, each with today's work: that should take hardly any longer.",
    headroom=_headroom,
    needs="each kernel's grid, and the GPU's number of SMs",
)
