"""Choose the stretch of each GPU's time that the diagnosis is about."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from nsys_diagnose import parallel, units
from nsys_diagnose.arrays import Ints, column
from nsys_diagnose.causes import Cause
from nsys_diagnose.errors import OptionError
from nsys_diagnose.selection import Selection
from nsys_diagnose.timeline.build import GpuTimeline, Timeline
from nsys_diagnose.timeline.intervals import Span
from nsys_diagnose.timeline.launches import NO_CALL
from nsys_diagnose.timeline.loops import Loop, find_loop, loop_from_marker
from nsys_diagnose.timeline.phases import PhaseSpans, find_phases, range_phases
from nsys_diagnose.timeline.sequence import kernel_sequence

SLOW_WARMUP_RATIO = 1.5  # a leading step this much over the median, for want of set-up, is still warm-up
LISTED_NAMES = 12  # in an error, enough to find the right name and still read as one line


@dataclass(frozen=True)
class Scope:
    """One GPU, and the part of its time under study."""

    timeline: GpuTimeline
    window: Span
    loop: Loop | None
    edges_ns: Ints
    """The start of each steady step, and the end of the last. Empty without a loop."""
    phases: list[PhaseSpans]
    chosen: bool
    """Whether the user gave the window, by time or by range."""

    @property
    def ops(self) -> pl.DataFrame:
        return self.timeline.ops_in(self.window)

    @property
    def step_count(self) -> int:
        return max(len(self.edges_ns) - 1, 0)


def listed(names: list[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:LISTED_NAMES])
    return shown + (f" and {len(names) - LISTED_NAMES:,} more" if len(names) > LISTED_NAMES else "")


def ranges_called(ranges: pl.DataFrame, text: str, purpose: str) -> pl.DataFrame:
    """An exact name wins, then a name without its counter, then any name that holds the text."""
    label = pl.col("label").cast(pl.String)
    for wanted in (
        (pl.col("name") == text) | (label == text),
        label.str.to_lowercase().str.strip_chars_end(" _#") == text.lower(),
        pl.col("name").str.to_lowercase().str.contains(text.lower(), literal=True),
    ):
        if not (found := ranges.filter(wanted)).is_empty():
            return found
    totals = ranges.group_by("label").agg(
        pl.col("library").all(), time_ns=(pl.col("end_ns") - pl.col("start_ns")).sum()
    )
    names = totals.sort("library", "time_ns", "label", descending=[False, True, False])["label"].to_list()
    exists = f"the trace has {listed(names)}" if names else "the trace has no NVTX ranges (capture with --trace=nvtx)"
    raise OptionError(f"no NVTX range matches the {purpose} {text!r}; {exists}")


def _chosen_gpus(timeline: Timeline, devices: tuple[str, ...]) -> list[GpuTimeline]:
    def answers_to(gpu: GpuTimeline, name: str) -> bool:
        return name in (gpu.gpu.key, str(gpu.gpu.ordinal))

    for name in devices:
        if not any(answers_to(gpu, name) for gpu in timeline.gpus):
            exists = ", ".join(gpu.gpu.key for gpu in timeline.gpus) or "none"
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
        ranges = ranges_called(timeline.trace.ranges, selection.range_name, "window")
        return _clipped(_range_on_gpu(gpu, timeline.trace.calls, ranges), gpu.extent)
    start_ns = gpu.extent.start_ns if selection.start_ns is None else selection.start_ns
    return _clipped(Span(start_ns, gpu.extent.end_ns if selection.end_ns is None else selection.end_ns), gpu.extent)


def _steady_edges(gpu: GpuTimeline, starts_ns: Ints) -> Ints:
    """Leave out the first step, and any right after it that are slow because they still load or allocate."""
    edges_ns = starts_ns[1:] if len(starts_ns) > 2 else starts_ns
    lengths_ns = np.diff(edges_ns)
    usual_ns = np.median(lengths_ns)
    if lengths_ns[0] <= SLOW_WARMUP_RATIO * usual_ns:
        return edges_ns
    times_ns = gpu.ledger.between(edges_ns)
    setup_ns = times_ns[Cause.INITIALIZATION] + times_ns[Cause.ALLOCATION] + times_ns[Cause.PROFILER]
    excess_ns = lengths_ns - usual_ns
    warming = (lengths_ns > SLOW_WARMUP_RATIO * usual_ns) & (setup_ns - np.median(setup_ns) > excess_ns / 4)
    return edges_ns[int(np.argmin(warming)) :]


def _scope(timeline: Timeline, gpu: GpuTimeline, window: Span, selection: Selection) -> Scope:
    ranges = timeline.trace.ranges
    sequence = kernel_sequence(gpu.ops_in(window), timeline.trace.calls, timeline.host.blocking).after_tuning()
    if selection.step_marker is None:
        loop = find_loop(sequence, ranges)
    else:
        markers = ranges_called(ranges, selection.step_marker, "step marker")
        loop = loop_from_marker(sequence, markers, markers["label"][0])
    phases, chosen = find_phases(sequence, ranges, loop), selection.kind in ("time", "nvtx")
    if selection.range_name and (asked := ranges_called(ranges, selection.range_name, "window")).height > 1:
        phases = range_phases(sequence, asked, loop)
    if loop is None or len(loop.starts_ns) < 2:
        return Scope(gpu, window, None, np.empty(0, dtype=np.int64), phases, chosen)
    # A window of the user's own may begin mid-run, where the first step is as good as any.
    edges_ns = _steady_edges(gpu, loop.starts_ns) if window.start_ns == gpu.extent.start_ns else loop.starts_ns
    steady = Span(int(edges_ns[0]), int(edges_ns[-1]))
    return Scope(gpu, steady if selection.kind == "auto" else window, loop, edges_ns, phases, chosen)


def leading_scope(scopes: list[Scope]) -> Scope | None:
    """The GPU whose steps stand for the job's: of those with a loop, the one that computes most."""
    looping = [scope for scope in scopes if scope.loop]
    return max(looping, key=lambda scope: scope.timeline.ledger.by_cause(scope.window)[Cause.COMPUTE], default=None)


def choose_scopes(timeline: Timeline, selection: Selection) -> list[Scope]:
    gpus = _chosen_gpus(timeline, selection.devices)
    windows = [(gpu, _asked_window(timeline, gpu, selection)) for gpu in gpus]
    scopes = parallel.each(
        lambda own: _scope(timeline, *own, selection), [(gpu, window) for gpu, window in windows if window]
    )
    if gpus and not scopes:
        first_ns, last_ns = min(gpu.extent.start_ns for gpu in gpus), max(gpu.extent.end_ns for gpu in gpus)
        raise OptionError(
            f"the window holds no GPU time; {'near it, ' if timeline.trace.partial else ''}"
            f"the GPU works from {units.timestamp(first_ns)} to {units.timestamp(last_ns)}"
        )
    leader = leading_scope(scopes)
    if scopes and leader is None and selection.step_marker is not None:
        raise OptionError(
            f"fewer than two ranges called {selection.step_marker!r} are followed by a kernel launch in the window, "
            "so they cannot mark steps; choose a range that repeats"
        )
    if leader is None or selection.kind != "auto":
        return scopes
    # A GPU with no loop of its own is judged over the same stretch as the others.
    return [
        scope if scope.loop else replace(scope, window=_clipped(leader.window, scope.window) or scope.window)
        for scope in scopes
    ]
