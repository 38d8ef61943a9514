"""The GPU waits for its next batch."""

import math
from collections import Counter, defaultdict

import polars as pl

from nsys_diagnose import units
from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.fixes import Fix, FixKind
from nsys_diagnose.result import Confidence, Fact
from nsys_diagnose.rules.base import Blind, Draft, Rule, fact, in_framework, needs_calls
from nsys_diagnose.rules.evidence import breakdown, by_event, by_range
from nsys_diagnose.rules.frames import hot_frames
from nsys_diagnose.study import PLAIN_CUDA, SUSPECT_HOST_SHARE, Study, reasons_of
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.timeline.stalls import FETCH, OFF_CPU, PREP, UNKNOWN, WORKERS, split_stalls
from nsys_diagnose.timeline.transfers import total_bytes
from nsys_diagnose.trace import THREADS_PER_PID, OpKind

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


def _stalls(study: Study) -> dict[str, list[tuple[int, Spans]]]:
    found = defaultdict(list)
    for thread, spans in study.host_time(reasons_of(Cause.DATA_STALL)):
        for kind, part in split_stalls(study.timeline, thread, spans).items():
            found[kind].append((thread, part))
    return found


def _worker_count(study: Study) -> int | None:
    """Processes that were active during the window and launched nothing, for each process that did."""
    launchers = {team[0] // THREADS_PER_PID for team in study.timeline.threads.teams}
    for events in (study.timeline.cpu_samples, study.trace.os_calls):
        during = events.filter(pl.col("start_ns").is_between(*study.scopes[0].window))
        counts = during.group_by(pid=pl.col("thread") // THREADS_PER_PID).len().filter(~pl.col("pid").is_in(launchers))
        if count := counts.filter(pl.col("len") >= MIN_WORKER_ACTIVITY * pl.col("len").max()).height:
            return max(count // len(launchers), 1)
    return None


def _workers_needed(study: Study, kind: str, speedup: float) -> str:
    if kind in (PREP, FETCH):
        # The thread that loads also launches, so a worker needs only the loading part of a step.
        needed = math.ceil(speedup * study.share(Cause.DATA_STALL))
        text = f"about {units.count(needed, 'background worker')}, each as fast as the launching thread is now"
    elif workers := _worker_count(study):
        needed = math.ceil(workers * speedup)
        text = (
            f"about {needed}, if they scale evenly ({units.count(workers, 'worker process', 'worker processes')} seen)"
        )
    else:
        needed = math.ceil(speedup)
        text = f"{units.factor(speedup)} as many as now, if they scale evenly (the trace does not show how many run)"
    if cores := study.trace.cpu_cores:
        each = max(cores // len(study.timeline.gpus), 1)
        text += f"; the machine has {units.count(cores, 'logical core')}" + (
            f", {each} for each GPU" if each < cores else ""
        )
        text += ", too few, so samples must also get cheaper" if needed >= each else ""
    return text


def _rates(study: Study, kind: str) -> tuple[Fact | None, ...]:
    if not study.step_ns or not study.replay.trusted:
        return ()
    speedup, rate = 1 / study.replay.time_left(FIXES), units.SECOND / study.step_ns
    batch_bytes = study.per_step(total_bytes(study.ops(OpKind.H2D))) or 0

    def pace(steps_per_s: float) -> str:
        return f"{steps_per_s:,.4g} steps/s" + (f" ({units.rate(steps_per_s * batch_bytes)})" if batch_bytes else "")

    return (
        fact("The loader gives", pace(float(f"{rate:.3g}"))),
        fact("The GPU could take", pace(float(f"{rate * speedup:.3g}"))),
        fact("Workers to close the gap", _workers_needed(study, kind, speedup)),
    )


def _grounds(study: Study, kind: str) -> tuple[Confidence, str]:
    if study.time_ns(Reason.LOADER_NAMED) >= study.time_ns(Reason.LOADER_PATTERN):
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


def _draft(study: Study) -> Draft:
    stalls, cost_ns = _stalls(study), study.time_ns(Cause.DATA_STALL)
    times_ns = Counter({kind: sum(spans.total_ns for _, spans in parts) for kind, parts in stalls.items()})
    kind = max(_KINDS, key=lambda kind: times_ns[kind])
    confidence, why = _grounds(study, kind)
    reasons = reasons_of(Cause.DATA_STALL)
    extra = {FETCH: (_STORAGE,), PREP: (_CHEAPER,)}.get(kind, (_CHEAPER, _SLOW_WORKERS))
    return Draft(
        title="Feed the GPU in time",
        seen=f"The GPU waited for input for {study.amount(cost_ns)}.",
        why=why,
        confidence=confidence,
        facts=(
            fact("Kind of stall", breakdown({_KINDS[kind]: time_ns for kind, time_ns in times_ns.items()}, cost_ns)),
            fact("NVTX ranges", by_range(study, *reasons)),
            fact("OS calls", by_event(study, study.trace.os_calls, *reasons)),
            *_rates(study, kind),
        ),
        frames=hot_frames(study, stalls.get(kind, ()), helpers=kind in (WORKERS, OFF_CPU)),
        actions=in_framework(study, _PARALLEL) + extra,
        confirm="Feed one cached batch over and over: the step should fall to about the predicted time.",
        fixes=FIXES,
        assumption="every batch is ready when it is asked for",
    )


def _blind(study: Study) -> Blind | None:
    unannotated = study.trace.ranges.is_empty() or study.trace.os_calls.is_empty()
    if unannotated and study.share(Cause.HOST_CODE) >= SUSPECT_HOST_SHARE:
        reason = "No recurring batch upload was found, but some of the host code could be loading data."
        return Blind(reason, "--trace=cuda,nvtx,osrt")
    return needs_calls(study)


RULE = Rule("data-stall", "Data stall", Cause.DATA_STALL, _draft, _blind)
