"""Blocks whose size is no multiple of 32 leave lanes of their last warp empty."""

import math

from nsys_diagnose.catalogue.meanings import is_library
from nsys_diagnose.core import units
from nsys_diagnose.hardware.occupancy import WARP_THREADS
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.topics.kernels import roofline
from nsys_diagnose.topics.kernels.groups import KernelGroup
from nsys_diagnose.topics.kernels.rules.base import NO_HEADROOM, Headroom, KernelNeeds, KernelRule

MIN_WASTE = 0.2  # a kernel rarely shows a smaller loss of lanes in its time


def _headroom(group: KernelGroup, run: KernelNeeds) -> Headroom | None:
    profile = group.profile
    if not (threads := group.block_threads or (profile.threads if profile else None)):
        return None
    waste = 1 - threads / (WARP_THREADS * math.ceil(threads / WARP_THREADS))
    # A library chose its own block, and one thread in one block has nothing to share a warp with.
    if waste < MIN_WASTE or is_library(group.name) or (group.blocks or 1) * threads <= WARP_THREADS:
        return NO_HEADROOM
    note = f"blocks of {units.count(threads, 'thread')} leave {units.percent(waste)} of the lanes empty"
    share = min(waste, roofline.headroom(profile, only_essential=True))
    return Headroom(share, note, {"block_threads": threads, "empty_share": waste})


RULE = KernelRule(
    id="partial-warps",
    name="Partly empty warps",
    title="Make block sizes a multiple of 32",
    seen="with blocks that leave warps part empty",
    why="A warp takes as long with one thread as with 32.",
    advice={
        "OpenACC": ("Set `vector_length` to 128, and `collapse` loops that are too short to fill it.",),
        "OpenMP": ("Set `thread_limit` to 128, and `collapse` loops that are too short to fill it.",),
        PLAIN_CUDA: ("Launch 128 or 256 threads a block, with the fastest-varying index along `threadIdx.x`.",),
    },
    confirm="Try a few multiples of 32, and compare the kernel's time.",
    headroom=_headroom,
)
