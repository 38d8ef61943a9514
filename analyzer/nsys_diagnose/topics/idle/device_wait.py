"""Work is queued, yet the GPU runs nothing that this trace shows."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import columns
from nsys_diagnose.core.frames import filtered
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.idle.queued import Awaited, queued_time
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import breakdown, fact
from nsys_diagnose.findings.ledger_rule import LedgerRule, Needs
from nsys_diagnose.findings.rule import MAJORITY_SHARE, MIN_ACTION_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import UNKNOWN_WON, HostMeanwhile, Shorten
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import OpKind, OsKind
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.replay.gains import Basis

MIN_LIKE = 5  # waits; fewer that are as long can be chance
HELD_RATIO, MIN_HELD_NS = 5, units.MS  # data can make a kernel some times slower, and a time slice is milliseconds
MAX_COMPARED = 200_000  # operations of each GPU


class _Words(NamedTuple):
    label: str
    title: str
    why: str
    action: str
    confirm: str = "In a new trace, the device wait should be gone."


_WORDS = {
    Awaited.HOST_CALLBACK: _Words(
        "a host callback",
        "Take host callbacks out of the stream",
        "The work was queued behind a host callback, which holds up its stream until it returns.",
        "Put the callback on a side stream that waits for an event, or have it only wake a thread that does the work.",
    ),
    Awaited.OTHER_GPU: _Words(
        "work on another GPU",
        "Reduce waits on cross-GPU dependencies",
        "The work started just as an operation on another GPU ended, so it was waiting for that.",
        "Queue work that does not need the other GPU's result ahead of the wait, or split the work into chunks so "
        "that both GPUs have one.",
    ),
    Awaited.UNRECORDED_NODES: _Words(
        "graph nodes that were probably not recorded",
        "Check for CUDA graph kernels missing from the trace",
        "The waits lie in or between CUDA graphs that were launched long before, and last milliseconds. The driver "
        "is not that slow: more likely the GPU ran nodes that were not recorded, and was not idle.",
        "Capture with `nsys profile --cuda-graph-trace=graph`, which times each graph whole.",
        "If the graphs then fill this time, it is compute. If not, look for another process on the GPU.",
    ),
    Awaited.GRAPH_LAUNCH: _Words(
        "its own graph launch",
        "Launch each CUDA graph ahead of time",
        "The work belongs to a CUDA graph, and waited for the driver to start the graph or its next node.",
        "Launch the next graph before waiting for the last, and `cudaGraphUpload` a new or updated one beforehand. "
        "Keep host nodes out of it.",
        "Capture with `nsys profile --cuda-graph-trace=graph`: tracing each node slows a graph's launch.",
    ),
    Awaited.OTHER_PROCESS: _Words(
        "a switch from another traced process",
        "Let the processes share the GPU under MPS",
        "The waits come where the GPU passes from one process's work to another's, as at a context switch.",
        "Run them under MPS (`nvidia-cuda-mps-control -d`), or give each process a GPU of its own.",
        "Capture with `nsys profile --gpuctxsw=true`, which shows each switch.",
    ),
    Awaited.COPY_ENGINE: _Words(
        "a copy to start",
        "Find what queued copies are waiting for",
        "What waited was a copy. Copy engines are shared, so an untraced transfer may have held it.",
        "Look for another process that copies to this GPU, such as a data server (`nvidia-smi dmon -s t`), "
        "and have it copy in smaller pieces or at other times.",
        "Capture with `nsys profile --gpu-metrics-devices=all`, which shows the link's traffic from every process.",
    ),
    Awaited.UNKNOWN: _Words(
        "something not shown",
        "Find what queued work is waiting for",
        "The trace shows the wait but not its source.",
        "Check with `nvidia-smi` whether another process uses the GPU. If one must, both do better under MPS.",
        "Capture with `nsys profile --gpuctxsw=true`, which shows when the GPU runs another context.",
    ),
}
_UNMAPPING = _Words(
    "the process unmaps host memory",
    "Reuse large host buffers",
    "The waits coincide with calls that give host memory back to the system, which may be what holds them up.",
    "Allocate the large host buffers once, pinned, and reuse them.",
)
_GRAPHICS = _Words(
    "graphics work on shared buffers",
    "Stop waiting for graphics work on shared buffers",
    "The waiting work follows calls that map OpenGL or Direct3D buffers. CUDA may use those only once earlier graphics "
    "work is done, which this trace does not show.",
    "Use two sets of graphics buffers, and map the one that was drawn a frame earlier.",
    "Capture with `nsys profile --trace=cuda,opengl`, or `dx11` or `dx12`, which shows the graphics work.",
)
MAX_CALLS_AFTER_MAPPING = 8  # to get the pointers and set up the copy
_UNTRACED_RANKS = (
    "In a job of several ranks, such work may be waiting for a collective whose record is missing: check that the "
    "traces are whole, and that every rank has the same collectives."
)
_WINDOWS = (
    "Windows' driver, which also serves WSL, submits launches in batches: turn on hardware-accelerated GPU scheduling."
)


def _unmapping_ns(run: Needs, cost: TimeCost) -> int:
    """The waiting beside such calls, if it is longer there than elsewhere. Otherwise the two only coincide."""
    unmapping = Spans.cover(filtered(run.timeline.host.os_calls, kind=int(OsKind.UNMAP)))
    waits = cost.worst_pieces(Reason.QUEUED)
    others = waits[~waits.touches(unmapping)]
    like_ns = others.longest(MIN_LIKE).length_ns.min() if len(others) >= MIN_LIKE else 0
    if waits[waits.length_ns <= like_ns].total_ns > MAJORITY_SHARE * waits.total_ns:
        return 0
    return sum((own & unmapping).total_ns for own in cost.spans(Reason.QUEUED).values())


def _after_mapping_ns(run: Needs, cost: TimeCost) -> int:
    """The waiting of work that was launched just after a graphics buffer was mapped."""
    calls = run.timeline.host.calls
    maps = np.flatnonzero(calls.select(catalogue.matches("name", catalogue.INTEROP_CALL)).to_series().to_numpy())
    follows, time_ns = Spans.union(maps, maps + MAX_CALLS_AFTER_MAPPING + 1), 0
    for gpu in run.window.gpus if len(maps) else ():
        waits = cost.pieces(gpu, Reason.QUEUED)
        time_ns += waits[follows.contains(gpu.ledger.calls_behind(Reason.QUEUED, waits, gpu.timeline.ops))].total_ns
    return time_ns


def _held_up_kernels(run: Needs) -> Fact | None:
    """What takes the GPU away between kernels also does in the middle of one, whose record then spans that time."""
    usual_ns, held = DURATION_NS.median().over("signature"), []
    for gpu in run.window.gpus:
        kernels = gpu.ops.head(MAX_COMPARED).filter(kind=int(OpKind.KERNEL))
        is_held = (HELD_RATIO * usual_ns < DURATION_NS) & (DURATION_NS - usual_ns > MIN_HELD_NS)
        held.append(kernels.select(excess_ns=(DURATION_NS - usual_ns) * is_held, time_ns=DURATION_NS))
    excess_ns, time_ns = columns(pl.concat(held), "excess_ns", "time_ns")
    if (share := excess_ns.sum() / max(time_ns.sum(), 1)) < MIN_ACTION_SHARE:
        return None
    count = int(np.count_nonzero(excess_ns))
    value = (
        f"{units.count(count, 'launch', 'launches')} took over {HELD_RATIO} times as long as others of the same kernel "
        f"and grid. If the same thing held them up, {units.percent(share)} of the compute in this report is waiting "
        "too, and the gain is larger"
    )
    return fact("Inside kernels", value, launch_count=count, share=share)


def _recommend(run: Needs, cost: TimeCost) -> Recommendation:
    cost_ns, sharing = cost.time_ns(Cause.DEVICE_WAIT), max(len(gpu.timeline.pids) for gpu in run.window.gpus)
    queued = (queued_time(run.timeline, gpu.timeline, cost.pieces(gpu, Reason.QUEUED)) for gpu in run.window.gpus)
    times_ns = sum(queued, Counter[Awaited]())
    main = next((awaited for awaited in Awaited if times_ns[awaited] > MAJORITY_SHARE * cost_ns), Awaited.UNKNOWN)
    is_open = main in (Awaited.COPY_ENGINE, Awaited.UNKNOWN)
    unmapping_ns = _unmapping_ns(run, cost) if is_open else 0
    words = _UNMAPPING if unmapping_ns > MAJORITY_SHARE * cost_ns else _WORDS[main]
    if is_open and _after_mapping_ns(run, cost) > MAJORITY_SHARE * cost_ns:
        words = _GRAPHICS
    lacks_ranks = words is _WORDS[Awaited.UNKNOWN] and (run.capture.world_size or 0) > len(run.timeline.gpus)
    batched = run.capture.platform.has_windows_driver and main not in (Awaited.HOST_CALLBACK, Awaited.OTHER_GPU)
    return Recommendation(
        title=words.title,
        seen=f"Launched work waited on an idle GPU for {cost.in_words}.",
        why=f"The launch calls had returned, so the host was not late. {words.why}",
        facts=(
            breakdown("Waiting for", {_WORDS[kind].label: time_ns for kind, time_ns in times_ns.items()}, cost_ns),
            breakdown("Meanwhile", {words.label: unmapping_ns}, cost_ns) if words is _UNMAPPING else None,
            _held_up_kernels(run) if main == Awaited.UNKNOWN else None,
            fact("Processes on one GPU", str(sharing) if sharing > 1 else None, process_count=sharing),
        ),
        actions=(*[_WINDOWS] * batched, _UNTRACED_RANKS if lacks_ranks else words.action),
        confirm=words.confirm,
        confidence="inferred"
        if main in (Awaited.UNRECORDED_NODES, Awaited.OTHER_PROCESS) or words in (_UNMAPPING, _GRAPHICS)
        else "measured",
        fixes=()
        if main == Awaited.UNRECORDED_NODES
        else (Shorten(cost.spans(), UNKNOWN_WON, host=HostMeanwhile.MAY_WAIT),),
        basis=Basis.BOUNDED,
        assumption="queued work starts at once",
    )


RULE = LedgerRule("device-wait", "Device wait", Cause.DEVICE_WAIT, _recommend)
