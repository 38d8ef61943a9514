"""Choose the part of each GPU's time that the diagnosis is about."""

from dataclasses import replace

import numpy as np
import polars as pl

from nsys_diagnose.analysis.idle.ledger import Ledger
from nsys_diagnose.analysis.structure.loops import find_loop, loop_from_marker
from nsys_diagnose.analysis.structure.phases import find_phases, range_phases
from nsys_diagnose.analysis.structure.sequence import kernel_sequence
from nsys_diagnose.analysis.structure.window import GpuWindow, Window, leading_gpu
from nsys_diagnose.analysis.timeline.build import GpuTimeline, Timeline
from nsys_diagnose.analysis.timeline.launches import NO_CALL
from nsys_diagnose.core import parallel, units
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.intervals import Span
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.errors import OptionError, listed
from nsys_diagnose.model.selection import Selection

SLOW_WARMUP_RATIO = 1.5  # a leading step this much over the median, for want of set-up, is still warm-up


def ranges_called(ranges: pl.DataFrame, text: str, purpose: str) -> pl.DataFrame:
    """An exact name wins, then a name without its counter, then any name that holds the text."""
    label = pl.col("label").cast(pl.String)
    for wanted in (
        (pl.col("name") == text) | (label == text),
        label.str.to_lowercase().str.strip_chars_end(" _#") == text.lower(),
        pl.col("name").str.to_lowercase().str.contains(text.lower(), literal=True),
    ):
        if not (matching := ranges.filter(wanted)).is_empty():
            return matching
    totals = ranges.group_by("label").agg(
        pl.col("library").all(), time_ns=(pl.col("end_ns") - pl.col("start_ns")).sum()
    )
    names = totals.sort("library", "time_ns", "label", descending=[False, True, False])["label"].to_list()
    exists = f"the trace has {listed(names)}" if names else "the trace has no NVTX ranges (capture with --trace=nvtx)"
    raise OptionError(f"no NVTX range matches the {purpose} {text!r}; {exists}")


def _chosen_gpus(timeline: Timeline, devices: tuple[str, ...]) -> list[GpuTimeline]:
    def answers_to(gpu: GpuTimeline, name: str) -> bool:
        return name in (gpu.device.key, str(gpu.device.ordinal))

    for name in devices:
        if not any(answers_to(gpu, name) for gpu in timeline.gpus):
            exists = ", ".join(gpu.device.key for gpu in timeline.gpus) or "none"
            raise OptionError(f"no GPU with work matches the device {name!r}; the trace has {exists}")
    return [gpu for gpu in timeline.gpus if not devices or any(answers_to(gpu, name) for name in devices)]


def _range_on_gpu(gpu: GpuTimeline, calls: pl.DataFrame, ranges: pl.DataFrame) -> Span:
    """From the first of the ranges to the last, moved to where the GPU got to the work launched in them."""
    host = Span(int(column(ranges, "start_ns").min()), int(column(ranges, "end_ns").max()))
    ops = gpu.ops.select("call", "end_ns").filter(pl.col("call") != NO_CALL)
    launch_ns, end_ns = column(calls, "start_ns")[column(ops, "call")], column(ops, "end_ns")
    return Span(*(int(end_ns[launch_ns < time_ns].max(initial=time_ns)) for time_ns in host))


def _clipped(span: Span, extent: Span) -> Span | None:
    inner = Span(max(span.start_ns, extent.start_ns), min(span.end_ns, extent.end_ns))
    return inner if inner.length_ns > 0 or inner == extent else None


def _asked_window(timeline: Timeline, gpu: GpuTimeline, selection: Selection) -> Span | None:
    if selection.range_name is not None:
        ranges = ranges_called(timeline.host.ranges, selection.range_name, "window")
        return _clipped(_range_on_gpu(gpu, timeline.host.calls, ranges), gpu.extent)
    start_ns = gpu.extent.start_ns if selection.start_ns is None else selection.start_ns
    return _clipped(Span(start_ns, gpu.extent.end_ns if selection.end_ns is None else selection.end_ns), gpu.extent)


def _steady_edges(ledger: Ledger, starts_ns: Ints) -> Ints:
    """Leave out the first step, and any right after it that are slow because they still load or allocate."""
    edges_ns = starts_ns[1:] if len(starts_ns) > 2 else starts_ns
    lengths_ns = np.diff(edges_ns)
    usual_ns = np.median(lengths_ns)
    if lengths_ns[0] <= SLOW_WARMUP_RATIO * usual_ns:
        return edges_ns
    times_ns = ledger.between(edges_ns)
    setup_ns = times_ns[Cause.INITIALIZATION] + times_ns[Cause.ALLOCATION] + times_ns[Cause.PROFILER]
    excess_ns = lengths_ns - usual_ns
    warming = (lengths_ns > SLOW_WARMUP_RATIO * usual_ns) & (setup_ns - np.median(setup_ns) > excess_ns / 4)
    return edges_ns[int(np.argmin(warming)) :]


def _gpu_window(timeline: Timeline, gpu: GpuTimeline, ledger: Ledger, window: Span, selection: Selection) -> GpuWindow:
    ranges = timeline.host.ranges
    sequence = kernel_sequence(gpu.ops_in(window), timeline.host.calls, timeline.blocking).after_tuning()
    if selection.step_marker is None:
        loop = find_loop(sequence, ranges)
    else:
        markers = ranges_called(ranges, selection.step_marker, "step marker")
        loop = loop_from_marker(sequence, markers, markers["label"][0])
    phases, chosen = find_phases(sequence, ranges, loop), selection.kind in ("time", "nvtx")
    if selection.range_name and (asked := ranges_called(ranges, selection.range_name, "window")).height > 1:
        phases = range_phases(sequence, asked, loop)
    if loop is None or len(loop.starts_ns) < 2:
        return GpuWindow(gpu, ledger, window, None, np.empty(0, dtype=np.int64), phases, chosen)
    # A window of the user's own may begin mid-run, where the first step is as good as any.
    edges_ns = _steady_edges(ledger, loop.starts_ns) if window.start_ns == gpu.extent.start_ns else loop.starts_ns
    steady = Span(int(edges_ns[0]), int(edges_ns[-1]))
    return GpuWindow(gpu, ledger, steady if selection.kind == "auto" else window, loop, edges_ns, phases, chosen)


def choose_window(timeline: Timeline, ledgers: list[Ledger], selection: Selection, partial_read: bool) -> Window:
    chosen = _chosen_gpus(timeline, selection.devices)
    spans = [(gpu, span) for gpu in chosen if (span := _asked_window(timeline, gpu, selection))]
    gpus = parallel.each(lambda pair: _gpu_window(timeline, pair[0], ledgers[pair[0].index], pair[1], selection), spans)
    if chosen and not gpus:
        first_ns, last_ns = min(gpu.extent.start_ns for gpu in chosen), max(gpu.extent.end_ns for gpu in chosen)
        raise OptionError(
            f"the window holds no GPU time; {'near it, ' if partial_read else ''}"
            f"the GPU works from {units.timestamp(first_ns)} to {units.timestamp(last_ns)}"
        )
    leader = leading_gpu(gpus)
    if gpus and leader is None and selection.step_marker is not None:
        raise OptionError(
            f"fewer than two ranges called {selection.step_marker!r} are followed by a kernel launch in the window, "
            "so they cannot mark steps; choose a range that repeats"
        )
    if leader is None or selection.kind != "auto":
        return Window(gpus)
    # A GPU with no loop of its own is judged over the same time as the others.
    return Window([gpu if gpu.loop else replace(gpu, span=_clipped(leader.span, gpu.span) or gpu.span) for gpu in gpus])
