"""Which pass of a model each kernel belongs to."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from nsys_diagnose.catalogue.families import MATRIX_FAMILIES, Family, family
from nsys_diagnose.catalogue.meanings import FILL_KERNEL, GRADIENT_KERNEL, PYTORCH_KERNEL
from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Flags, Ints, among, categories, columns, groups_or_whole, run_starts
from nsys_diagnose.core.intervals import Spans, first_after
from nsys_diagnose.events.threads import Threads
from nsys_diagnose.model.breakdown import Pass, PassEvidence
from nsys_diagnose.program.sequence import sums_between
from nsys_diagnose.program.step_evidence import MIN_UPDATE_LAUNCHES
from nsys_diagnose.program.window import GpuWindow

Passes = NDArray[np.int8]

MIN_AUTOGRAD_SHARE = 0.9  # of the gradient kernels, or of a thread's runs; clipping launches a few elsewhere
MIN_FORWARD_RATIO = 0.1  # of a backward pass's launches: its forward pass has a third to a half as many
MAX_READ_CHARS = 300  # of a name: the operation comes first, and the types of its arguments later
_PRODUCTS = (*MATRIX_FAMILIES, Family.MATRIX_VECTOR)
_LAYERS = (*_PRODUCTS, Family.NORMALISATION, Family.POOLING)


class KernelTraits(NamedTuple):
    """Each has one flag for each code of the kernels' names."""

    pytorch: Flags
    gradient: Flags
    seed: Flags
    optimizer: Flags
    product: Flags
    layer: Flags
    graph: Flags


def kernel_traits(names: pl.Series) -> KernelTraits:
    texts = categories(names)

    def flags(test: Callable[[str], object]) -> Flags:
        return np.array([bool(test(text)) for text in texts], dtype=np.bool_)

    return KernelTraits(
        pytorch=flags(re.compile(PYTORCH_KERNEL).search),
        gradient=flags(lambda name: family(name) != Family.OPTIMIZER and GRADIENT_KERNEL.search(name[:MAX_READ_CHARS])),
        seed=flags(re.compile(FILL_KERNEL).search),
        optimizer=flags(lambda name: family(name) == Family.OPTIMIZER),
        product=flags(lambda name: family(name) in _PRODUCTS),
        layer=flags(lambda name: family(name) in _LAYERS),
        graph=flags(lambda name: family(name) == Family.GRAPH),
    )


def autograd_threads(threads: Threads, thread: Ints, names: Ints, traits: KernelTraits) -> dict[int, int]:
    """The threads on which autograd launches one GPU's backward pass, each with the thread that waits for it.

    Such a thread alternates with another on one stream. It launches the kernels that are named for gradients, or
    begins each run of launches right after the other has filled a tensor.
    """
    found = {}
    shares_streams = len(threads.stream_groups) < len(threads.group_leaders)
    for _, rows in groups_or_whole(threads.leaders_of(thread)) if shares_streams else ():
        members, codes = blocks.taken(thread, rows), blocks.taken(names, rows)
        firsts = blocks.true_rows(run_starts(members))
        if not len(switches := firsts[1:]):
            continue
        ends = np.append(switches, len(members))
        by_run = pl.DataFrame(
            {
                "thread": members[firsts],
                "launches": ends - firsts,
                "gradients": sums_between(codes, firsts, ends, traits.gradient.__getitem__),
                "seeded": np.append(False, traits.seed[codes[switches - 1]]),
                "switches": firsts > 0,
            }
        )
        totals = by_run.group_by("thread").sum().sort("launches", "thread", descending=True)
        named = (pl.col("gradients") > 0) & (pl.col("gradients") >= MIN_AUTOGRAD_SHARE * pl.col("gradients").sum())
        seeded = (pl.col("seeded") > 0) & (pl.col("seeded") >= MIN_AUTOGRAD_SHARE * pl.col("switches"))
        beside_forward = pl.col("launches").sum() - pl.col("launches") >= MIN_FORWARD_RATIO * pl.col("launches")
        candidates = totals.filter(named | (seeded & (pl.col("gradients").sum() == 0)), beside_forward)["thread"]
        if len(candidates) == 1:
            found[candidates[0]] = totals.filter(pl.col("thread") != candidates[0])["thread"][0]
    return found


@dataclass
class ToldPasses:
    """The pass of each of a GPU's kernels, filled in from the strongest evidence down."""

    passes: Passes
    evidence: defaultdict[Pass, set[PassEvidence]]

    def tell(self, rows: Flags, told: Pass, evidence: PassEvidence) -> None:
        for block in blocks.slices(len(rows)):
            if (untold := rows[block] & (self.passes[block] == int(Pass.UNKNOWN))).any():
                self.passes[block][untold] = told
                self.evidence[told].add(evidence)


def _updates(backward: Flags, optimizer: Flags, layer: Flags) -> Flags:
    """Among one model's launches, those from the end of each backward pass to the end of the optimizer's update."""
    firsts = blocks.rows_where(np.greater, run_starts(backward), backward)
    stops = blocks.rows_where(np.logical_or, backward, layer)
    ends = np.minimum(first_after(stops, firsts), len(backward))
    if len(fused := blocks.true_rows(optimizer)):
        before = np.searchsorted(fused, ends)
        ends = np.maximum(np.where(before > 0, fused[before - 1] + 1, 0), firsts)
    else:
        ends = np.where(ends - firsts >= MIN_UPDATE_LAUNCHES, ends, firsts)
    marks = blocks.full(len(backward) + 1, 0, np.int8)
    marks[firsts] += 1
    marks[ends] -= 1
    return blocks.mapped(np.logical_or, blocks.accumulated(np.add, marks[:-1]), optimizer)


def _tell_training(told: ToldPasses, model: Flags, names: Ints, traits: KernelTraits) -> None:
    """`model` marks the launches of the threads that share one model."""
    rows = slice(None) if model.all() else model
    updates, own = blocks.full(len(model), False, np.bool_), blocks.taken(names, rows)
    optimizer = blocks.taken(traits.optimizer, own)
    if "nvtx" in told.evidence.get(Pass.OPTIMIZER, ()):
        updates[rows] = optimizer
    else:
        backward = among(blocks.taken(told.passes, rows), [Pass.BACKWARD])
        updates[rows] = _updates(backward, optimizer, blocks.taken(traits.layer, own))
    told.tell(updates, Pass.OPTIMIZER, "launch_order")
    told.tell(blocks.mapped(lambda own, name: own & ~traits.graph[name], model, names), Pass.FORWARD, "launch_order")


def tell_passes(
    gpu: GpuWindow, kernels: pl.DataFrame, group: Ints, on_autograd: Flags, marked: Passes, traits: KernelTraits
) -> ToldPasses:
    """`group` is the stream group of each kernel's launch, and `marked` the pass that the ranges around it name."""
    start_ns, names = columns(kernels, "start_ns", "name")
    told = ToldPasses(blocks.full(len(names), Pass.UNKNOWN, np.int8), defaultdict(set))
    present = np.isin(np.arange(len(traits.graph)), blocks.distinct(names))
    named = {Pass(int(code)) for code in blocks.distinct(marked)} - {Pass.UNKNOWN}
    is_pytorch_model = (present & traits.pytorch).any() and (present & traits.product).any()
    is_pytorch_model &= not (present & traits.graph).any()  # a graph that was traced whole may hold any pass
    if gpu.tokens:
        told.tell(gpu.tokens.prefill.contains(start_ns), Pass.PREFILL, "generation")
        loops = [segment.span for segment in gpu.segments if segment.loop and segment.loop.tokens]
        decoding = Spans.cover(gpu.tokens.steps.filter(kind="decode"))
        if not gpu.tokens.is_marked:
            decoding = Spans.overlay([decoding, Spans.of(*np.array(loops, dtype=np.int64).reshape(-1, 2).T)])
        told.tell(decoding.contains(start_ns) & ~among(marked, [Pass.PREFILL]), Pass.DECODE, "generation")
    elif Pass.PREFILL not in named:
        named.discard(Pass.DECODE)  # images and latents are decoded too
    # A range on the waiting thread can span the backward pass, whatever it is called.
    told.tell(blocks.mapped(np.greater, on_autograd, among(marked, [Pass.BACKWARD])), Pass.BACKWARD, "autograd_thread")
    for each in named:
        told.tell(among(marked, [each]), each, "nvtx")
    if Pass.BACKWARD in told.evidence:
        for leader in blocks.distinct(blocks.taken(group, among(told.passes, [Pass.BACKWARD]))):
            _tell_training(told, among(group, [leader]), names, traits)
    elif (present & (traits.gradient | traits.optimizer)).any() or Pass.OPTIMIZER in named:
        told.tell(blocks.taken(traits.optimizer, names), Pass.OPTIMIZER, "launch_order")
    elif not told.evidence.keys() & {Pass.PREFILL, Pass.DECODE} and is_pytorch_model:
        # Other frameworks run a backward pass on the same thread, in kernels that need not be named for it.
        told.tell(among(told.passes, [Pass.UNKNOWN]), Pass.FORWARD, "no_backward")
        told.evidence[Pass.FORWARD].add("no_backward")
    return told
