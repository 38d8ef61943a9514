"""What launched work was waiting for, while the GPU ran nothing."""

from collections import Counter
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.meanings import GRAPH_LAUNCH_CALL, HOST_CALLBACK_CALL
from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Flags, Ints, among, categories, column, groups
from nsys_diagnose.core.intervals import Span, Spans, first_after
from nsys_diagnose.core.units import MS, US
from nsys_diagnose.events.build import GpuTimeline, Timeline
from nsys_diagnose.events.launches import NO_CALL, pids_at
from nsys_diagnose.events.lost_records import LostRecords, count_lost_records
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.model.trace import HOST_COPY_KINDS

SIGNAL_NS = 20 * US  # work starts within this of the event that it waited for
MAX_GRAPH_START_NS = 2 * MS  # the driver starts even a large graph within this, once its launch has returned
MIN_SIGNALLED_SHARE = 0.5  # of the waits; another GPU's short kernels end near a few of them by chance


class Awaited(Enum):
    """Where several fit, the first counts."""

    HOST_CALLBACK = auto()
    OTHER_GPU = auto()
    UNRECORDED_NODES = auto()
    GRAPH_LAUNCH = auto()
    OTHER_PROCESS = auto()
    COPY_ENGINE = auto()
    UNKNOWN = auto()


def _after_callback(timeline: Timeline, gpu: GpuTimeline, rows: Ints) -> Flags:
    """Whether the process queued a callback between the launch of the work that ran last, and this operation's."""
    calls, flags = timeline.host.calls, np.zeros(len(rows), dtype=np.bool_)
    codes = (code for code, name in enumerate(categories(calls["name"])) if HOST_CALLBACK_CALL.search(name))
    callbacks = blocks.true_rows(among(column(calls, "name"), codes))
    call, before = column(gpu.ops, "call")[rows], gpu.latest_call[np.maximum(rows - 1, 0)]
    for pid, theirs in groups(pids_at(calls, callbacks)):
        flags |= (column(gpu.ops, "pid")[rows] == pid) & (first_after(callbacks[theirs], before) < call)
    return flags


def _after_other_gpu(timeline: Timeline, gpu: GpuTimeline, waits: Spans) -> Flags:
    """Whether the process's work on another GPU ended just as the wait did."""
    flags = np.zeros(len(waits), dtype=np.bool_)
    for other in timeline.gpus:
        if other is not gpu and other.pids & gpu.pids:
            ends_ns = blocks.in_order(column(other.ops, "end_ns"))
            flags |= first_after(ends_ns, waits.end_ns - SIGNAL_NS) <= waits.end_ns
    return flags & (int(waits.length_ns[flags].sum()) >= MIN_SIGNALLED_SHARE * waits.total_ns)


def queued_time(timeline: Timeline, gpu: GpuTimeline, waits: Spans) -> Counter[Awaited]:
    """Divides pieces of `Reason.QUEUED`."""
    times_ns: Counter[Awaited] = Counter()
    if not len(waits):
        return times_ns
    rows = waits.tag.astype(np.int64)
    call, pid = column(gpu.ops, "call")[rows], column(gpu.ops, "pid")
    launches = timeline.host.calls[np.maximum(call, 0)]
    by_graph = launches.select(catalogue.matches("name", GRAPH_LAUNCH_CALL)).to_series().to_numpy()
    by_graph = by_graph & (call != NO_CALL)
    launched_ahead = waits.start_ns - column(launches, "end_ns") > MAX_GRAPH_START_NS
    fits = {
        Awaited.HOST_CALLBACK: _after_callback(timeline, gpu, rows),
        Awaited.OTHER_GPU: _after_other_gpu(timeline, gpu, waits),
        Awaited.UNRECORDED_NODES: by_graph & launched_ahead & (waits.length_ns > MAX_GRAPH_START_NS),
        Awaited.GRAPH_LAUNCH: by_graph & ~launched_ahead,
        Awaited.OTHER_PROCESS: pid[rows] != pid[np.maximum(rows - 1, 0)],
        Awaited.COPY_ENGINE: among(column(gpu.ops, "kind")[rows], HOST_COPY_KINDS),
        Awaited.UNKNOWN: np.ones(len(rows), dtype=np.bool_),
    }
    left_ns = waits.length_ns
    for awaited, flags in fits.items():
        times_ns[awaited] = int(left_ns[flags].sum())
        left_ns[flags] = 0
    return times_ns


def missing_records(timeline: Timeline, parts: list[tuple[GpuTimeline, Ledger, Span]]) -> LostRecords:
    """In these spans: the launches that have no record, and the time of graph nodes that probably have none."""
    time_ns = 0
    for gpu, ledger, span in parts:
        waits = ledger.pieces[Reason.QUEUED].clip(span)
        if (waits.length_ns > MAX_GRAPH_START_NS).any():
            time_ns += queued_time(timeline, gpu, waits)[Awaited.UNRECORDED_NODES]
    lost = count_lost_records(timeline, [(gpu, span) for gpu, _, span in parts])
    return replace(lost, graph_node_share=time_ns / max(sum(span.length_ns for *_, span in parts), 1))
