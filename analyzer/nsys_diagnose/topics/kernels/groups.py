"""The trace's launches grouped by kernel and configuration, joined to Nsight Compute's profiles of them."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from nsys_diagnose.catalogue.families import Family, family
from nsys_diagnose.catalogue.kernel_names import function_name, join_key, qualified_name
from nsys_diagnose.catalogue.meanings import CUDNN_FFT_KERNEL, SPLIT_K_KERNEL
from nsys_diagnose.core import blocks, units
from nsys_diagnose.core.arrays import Flags, Ints, among, categories, column
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.core.units import US
from nsys_diagnose.events.launches import rows_by_stream
from nsys_diagnose.hardware import occupancy
from nsys_diagnose.hardware.peaks import flops_per_clock, top_clock_hz
from nsys_diagnose.model.profile import Dims, Profile
from nsys_diagnose.model.trace import KERNEL_KINDS, Gpu, OpKind, block_counts, unpack_block, unpack_grid
from nsys_diagnose.program.like_kernels import LIKE
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.kernels import roofline
from nsys_diagnose.topics.kernels.roofline import completed

UNKNOWN_CLOCK_RATIO = 2.75  # the widest seen between a GPU's top clock and the base one that ncu pins: a T4's
TIME_TOLERANCE = 2  # beyond what clocks explain; real pairs of one problem were up to 1.9 times apart
OVERBOOST = 1.4  # a laptop GPU can run this far above the clock that its export gives
MEASURING_NS = 10 * US  # kernels of 2 us take 5 under ncu
REFILL_NS = 150 * US  # ncu flushes the caches, and the slowest DRAM takes this long to fill its L2 again

LONE_OVERRUN_RATIO = 5  # with no steps to go by; one grid also serves products that are four times as deep
MIN_OVERRUN_STEPS, OVERRUN_RATIO = 4, 2  # with fewer steps, or a smaller ratio, a long launch may be a usual one
MAX_CHAIN_RATIO = 8  # of two pointwise kernels' times on one tensor, from a narrow fill to four wide operands
MAX_UNLIKE_GRID_RATIO = 8  # between templates, whose blocks take from 128 to 1,024 elements
MAX_GRID_RATIO = 3  # of their grids, if they are of one template: a thread takes twice as much of a narrow type
_PARTS_OF = {Family.REDUCTION: (SPLIT_K_KERNEL, Family.MATMUL), Family.FFT: (CUDNN_FFT_KERNEL, Family.CONVOLUTION)}


@dataclass
class KernelGroup:
    """Launches of one kernel with one grid and block, on one model of GPU."""

    name: str
    family: Family
    gpu: Gpu | None = None
    """None for a kernel that only Nsight Compute saw."""
    packed: tuple[int, int] = (0, 0)
    """The trace's `grid` and `block`."""
    longest: tuple[int, int] | None = None
    """The GPU index and the row of its longest launch."""
    count: int = 0
    total_ns: int = 0
    """In the window, over all GPUs of that model."""
    chained_ns: int = 0
    """Of that, the launches that directly follow a pointwise kernel on their stream."""
    early_ns: int = 0
    """Of that, what went by while the collective before it on its stream still ran: launched early, it only waited."""
    longest_ns: int = 0
    overrun_ns: int = 0
    """By how much one launch outlasts all of another step's together, as a preempted launch does."""
    profiles: list[Profile] = field(default_factory=list)
    """Complete once `join` has returned. There can be thousands, so what follows from them is kept."""

    @cached_property
    def profile(self) -> Profile | None:
        """The launch of median length, among those that have FLOP counters if any has."""
        counted = [profile for profile in self.profiles if profile.flops]
        ranked = sorted(counted or self.profiles, key=lambda profile: profile.duration_ns or 0)
        return ranked[len(ranked) // 2] if ranked else None

    @cached_property
    def profiled_ns(self) -> float:
        return sum((profile.duration_ns or 0) * profile.launches for profile in self.profiles)

    @property
    def listed_family(self) -> Family:
        """A library's helper is tuned as what it is, and listed with the operation that it is part of."""
        pattern, whole = _PARTS_OF.get(self.family, (None, self.family))
        return whole if pattern and pattern.search(qualified_name(self.name)) else self.family

    @property
    def grid(self) -> Dims | None:
        return unpack_grid(self.packed[0]) if self.packed[0] else self.profiles[0].grid if self.profiles else None

    @property
    def blocks(self) -> int | None:
        return math.prod(self.grid) if self.grid else self.profiles[0].blocks if self.profiles else None

    @property
    def block_threads(self) -> int:
        """Zero where the trace gives no block."""
        return math.prod(unpack_block(self.packed[1])[0])

    @property
    def sm_count(self) -> int | None:
        return (self.gpu.sm_count if self.gpu else None) or (self.profiles[0].sm_count if self.profiles else None)

    @property
    def capability(self) -> tuple[int, int] | None:
        return (self.gpu.capability if self.gpu else None) or (self.profiles[0].capability if self.profiles else None)

    @property
    def gpu_name(self) -> str | None:
        return (self.gpu.name if self.gpu else None) or (self.profiles[0].gpu_name if self.profiles else None)

    @property
    def rates(self) -> dict[str, int]:
        """FLOPs a clock on one SM, by precision. Empty if the architecture is not known."""
        return flops_per_clock(self.capability, self.gpu_name)

    @property
    def sm_fill(self) -> float | None:
        """The share of SMs that get at least one block."""
        return min(self.blocks / self.sm_count, 1) if self.blocks and self.sm_count else None

    @property
    def block_limits(self) -> dict[str, int]:
        if (profile := self.profile) and profile.block_limits:
            return profile.block_limits
        block, registers, shared_bytes = unpack_block(self.packed[1])
        return occupancy.block_limits(self.gpu, math.prod(block), registers, shared_bytes) if self.gpu else {}

    @property
    def occupancy(self) -> float | None:
        """The theoretical occupancy."""
        if (profile := self.profile) and profile.theoretical_occupancy is not None:
            return profile.theoretical_occupancy
        if not (self.gpu and self.gpu.max_warps and self.packed[1] and (limits := self.block_limits)):
            return None
        return min(min(limits.values()) * occupancy.warps(self.block_threads) / self.gpu.max_warps, 1)

    @property
    def waves(self) -> float | None:
        if (profile := self.profile) and profile.waves:
            return profile.waves
        blocks, sm_count, limits = self.blocks, self.sm_count, self.block_limits
        return blocks / (sm_count * min(limits.values())) if blocks and sm_count and limits else None


def _within(ratio: float, one: Ints, other: Ints) -> Flags:
    flags: Flags = ratio * np.minimum(one, other) >= np.maximum(one, other)
    return flags


def _on_its_stream(ops: pl.DataFrame, collective_pattern: str | None) -> tuple[Flags, Ints]:
    """For each operation: whether it follows a pointwise kernel, and how long before a collective's end it began.

    Work on other streams runs beside a chain, and does not break it. A kernel on a far smaller or larger tensor does
    not work on the same one.
    """
    start_ns, end_ns = column(ops, "start_ns"), column(ops, "end_ns")
    names, texts = column(ops, "name"), categories(ops["name"])
    pointwise, collective = np.zeros((2, len(texts)), dtype=np.bool_)
    templates, numbers = np.zeros(len(texts), dtype=np.int64), dict[str, int]()
    for code in blocks.distinct(names):
        templates[code] = numbers.setdefault(function_name(texts[code]), len(numbers))
        own = family(texts[code], collective_pattern)
        pointwise[code], collective[code] = own == Family.POINTWISE, own == Family.COLLECTIVE
    flags, early_ns = blocks.full(ops.height, False, np.bool_), blocks.full(ops.height, 0, np.int64)
    for rows in rows_by_stream(ops).values():
        for part in blocks.slices(len(rows) - 1):
            before, after = rows[part], rows[1:][part]
            before_ns, after_ns = (end_ns[own] - start_ns[own] for own in (before, after))
            counts = [block_counts(column(ops, "grid")[own]) for own in (before, after)]
            differs = templates[names[before]] != templates[names[after]]
            is_alike = _within(MAX_GRID_RATIO, *counts) | (differs & _within(MAX_UNLIKE_GRID_RATIO, *counts))
            flags[after] = pointwise[names[before]] & is_alike & _within(MAX_CHAIN_RATIO, before_ns, after_ns)
            waits = collective[names[before]] & (end_ns[before] <= end_ns[after])
            early_ns[after[waits]] = np.maximum(end_ns[before[waits]] - start_ns[after[waits]], 0)
    return flags, early_ns


def trace_groups(gpu: GpuWindow, collective_pattern: str | None) -> list[KernelGroup]:
    """One for each signature of the GPU's kernels and graphs, in the window or not."""
    ops, (follows, waits_ns) = gpu.timeline.ops, _on_its_stream(gpu.timeline.ops, collective_pattern)
    signatures, edges = column(ops, "signature"), np.searchsorted(column(ops, "start_ns"), gpu.parts).ravel()
    if gpu.span == gpu.timeline.extent:
        edges[-1] = ops.height
    counts, totals_ns, chained_ns, early_ns, longest = np.zeros((5, int(signatures.max()) + 1), dtype=np.int64)
    longest_ns = np.full(len(counts), -1)
    for block in blocks.slices(ops.height):
        rows = block.start + np.flatnonzero(among(column(ops, "kind")[block], [*KERNEL_KINDS, OpKind.GRAPH]))
        signature, inside = signatures[rows].astype(np.intp), np.searchsorted(edges, rows, "right") % 2
        time_ns = gpu.timeline.own_ns(ops.select("start_ns", "end_ns")[block])[rows - block.start] * inside
        for own, values in ((counts, inside), (totals_ns, time_ns), (chained_ns, time_ns * follows[rows])):
            np.add.at(own, signature, values)
        np.add.at(early_ns, signature, np.minimum(waits_ns[rows], time_ns))
        longer = np.flatnonzero(time_ns > longest_ns[signature])
        np.maximum.at(longest_ns, signature[longer], time_ns[longer])
        longer = longer[time_ns[longer] == longest_ns[signature[longer]]][::-1]  # of equals, the first stays
        longest[signature[longer]] = rows[longer]
    totals = {
        "count": counts,
        "total_ns": totals_ns,
        "chained_ns": chained_ns,
        "early_ns": early_ns,
        "longest_ns": longest_ns,
    }
    turns, ratio = (gpu.step_count, OVERRUN_RATIO) if gpu.step_count else (counts, LONE_OVERRUN_RATIO)
    usual_ns = (totals_ns - longest_ns) // np.maximum(turns - 1, 1)
    overruns = (counts >= turns) & (turns >= MIN_OVERRUN_STEPS) & (longest_ns > ratio * usual_ns)
    totals["overrun_ns"] = (longest_ns - usual_ns) * overruns
    found = ops.select(LIKE)[longest].hstack(pl.DataFrame({"row": longest, **totals})).filter(pl.col("longest_ns") >= 0)
    return [
        KernelGroup(name, family(name, collective_pattern), gpu.device, (grid, block), (gpu.index, row), *amounts)
        for name, grid, block, row, *amounts in found.sort(LIKE).iter_rows()
    ]


def clock_ratio(profile: Profile, gpu: Gpu) -> float | None:
    """How much faster than under Nsight Compute the GPU's clock can have been in the trace."""
    top_hz = top_clock_hz(gpu)
    return max(top_hz / profile.clock_hz, 1) if top_hz and profile.clock_hz else None


def fits_in(profile: Profile, gpu: Gpu, time_ns: float) -> bool:
    """Whether the GPU could have done the profile's work in this time. `profile` must have its peaks.

    One grid can serve problems of any size, so a profile that matches a launch may still be of other work.
    """
    if not profile.duration_ns or not time_ns:
        return True
    faster = clock_ratio(profile, gpu) or UNKNOWN_CLOCK_RATIO
    if (roofline.arithmetic_share(profile) or 0) * profile.duration_ns > time_ns * faster * OVERBOOST:
        return False
    dram = roofline.level_share(profile, "dram")
    refill_ns = REFILL_NS if dram is None else min(dram * profile.duration_ns, REFILL_NS)
    return profile.duration_ns <= TIME_TOLERANCE * (time_ns * faster + refill_ns) + MEASURING_NS


def _model(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|\W", "", name.lower())


def _mismatch(profile: Profile, group: KernelGroup) -> str | None:
    """Why this profile is not of these launches, or None if it is."""
    gpu = group.gpu
    assert gpu is not None
    if profile.gpu_name and gpu.name and _model(profile.gpu_name) != _model(gpu.name):
        return f"profiled on {profile.gpu_name} but traced on {gpu.name}"
    if profile.capability and gpu.capability and profile.capability != gpu.capability:
        return "profiled on compute capability {}.{} but traced on {}.{}".format(*profile.capability, *gpu.capability)
    if not group.packed[0]:
        return None
    for what, dims, size, traced in (
        ("grid", profile.grid, profile.blocks, unpack_grid(group.packed[0])),
        ("block", profile.block, profile.threads, unpack_block(group.packed[1])[0]),
    ):
        if (dims and dims != traced) or (size and size != math.prod(traced)):
            return f"profiled with {what} {dims or size} but traced with {traced}"
    return None


def _match(profile: Profile, candidates: list[KernelGroup]) -> KernelGroup | str:
    """The launches that this profile is of, or why there are none."""
    matching = [group for group in candidates if _mismatch(profile, group) is None]
    if len({group.name for group in matching}) > 1:
        return "its shortened name fits several kernels; export with --rename-kernels off"
    if len({group.grid for group in matching}) > 1:
        return "the report gives no grid, and the trace has several; add --section LaunchStats"
    if matching:
        return matching[0]
    return (_mismatch(profile, candidates[0]) if candidates else None) or "not in the trace"


def join(
    groups: list[KernelGroup], profiles: list[Profile], collective_pattern: str | None
) -> tuple[list[KernelGroup], dict[str, str]]:
    """Attach each profile to its launches. Returns groups for the profiles left over, and by name why they are."""
    by_name = grouped((group.name, group) for group in groups)
    by_key: defaultdict[tuple[str, ...], list[KernelGroup]] = defaultdict(list)
    for name, same_name in by_name.items() if profiles else ():
        by_key[join_key(name)] += same_name
    leftovers: dict[object, KernelGroup] = {}
    reasons = {}
    matches: dict[object, KernelGroup | str] = {}
    for profile in profiles:
        key = (profile.name, profile.grid or profile.blocks, profile.block or profile.threads, profile.gpu_name)
        if (launch := (key, profile.capability)) not in matches:
            matches[launch] = _match(profile, by_name.get(profile.name) or by_key.get(join_key(profile.name), []))
        if isinstance(found := matches[launch], KernelGroup):
            whole = completed(profile, found.gpu)
            if not found.gpu or fits_in(whole, found.gpu, found.longest_ns):
                found.profiles.append(whole)
                continue
            there, here = units.duration(profile.duration_ns or 0), units.duration(found.longest_ns)
            found = f"it took {there} there but at most {here} here, so it is of a larger problem"
        reasons[profile.name] = found
        if key not in leftovers:
            leftovers[key] = KernelGroup(profile.name, family(profile.name, collective_pattern))
        leftovers[key].profiles.append(completed(profile, None))
    return list(leftovers.values()), reasons
