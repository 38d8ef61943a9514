"""Why some steps are slower than the rest: the slowest, those that recur, and a drift."""

import re
from collections import Counter
from typing import Protocol

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames, units
from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.mappings import largest
from nsys_diagnose.events.launches import NO_THREAD
from nsys_diagnose.findings import names
from nsys_diagnose.findings.rule import TraceNeeds
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.detail import StepLedgers
from nsys_diagnose.model.program import Drift
from nsys_diagnose.model.result import SlowSteps
from nsys_diagnose.model.trace import COMPUTE_KINDS, OsKind
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.slow_steps import SLOW_RATIO, SlowGroup, find_drift
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.replay.loader_limits import worker_count

TELLING_SHARE = 0.5  # of the excess: a range, kernel or OS call that covers this much names it
MIN_WRITING_SHARE = 0.05  # of the excess; a shorter write is a line of the log, and explains nothing
MIN_EPOCH_STEPS = 33  # few loaders have more than 32 workers, so a rarer stall is not their rhythm
MIN_OVERLAP = 0.25  # of the compute, beyond a usual step's
MAX_COMPARED_STEPS = 200  # on each side, to find the kernel that differs

_LOOKS_LIKE = {
    Cause.DATA_STALL: "the GPU waited longer for its batch",
    Cause.COMMUNICATION: "a late rank, or a slow exchange",
    Cause.ALLOCATION: "the allocator's cache missed",
    Cause.INITIALIZATION: "a new kernel or shape was loaded or compiled",
    Cause.WAITING_FOR_REQUESTS: "no request had arrived",
    Cause.PROFILER: "the profiler flushed its buffers",
}

_HOST_WORK = (*Cause.HOST_CODE.reasons, *Cause.INITIALIZATION.reasons, Reason.AFTER_SYNC)
_ONE_OFF = "a one-off"
# For compute that no one kernel accounts for, by whether it recurs.
_SPREAD = ("more time in many kernels", "extra GPU work, as for an evaluation or a larger input")


class StepNeeds(TraceNeeds, Protocol):
    step_ledgers: StepLedgers | None


def _steps(gpu: GpuWindow, rows: Ints) -> Spans:
    return Spans.of(gpu.edges_ns[rows], gpu.edges_ns[rows + 1])


def _mean_kernel_ns(gpu: GpuWindow, rows: Ints) -> dict[str, float]:
    """Each kernel's time in the mean of these steps."""
    rows = rows[:: len(rows) // MAX_COMPARED_STEPS + 1]
    ops = gpu.timeline.ops.select("name", "kind", "start_ns", "end_ns")
    firsts, ends = (np.searchsorted(column(ops, "start_ns"), gpu.edges_ns[own]) for own in (rows, rows + 1))
    inside = frames.taken(ops, blocks.joined(map(np.arange, firsts, ends)))

    def timed(part: pl.DataFrame) -> pl.DataFrame:
        return part.filter(pl.col("kind").is_in(COMPUTE_KINDS)).select("name", time_ns=DURATION_NS)

    totals = frames.totals(inside, ["name"], pl.col("time_ns").sum(), first=timed)
    return {name: time_ns / len(rows) for name, time_ns in totals.iter_rows()}


def _kernel_behind(gpu: GpuWindow, slow: Ints, others: Ints) -> tuple[str, bool] | None:
    """The kernel that makes up most of the difference in kernel time, and whether the other steps lack it."""
    slow_ns, usual_ns = _mean_kernel_ns(gpu, slow), _mean_kernel_ns(gpu, others) if len(others) else {}
    extra_ns = {name: max(time_ns - usual_ns.get(name, 0), 0) for name, time_ns in slow_ns.items()}
    # A new kernel also holds up those that run beside it, so its own time counts double.
    weights = {name: time_ns * (1 if name in usual_ns else 2) for name, time_ns in extra_ns.items()}
    name = max(sorted(weights), key=weights.__getitem__, default=None)
    if name is None or weights[name] <= TELLING_SHARE * sum(weights.values()):
        return None
    return name, name not in usual_ns


def _overlap(gpu: GpuWindow, steps: StepLedgers, rows: Ints) -> float:
    """The kernels' summed time in these steps, over the time for which any ran."""
    compute_ns = float(steps.times_ns[Cause.COMPUTE][rows].mean()) if len(rows) else 0
    return sum(_mean_kernel_ns(gpu, rows).values()) / compute_ns if compute_ns else 1


def _more_launches(gpu: GpuWindow, slow: Ints, others: Ints) -> str:
    counts = np.diff(np.searchsorted(column(gpu.timeline.ops, "start_ns"), gpu.edges_ns))
    own, usual = (int(np.median(counts[rows])) if len(rows) else 0 for rows in (slow, others))
    if not (gpu.loop and own > SLOW_RATIO * usual > 0):
        return ""
    launched = np.diff(gpu.loop.firsts[gpu.loop.warm_up_count :])
    if launched.max() <= SLOW_RATIO * np.median(launched):
        return (
            "no step launches more than another, so this is work of the steps next to it, which overlap it on the GPU"
        )
    return f"it holds {own:,} operations, where a usual step has {usual:,}"


def _extra_kernels(gpu: GpuWindow, slow: Ints, others: Ints) -> list[str]:
    """Those that only the slow steps run, the longest first."""
    slow_ns, usual_ns = _mean_kernel_ns(gpu, slow), _mean_kernel_ns(gpu, others) if len(others) else None
    return sorted(slow_ns.keys() - usual_ns.keys(), key=lambda name: (-slow_ns[name], name)) if usual_ns else []


def _is_step(gpu: GpuWindow, label: str) -> bool:
    """A range that merely opens each step, such as a decoder's call, still says what the host did."""
    return gpu.loop is not None and label == gpu.loop.label and bool(catalogue.STEP_RANGE.search(label))


def _is_one_gap(gpu: GpuWindow, steps: Spans, usual: Spans, excess_ns: int) -> bool:
    """Whether each step's excess is mostly a single gap, which the ledger takes for dispatch by its length alone."""
    slow_ns, usual_ns = (
        (gpu.ledger.pieces[Reason.DISPATCH] & own).longest(len(own)).total_ns / len(own) for own in (steps, usual)
    )
    return (slow_ns - usual_ns) * len(steps) >= TELLING_SHARE * excess_ns > 0


def _explanation(run: StepNeeds, gpu: GpuWindow, steps: Spans, cause: Cause, excess_ns: int, every: int | None) -> str:
    timeline = run.timeline
    if cause == Cause.DATA_STALL and every:
        if every >= MIN_EPOCH_STEPS and worker_count(run.window, timeline) != every:
            return f"the loader, as at the start of an epoch or a file of {every} batches"
        if worker_count(run.window, timeline) == every:
            return f"loader workers: the {every} of them deliver their batches together, and are then all busy"
        return f"the loader, as when {every} workers deliver together, or {every} batches make up a file or an epoch"
    usual = _steps(gpu, np.flatnonzero(np.diff(gpu.edges_ns) <= np.median(np.diff(gpu.edges_ns))))
    prefills = gpu.tokens.prefill if gpu.tokens else Spans.of()
    if (prefills & steps).total_ns >= TELLING_SHARE * excess_ns and (
        prefills & usual
    ).total_ns < TELLING_SHARE * usual.total_ns:
        return "the prefill of the next request"
    labels: Counter[str] = Counter()
    for times_ns in timeline.threads.time_by_group(steps):
        labels |= times_ns
    writing = (run.activity.os_time(group[0], OsKind.WRITE) for group in timeline.threads.stream_groups)
    writing_ns = sum((spans & steps).total_ns for spans in writing if len(spans))
    for name, pattern in catalogue.OCCASIONAL_WORK.items():
        matching = {label: time_ns for label, time_ns in labels.items() if pattern.search(label)}
        if sum(matching.values()) >= TELLING_SHARE * excess_ns:
            return f"{name}, in \u201c{names.range(max(sorted(matching), key=labels.__getitem__))}\u201d"
    if writing_ns >= TELLING_SHARE * excess_ns:
        return "file writes, as for a checkpoint"
    if run.window.faulting_ns(steps) >= TELLING_SHARE * excess_ns:
        return "page faults on managed memory"
    if (gpu.ledger.pieces[Reason.COLLECTING] & steps).total_ns >= TELLING_SHARE * excess_ns > 0:
        return "Python's garbage collector"
    if cause == Cause.COMPUTE:
        return ""
    if cause in (Cause.HOST_CODE, Cause.SYNC):
        idle = Spans.merge(gpu.ledger.pieces[reason] & steps for reason in _HOST_WORK)
        for times_ns in timeline.threads.time_by_group(idle):
            named_ns = {label: time_ns for label, time_ns in times_ns.items() if not _is_step(gpu, label)}
            if sum(named_ns.values()) >= TELLING_SHARE * excess_ns > 0:
                [(label, time_ns)] = largest(named_ns, 1)
                others = " and other ranges" * (time_ns < TELLING_SHARE * excess_ns)
                return f"host code in \u201c{names.range(label)}\u201d{others}"
        if cause == Cause.SYNC and idle.total_ns >= TELLING_SHARE * excess_ns:
            return "the host's time after a blocking call"
    if cause == Cause.HOST_CODE:
        writes = frames.filtered(timeline.host.os_calls, kind=int(OsKind.WRITE))
        gaps = (run.activity.host_gaps(group[0]) & steps for group in timeline.threads.stream_groups)
        around_ns = sum(own[own.touches(Spans.cover(writes))].total_ns for own in gaps)
        if around_ns >= TELLING_SHARE * excess_ns and writing_ns >= MIN_WRITING_SHARE * excess_ns:
            return "host code that also writes to a file"
        return "host code that no range of its own names"
    if cause == Cause.LAUNCH_OVERHEAD and _is_one_gap(gpu, steps, usual, excess_ns):
        return "one short pause of the host, which may be the program's own work"
    return _LOOKS_LIKE.get(cause, "periodic work" if every else _ONE_OFF)


def _own_name(run: StepNeeds, gpu: GpuWindow, row: int, first: int) -> str | None:
    """Of a step's range, if the program numbers its steps otherwise than the report does."""
    if gpu.loop is None or "#" not in (gpu.loop.label or ""):
        return None
    ops = gpu.timeline.ops_in(Span(*gpu.edges_ns[row : row + 2].tolist()))
    thread, launch_ns = ops.select("thread", "launch_ns").row(0) if ops.height else (NO_THREAD, 0)
    around = run.timeline.threads.ranges_at(thread, launch_ns) if thread != NO_THREAD else None
    own = around.filter(label=gpu.loop.label)["name"].to_list() if around is not None else []
    return next((name for name in own if str(first + row) not in re.findall(r"\d+", name)), None)


def explained(run: StepNeeds, gpu: GpuWindow, steps: StepLedgers, group: SlowGroup) -> SlowSteps:
    rows, cause, every, excess_ns = group
    explanation, kernel = _explanation(run, gpu, _steps(gpu, rows), cause, excess_ns, every), None
    usual = np.setdiff1d(np.flatnonzero(steps.duration_ns <= np.median(steps.duration_ns)), rows)
    if cause == Cause.COMPUTE and (behind := _kernel_behind(gpu, rows, usual)):
        kernel = names.kernel(behind[0])
        what = f"{kernel}, which a usual step does not run" if behind[1] else f"more time in {kernel}"
        explanation = f"{explanation}: {what}" if explanation else what
    elif not explanation and _overlap(gpu, steps, rows) > _overlap(gpu, steps, usual) + MIN_OVERLAP:
        explanation = "kernels of several streams run at once in it, as when two steps overlap"
    elif not (explanation or every) and (launches := _more_launches(gpu, rows, usual)):
        explanation = launches
    elif (explanation in (_ONE_OFF, "periodic work") or cause == Cause.COMMUNICATION) and (
        extra := _extra_kernels(gpu, rows, usual)
    ):
        more = f" and {units.count(len(extra) - 1, 'other kernel')}" if len(extra) > 1 else ""
        explanation = f"it also runs {names.kernel(extra[0])}{more}, which a usual step does not"
    explanation = explanation or _SPREAD[bool(every)]
    if not every and (own := _own_name(run, gpu, int(rows[0]), steps.first)):
        explanation += f" (this step's first kernel is in \u201c{names.range(own)}\u201d)"
    return SlowSteps(
        first=steps.first + int(rows[0]),
        count=len(rows),
        every=every,
        start_ns=int(steps.start_ns[rows[0]]),
        excess_ns=excess_ns,
        excess_per_step_ns=round(excess_ns / len(steps.start_ns)) if every else None,
        cause=cause.value,
        kernel=kernel,
        explanation=explanation,
    )


def drift(gpu: GpuWindow, steps: StepLedgers) -> Drift | None:
    if (found := find_drift(steps)) is None:
        return None
    early, late, cause = found
    early_ns, late_ns = (round(float(np.median(steps.duration_ns[rows]))) for rows in (early, late))
    slower, faster = (late, early) if late_ns > early_ns else (early, late)
    behind = _kernel_behind(gpu, slower, faster) if cause == Cause.COMPUTE else None
    return Drift(
        early_ns=early_ns, late_ns=late_ns, cause=cause.value, kernel=names.kernel(behind[0]) if behind else None
    )
