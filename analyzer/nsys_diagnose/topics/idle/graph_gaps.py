"""Launch overhead in a program that uses CUDA graphs, or should: where the gaps lie says what to change."""

from collections import Counter
from dataclasses import replace
from enum import StrEnum

import numpy as np

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Ints, among, column, count_between
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import heaviest
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import breakdown, fact
from nsys_diagnose.findings.ledger_rule import Needs
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import GAPS, UNKNOWN_WON, Fix, FixKind, Shorten, halved
from nsys_diagnose.model.trace import COMPUTE_KINDS, OpKind
from nsys_diagnose.program.graphs import graph_starts_ns, in_graphs
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.replay.gains import Basis
from nsys_diagnose.topics.serving.host_remedy import chunks_are_full, host_remedy
from nsys_diagnose.topics.serving.host_time import host_time

_CONFIRM = "In a new trace under the same load, the GPU should compute for a larger share of these steps."
_BEYOND_LAUNCHES = "; larger chunks also save kernel time and other host work, which can take the gain past this"


class Place(StrEnum):
    INSIDE = "inside graphs"
    BETWEEN = "between the graphs of a step that has several"
    AROUND = "between steps, before and after their graphs"
    EAGER = "in steps that use no graph"


def _edges_ns(gpu: GpuWindow) -> Ints:
    """The start of each step, or of each segment that has none."""
    starts = [own.loop.starts_ns if own.loop else np.array([own.span.start_ns]) for own in gpu.segments]
    if gpu.tokens and gpu.tokens.is_marked:
        starts = [column(gpu.tokens.steps, "start_ns")]
    return np.unique(np.concatenate([*starts, gpu.timeline.extent]))


def _gaps(run: Needs, cost: TimeCost, gpu: GpuWindow) -> dict[Place, Spans]:
    calls, edges_ns = run.timeline.host.calls, _edges_ns(gpu)
    gaps = Spans.merge(cost.pieces(gpu, reason) for reason in Cause.LAUNCH_OVERHEAD.reasons)
    if not len(starts_ns := graph_starts_ns(gpu.timeline, calls)):
        return {Place.EAGER: gaps}
    # A gap before a node lies inside its graph, unless that node opens it.
    nodes, start_ns = in_graphs(gpu.timeline, calls), column(gpu.timeline.ops, "start_ns")
    inside = blocks.mapped(lambda op: nodes[op] & ~np.isin(start_ns[op], starts_ns), gaps.tag)
    rest, counts = gaps[~inside], count_between(starts_ns, edges_ns[:-1], edges_ns[1:])
    firsts = np.searchsorted(starts_ns, edges_ns[:-1][counts > 1])
    between = Spans.of(starts_ns[firsts], starts_ns[firsts + counts[counts > 1] - 1])
    eager = Spans.of(edges_ns[:-1][counts == 0], edges_ns[1:][counts == 0])
    return {
        Place.INSIDE: gaps[inside],
        Place.BETWEEN: rest & between,
        Place.AROUND: rest - between - eager,
        Place.EAGER: rest & eager,
    }


def _largest_in_graphs(run: Needs, gpu: GpuWindow) -> tuple[int, int] | None:
    """The most requests in a decode step with a graph, and in one without."""
    if gpu.tokens is None or (steps := gpu.tokens.of("decode").drop_nulls("decode_requests")).is_empty():
        return None
    starts_ns = graph_starts_ns(gpu.timeline, run.timeline.host.calls)
    graphed = count_between(starts_ns, column(steps, "start_ns"), column(steps, "end_ns")) > 0
    requests = column(steps, "decode_requests")
    return (int(requests[graphed].max()), int(requests[~graphed].max())) if 0 < graphed.sum() < len(graphed) else None


def _for_engine(
    run: Needs, proposed: Recommendation, place: Place, in_prefill: bool, has_graphs: bool
) -> Recommendation:
    setting = run.program.framework.setting
    actions: tuple[str, ...]
    if place == Place.EAGER and in_prefill:
        title, actions = (
            "Run these prefills in CUDA graphs",
            (setting("prefill_graphs"), *[setting("larger_chunks")] * chunks_are_full(run)),
        )
    elif place == Place.EAGER and has_graphs:
        title, actions = "Capture CUDA graphs for these batch sizes too", (setting("graph_sizes"),)
        proposed = replace(proposed, grows_with_batch=True)
    elif place == Place.EAGER:
        title, actions = "Turn on the engine's CUDA graphs", (setting("graphs"),)
    elif place == Place.BETWEEN and not in_prefill:
        title, actions = "Run each decode step as one CUDA graph", (setting("whole_graphs"),)
    else:
        title, action = host_remedy(run, in_prefill)
        actions = (action,)
    return replace(proposed, title=title, actions=actions, confirm=_CONFIRM, is_large=False)


def _around_graphs(run: Needs, cost: TimeCost, proposed: Recommendation) -> Recommendation:
    """What is captured already cannot be captured again."""
    gpu = cost.home.gpus[0]
    ops, span = gpu.timeline.ops, gpu.span
    rows = slice(*np.searchsorted(column(ops, "start_ns"), span))
    kernels = among(column(ops, "kind")[rows], COMPUTE_KINDS)
    captured = in_graphs(gpu.timeline, run.timeline.host.calls)[rows] | (column(ops, "kind")[rows] == OpKind.GRAPH)
    if not (captured & kernels).any():
        return proposed
    # PyTorch fills its random generator's state before each replay.
    others = ops[rows].select("name").filter(kernels & ~captured)
    if others.height > catalogue.named(others, "name", catalogue.FILL_KERNEL).height:
        return replace(proposed, title="Capture the remaining launches in a CUDA graph too")
    return replace(
        proposed,
        title="Put more work in each CUDA graph",
        why="The kernels are in graphs already, and the GPU waits from one graph's end to the next one's start.",
        facts=proposed.facts[1:],
        actions=("Capture several iterations, and any copies between them, in one graph.",),
        fixes=(Shorten(cost.spans(), UNKNOWN_WON),),
        basis=Basis.BOUNDED,
        assumption="the gaps between the graphs go",
    )


def lies_inside_graphs(run: Needs, cost: TimeCost) -> bool:
    """A graph begins to run while its launch is under way, so such gaps need not be the call's."""
    inside = (_gaps(run, cost, gpu).get(Place.INSIDE, Spans.of()) for gpu in run.window.gpus)
    return sum(spans.total_ns for spans in inside) > MAJORITY_SHARE * cost.total_ns


def by_place(run: Needs, cost: TimeCost, proposed: Recommendation) -> Recommendation:
    """`proposed` is for a program with no graphs."""
    gaps = {gpu.index: _gaps(run, cost, gpu) for gpu in run.window.gpus}
    times_ns = Counter[str]()
    for own in gaps.values():
        times_ns.update({place.value: spans.total_ns for place, spans in own.items()})
    place, has_graphs = Place(heaviest(times_ns.items()) or Place.EAGER), len(times_ns) > 1
    where = breakdown("The gaps lie", times_ns, cost.total_ns, "this time") if has_graphs else None
    proposed = replace(proposed, facts=(where, *proposed.facts))
    if place == Place.INSIDE:
        return replace(
            proposed,
            title="Fuse small kernels into fewer launches",
            why="The gaps lie between the kernels of CUDA graphs. Recording each of a graph's kernels slows it, so "
            "the gaps may be the profiler's: compare the step time with that of a run without the profiler.",
            actions=("Fuse neighbouring small kernels, so that launch latency is paid less often.",),
            confirm="A new trace should show fewer kernels in each graph, and less idle time in all.",
            fixes=(halved(FixKind.GRAPH, GAPS), Shorten(cost.spans(Reason.DISPATCH), UNKNOWN_WON)),
            basis=Basis.BOUNDED,
            is_large=True,
            assumption="no time passes between the graphs' kernels, and the host is never late with a launch",
        )
    if not run.program.framework.serves_tokens:
        return _around_graphs(run, cost, proposed) if has_graphs else proposed
    prefill_ns = sum(
        (gaps[gpu.index].get(place, Spans.of()) & gpu.tokens.prefill).total_ns for gpu in run.window.gpus if gpu.tokens
    )
    in_prefill = prefill_ns > MAJORITY_SHARE * times_ns[place]
    proposed = _for_engine(run, proposed, place, in_prefill, has_graphs)
    doing = breakdown(
        "The host was at",
        host_time(run.timeline, run.evidence.idle_by_thread(cost, [Reason.DISPATCH])),
        cost.time_ns(Reason.DISPATCH),
    )
    sizes = _largest_in_graphs(run, run.window.generator) if run.window.generator else None
    reach = sizes and fact(
        "Decode steps",
        f"with up to {sizes[0]:,} requests use a graph; those without have up to {sizes[1]:,}",
        graphed_requests=sizes[0],
        eager_requests=sizes[1],
    )
    proposed = replace(proposed, facts=(where, reach, doing, *proposed.facts[1:]))
    rest = _BEYOND_LAUNCHES * (in_prefill and chunks_are_full(run))
    if place == Place.EAGER:
        return replace(proposed, assumption=f"{proposed.assumption}{rest}")
    # Ranks that were not traced run the same host code, and this one waits for them in its collectives.
    has_unseen = (run.capture.world_size or 0) > len(run.timeline.gpus)
    peers = Shorten({gpu.index: gpu.pieces(Reason.COLLECTIVE) for gpu in run.window.gpus}, UNKNOWN_WON)
    late = "For most or all of this time the work was launched already: each launch takes a moment to start."
    goes = "these gaps go"
    if cost.time_ns(Reason.DISPATCH) > MAJORITY_SHARE * cost.total_ns:
        late = "The host was late with its launches. Tracing slows it, so expect a smaller gain outside the profiler."
        goes = "the host's launches no longer hold up the GPU"
    return replace(
        proposed,
        why=f"The largest part of the gaps lies {place.value}. {late}",
        fixes=(Fix(FixKind.GRAPH), *[peers] * has_unseen),
        basis=Basis.BOUNDED,
        assumption=goes + ", here or on the ranks that it waits for" * has_unseen + rest,
    )
