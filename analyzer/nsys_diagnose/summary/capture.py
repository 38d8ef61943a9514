"""A verdict on the capture itself, and the command for a better one."""

import polars as pl

from nsys_diagnose import units
from nsys_diagnose.causes import Cause
from nsys_diagnose.result import Capture, Check, Fact
from nsys_diagnose.study import SUSPECT_HOST_SHARE, Study
from nsys_diagnose.summary.warnings import MIN_LOST_SHARE
from nsys_diagnose.trace import OpKind

MIN_STEADY_STEPS = 10  # fewer cannot show a stall that comes every few steps
MIN_STEADY_SHARE = 0.5  # of the GPU's span; less, and the capture is mostly something else
MIN_SPAN_NS = 100 * units.MS  # with no loop, a shorter capture is dominated by first-call effects
HIGH_PROFILER_SHARE = 0.05  # of the window; enough to reorder the smaller findings

_WARM = ("--capture-range=cudaProfilerApi", "--capture-range-end=stop")
_WARM_ADVICE = "Call cudaProfilerStart() once the program is warm, and cudaProfilerStop() 20 or more steps later."


def _graph_share(study: Study) -> float:
    graphs = study.ops(OpKind.GRAPH) if study.scopes else None
    if graphs is None or graphs.is_empty():
        return 0.0
    return min(int(graphs.select((pl.col("end_ns") - pl.col("start_ns")).sum()).item()) / max(study.window_ns, 1), 1)


def _length_notes(study: Study) -> list[tuple[str, str, tuple[str, ...]]]:
    scope = study.leader
    if study.scopes[0].chosen:
        return []  # the user's window says nothing about the capture's length
    if scope is None:
        span_ns = max(scope.timeline.extent.length_ns for scope in study.scopes)
        if span_ns < MIN_SPAN_NS:
            return [
                ("Too short", f"The GPU works for only {units.duration(span_ns)}, with no loop. {_WARM_ADVICE}", _WARM)
            ]
        return [("No loop", f"Start-up cannot be told from steady work. If there is a loop: {_WARM_ADVICE}", _WARM)]
    notes: list[tuple[str, str, tuple[str, ...]]] = []
    if scope.step_count < MIN_STEADY_STEPS:
        notes.append(
            ("Too short", f"It holds only {units.count(scope.step_count, 'steady step')}. {_WARM_ADVICE}", _WARM)
        )
    extent = scope.timeline.extent
    if (before := (scope.edges_ns[0] - extent.start_ns) / extent.length_ns) > 1 - MIN_STEADY_SHARE:
        message = f"{units.percent(before)} of the GPU's span comes before the steady steps."
        notes.append(("Mostly start-up", message if notes else f"{message} {_WARM_ADVICE}", _WARM))
    return notes


def _notes(study: Study) -> list[tuple[str, str, tuple[str, ...]]]:
    """Label, explanation and the flags that would mend it."""
    trace = study.trace
    notes: list[tuple[str, str, tuple[str, ...]]] = []
    if study.lost_share >= MIN_LOST_SHARE:
        advice = "End with cudaDeviceSynchronize() and cudaProfilerStop(), with an nsys as new as the driver."
        notes.append(("Lost records", advice, ("--cuda-flush-interval=100",)))
    if not study.scopes and study.kernels.groups:
        return [*notes, ("No trace", "Only a trace shows idle time, and how much each kernel matters.", ())]
    if not study.scopes:
        advice = "Trace CUDA in the process that uses the GPU, and make sure that the capture covers its work."
        return [*notes, ("No GPU work", advice, ("--trace-fork-before-exec=true",))]
    notes += _length_notes(study)
    if share := _graph_share(study):
        notes.append(
            ("Opaque graphs", f"CUDA graphs hide {units.percent(share)} of the window.", ("--cuda-graph-trace=node",))
        )
    if study.share(Cause.PROFILER) >= HIGH_PROFILER_SHARE:
        notes.append(
            ("High overhead", f"The profiler itself takes {units.percent(study.share(Cause.PROFILER))}.", _WARM)
        )
    if trace.calls.is_empty():
        notes.append(("No CUDA calls", "Without them, no gap can be given a cause.", ()))
    if trace.ranges.is_empty():
        notes.append(
            ("No NVTX", "Ranges around the step and around data loading would turn inference into evidence.", ())
        )
    if study.share(Cause.HOST_CODE) + study.share(Cause.DATA_STALL) >= SUSPECT_HOST_SHARE:
        if trace.os_calls.is_empty():
            notes.append(("No OS trace", "It would show whether the host was reading, waiting or computing.", ()))
        if study.framework != "CUDA" and study.timeline.python_samples.is_empty():
            message = "They would name the lines that ran in the gaps. Export with --include-json=true to keep them."
            notes.append(("No Python samples", message, ("--python-sampling=true",)))
        elif study.timeline.cpu_samples.is_empty() and study.timeline.python_samples.is_empty():
            notes.append(
                ("No CPU samples", "They would name the functions that ran in the gaps.", ("--sample=process-tree",))
            )
    return notes


def capture(study: Study, checks: tuple[Check, ...]) -> Capture:
    notes = _notes(study)
    flags = [flag for _, _, own in notes for flag in own] + [
        check.capture_flag for check in checks if check.capture_flag
    ]
    traced = ["cuda", "nvtx", "osrt"]
    traced += ["mpi"] if study.trace.mpi_calls.height or any("mpi" in flag for flag in flags) else []
    others = dict.fromkeys(flag for flag in flags if not flag.startswith("--trace="))
    command = " ".join(["nsys profile", f"--trace={','.join(traced)}", *others, "-o report", "APP ARGS"])
    labels = ", ".join(label[0].lower() + label[1:] for label, _, _ in notes)
    return Capture(
        summary=f"Limits of this capture: {labels}." if notes else "The capture is sound.",
        notes=tuple(Fact(label=label, value=text) for label, text, _ in notes),
        command=command if notes or flags else None,
        exporter_version=study.trace.exporter_version,
    )
