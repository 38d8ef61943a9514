"""The GPU waits for its next batch."""

import math
from collections import Counter, defaultdict

import polars as pl

from nsys_diagnose.analysis.compute.transfers import total_bytes
from nsys_diagnose.analysis.idle.host import HostActivity
from nsys_diagnose.analysis.idle.stalls import FETCH, OFF_CPU, PREP, UNKNOWN, WORKERS, split_stalls
from nsys_diagnose.analysis.replay.predict import Replay
from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.core import units
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.findings.evidence import Evidence
from nsys_diagnose.findings.facts import amount, breakdown, fact
from nsys_diagnose.findings.framework import PLAIN_CUDA, Framework
from nsys_diagnose.findings.hot_frames import HotFrames
from nsys_diagnose.findings.rules.base import SUSPECT_HOST_SHARE, Draft, NotCheckable, Rule, needs_calls
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.result import Confidence, Fact
from nsys_diagnose.model.trace import THREADS_PER_PID, CaptureInfo, OpKind

FIXES = (Fix(FixKind.DATA),)
MIN_WORKER_ACTIVITY = 0.2  # of the busiest helper process's records; quieter ones are monitors, not workers

_KINDS = {
    WORKERS: "waiting for workers",
    FETCH: "fetch (file or network reads)",
    PREP: "prep (CPU work on the launching thread)",
    OFF_CPU: "off the CPU (waiting for workers or for storage)",
    UNKNOWN: "not shown by this trace",
}
_PARALLEL = {
    "PyTorch": (
        "Raise `num_workers` on the `DataLoader`, with `persistent_workers=True` and `pin_memory=True` so that "
        "neither restarts nor pinning fall on the training thread.",
    ),
    "JAX": ("Load in background workers (Grain's `mp_prefetch`, or `tf.data`), and `jax.device_put` one batch ahead.",),
    "TensorFlow": ("Use `num_parallel_calls=tf.data.AUTOTUNE` in `map` and `interleave`, and end with `prefetch`.",),
    PLAIN_CUDA: ("Load in producer threads that fill a ring of pinned buffers, a few batches ahead of the GPU.",),
}
_CHEAPER = "Make a sample cheaper: decode and resize once offline, cache the result, or augment on the GPU."
_SLOW_WORKERS = "If the workers themselves wait on I/O, stage the data on a local disk, in large shards."
_STORAGE = "Read from faster storage: stage the data on a local disk, and pack small files into large shards."


def _stalls(timeline: Timeline, activity: HostActivity, evidence: Evidence) -> dict[str, list[tuple[int, Spans]]]:
    by_kind = defaultdict(list)
    for thread, spans in evidence.idle_by_thread(Cause.DATA_STALL.reasons):
        for kind, part in split_stalls(timeline, activity, thread, spans).items():
            by_kind[kind].append((thread, part))
    return by_kind


def worker_count(window: Window, timeline: Timeline) -> int | None:
    """Processes that were active during the window and launched nothing, for each process that did."""
    launchers = {thread // THREADS_PER_PID for thread in timeline.threads.group_leaders}
    for events in (timeline.cpu_samples, timeline.host.os_calls):
        during = events.filter(pl.col("start_ns").is_between(*window.gpus[0].span))
        counts = during.group_by(pid=pl.col("thread") // THREADS_PER_PID).len().filter(~pl.col("pid").is_in(launchers))
        if count := counts.filter(pl.col("len") >= MIN_WORKER_ACTIVITY * pl.col("len").max()).height:
            return max(count // len(launchers), 1)
    return None


def _workers_needed(window: Window, timeline: Timeline, capture: CaptureInfo, kind: str, speedup: float) -> Fact | None:
    workers = each = None
    if kind in (PREP, FETCH):
        # The thread that loads also launches, so a worker needs only the loading part of a step.
        needed = math.ceil(speedup * window.share(Cause.DATA_STALL))
        text = f"about {units.count(needed, 'background worker')}, each as fast as the launching thread is now"
    elif workers := worker_count(window, timeline):
        needed = math.ceil(workers * speedup)
        text = (
            f"about {needed}, if they scale evenly ({units.count(workers, 'worker process', 'worker processes')} seen)"
        )
    else:
        needed = math.ceil(speedup)
        text = f"{units.factor(speedup)} as many as now, if they scale evenly (the trace does not show how many run)"
    if cores := capture.cpu_cores:
        each = max(cores // len(timeline.gpus), 1)
        text += f"; the machine has {units.count(cores, 'logical core')}" + (
            f", {each} for each GPU" if each < cores else ""
        )
        text += ", too few, so samples must also get cheaper" if needed >= each else ""
    return fact(
        "Workers to close the gap",
        text,
        workers_seen=workers,
        workers_needed=needed if workers or kind in (PREP, FETCH) else None,
        worker_ratio=speedup if kind not in (PREP, FETCH) else None,
        logical_cores=cores,
        cores_per_gpu=each,
    )


def _rates(
    window: Window, timeline: Timeline, capture: CaptureInfo, replay: Replay, kind: str
) -> tuple[Fact | None, ...]:
    if not window.step_ns or not replay.trusted:
        return ()
    speedup, rate = 1 / replay.time_left(FIXES), units.SECOND / window.step_ns
    batch_bytes = window.per_step(total_bytes(window.ops(OpKind.H2D))) or 0

    def pace(label: str, steps_per_s: float) -> Fact | None:
        shown = float(f"{steps_per_s:.3g}")
        value = f"{shown:,.4g} steps/s" + (f" ({units.rate(shown * batch_bytes)})" if batch_bytes else "")
        return fact(label, value, steps_per_s=steps_per_s, bytes_per_s=steps_per_s * batch_bytes or None)

    return (
        pace("The loader gives", rate),
        pace("The GPU could take", rate * speedup),
        _workers_needed(window, timeline, capture, kind, speedup),
    )


def _confidence(window: Window, kind: str) -> tuple[Confidence, str]:
    if window.time_ns(Reason.LOADER_NAMED) >= window.time_ns(Reason.LOADER_PATTERN):
        return "measured", "With nothing queued, the launching thread was inside an NVTX range that names data loading."
    pattern = (
        "Each gap ends in an upload of recurring size that opens a repeating kernel sequence, as a batch does, "
        "and the launching thread issued nothing meanwhile. "
    )
    if kind in (WORKERS, FETCH):
        return "likely", f"{pattern}The OS trace shows it {'blocked' if kind == WORKERS else 'reading'}."
    return (
        "inferred",
        f"{pattern}No NVTX range or OS call confirms it: other host work before the upload looks the same.",
    )


def _draft(
    window: Window,
    timeline: Timeline,
    activity: HostActivity,
    capture: CaptureInfo,
    replay: Replay,
    evidence: Evidence,
    code: HotFrames,
    framework: Framework,
) -> Draft:
    stalls, cost_ns = _stalls(timeline, activity, evidence), window.time_ns(Cause.DATA_STALL)
    times_ns = Counter({kind: sum(spans.total_ns for _, spans in parts) for kind, parts in stalls.items()})
    kind = max(_KINDS, key=lambda kind: times_ns[kind])
    confidence, why = _confidence(window, kind)
    reasons = Cause.DATA_STALL.reasons
    extra = {FETCH: (_STORAGE,), PREP: (_CHEAPER,)}.get(kind, (_CHEAPER, _SLOW_WORKERS))
    return Draft(
        title="Feed the GPU in time",
        seen=f"The GPU waited for input for {amount(window, cost_ns)}.",
        why=why,
        confidence=confidence,
        facts=(
            breakdown("Kind of stall", {_KINDS[kind]: time_ns for kind, time_ns in times_ns.items()}, cost_ns),
            evidence.by_range("NVTX ranges", *reasons),
            evidence.by_event("OS calls", timeline.host.os_calls, *reasons),
            *_rates(window, timeline, capture, replay, kind),
        ),
        frames=code.during(stalls.get(kind, ()), helpers=kind in (WORKERS, OFF_CPU)),
        actions=framework.actions(_PARALLEL) + extra,
        confirm="Feed one cached batch over and over: the step should fall to about the predicted time.",
        fixes=FIXES,
        assumption="every batch is ready when it is asked for",
    )


def _not_checkable(window: Window, timeline: Timeline) -> NotCheckable | None:
    unannotated = timeline.host.ranges.is_empty() or timeline.host.os_calls.is_empty()
    if unannotated and window.share(Cause.HOST_CODE) >= SUSPECT_HOST_SHARE:
        reason = "No recurring batch upload was found, but some of the host code could be loading data."
        return NotCheckable(reason, "--trace=cuda,nvtx,osrt")
    return needs_calls(timeline)


RULE = Rule("data-stall", "Data stall", Cause.DATA_STALL, _draft, _not_checkable)
