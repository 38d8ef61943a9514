"""The trace's events under the names that may be shown, for the timeline and the frames."""

import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import categories, column
from nsys_diagnose.core.frames import renamed
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.findings.names import ShownNames
from nsys_diagnose.model.detail import ON_HOST, Detail, GpuDetail, LoopSteps
from nsys_diagnose.model.redaction import clipped
from nsys_diagnose.model.trace import THREADS_PER_PID, CaptureInfo, HostEvents
from nsys_diagnose.program.window import GpuWindow, Window
from nsys_diagnose.topics.steps.slow import StepNeeds

_THREADS = {
    **dict.fromkeys(("thread", "pid", "tid"), pl.Int64),
    **dict.fromkeys(("name", "role", "process"), pl.String),
    "leader": pl.Int64,
    "system_only": pl.Boolean,
}
LISTED_GPUS = 4  # in the name of a process; more are counted


def _gpu(gpu: GpuWindow) -> GpuDetail:
    ops, timeline = gpu.timeline.ops, gpu.timeline
    ops = ops.with_columns(ops["name"].to_physical())
    loops = tuple(
        LoopSteps(own.number, loop.first_number, loop.warm_up_count, loop.starts_ns, own.span.end_ns)
        for own in gpu.segments
        if (loop := own.loop) and own.number
    )
    return GpuDetail(
        gpu.device.key,
        timeline.extent,
        gpu.parts,
        ops,
        gpu.ledger,
        gpu.first_step,
        gpu.edges_ns,
        loops,
        timeline.metrics,
    )


def _op_names(timeline: Timeline, names: ShownNames) -> pl.DataFrame:
    full = [name for gpu in timeline.gpus[:1] for name in categories(gpu.ops["name"])]
    short = list(map(names.kernel, full))
    return pl.DataFrame([short if names.redact else full, short], {"name": pl.String, "short_name": pl.String})


def _ranges(ranges: pl.DataFrame, names: ShownNames) -> pl.DataFrame:
    if not names.redact:
        return ranges
    # Numbered in order of time, since the order of the alphabet would tell something of the names.
    shown = {label: names.range(label) for label in ranges["label"].unique(maintain_order=True)}
    labels = renamed(ranges["label"], lambda label: shown.get(label, ""))
    return ranges.with_columns(labels, name=labels)


def _calls(calls: pl.DataFrame, names: ShownNames) -> pl.DataFrame:
    return calls.with_columns(renamed(calls["name"], names.call)) if names.redact else calls


def _roles(host: HostEvents, launchers: list[int]) -> dict[int, str]:
    """For every thread with an event, the first that fits."""
    others = frames.counts(host.ranges, "thread", "label").filter(~pl.col("thread").is_in(launchers))
    evidence = (
        ("loads data", others.filter(catalogue.matches("label", catalogue.LOADER_RANGE))),
        ("calls MPI", host.mpi_calls),
        ("calls CUDA", host.calls),
        ("opens ranges", others),
        ("", host.os_calls),
        ("", host.overhead),
    )
    roles = dict.fromkeys(launchers, "launches GPU work")
    for role, events in evidence:
        for thread in blocks.distinct(column(events, "thread")).tolist():
            roles.setdefault(thread, role)
    return roles


def _threads(window: Window, timeline: Timeline, capture: CaptureInfo, redact: bool) -> pl.DataFrame:
    leaders, given = timeline.threads.group_leaders, {} if redact else dict(timeline.host.thread_names.iter_rows())
    keys = grouped((pid, gpu.device.key) for gpu in window.gpus for pid in sorted(gpu.timeline.pids))
    places = {pid: place for place, pid in enumerate(keys)}
    launchers = sorted(leaders, key=lambda thread: places.get(thread // THREADS_PER_PID, 0))
    rows = []
    for thread, role in _roles(timeline.host, launchers).items():
        pid, tid = divmod(thread, THREADS_PER_PID)
        process = ", ".join(keys[pid]) if len(keys[pid]) <= LISTED_GPUS else f"{len(keys[pid])} GPUs"
        pid = capture.recorded_pid(pid)
        roles = ", ".join(filter(None, ("main thread" * (tid == pid), role)))
        rows.append((thread, pid, tid, clipped(given.get(thread, "")), roles, process, leaders.get(thread), not role))
    return pl.DataFrame(rows, _THREADS, orient="row")


def event_detail(run: StepNeeds, names: ShownNames) -> Detail:
    window, timeline, path = run.window, run.timeline, run.critical_path
    host, numbers = timeline.host, {gpu.index: number for number, gpu in enumerate(window.gpus)}
    return Detail(
        gpus=tuple(map(_gpu, window.gpus)),
        op_names=_op_names(timeline, names),
        threads=_threads(window, timeline, run.capture, names.redact),
        calls=_calls(timeline.calls_with_blocking, names),
        ranges=_ranges(host.ranges, names),
        os_calls=_calls(host.os_calls, names),
        mpi_calls=_calls(host.mpi_calls, names),
        overhead=_calls(host.overhead, names),
        path=path.stretches.with_columns(pl.col("gpu").replace_strict(numbers, default=ON_HOST, return_dtype=pl.Int64)),
        steps=run.step_ledgers,
    )
