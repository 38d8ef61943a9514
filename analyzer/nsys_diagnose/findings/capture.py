"""A verdict on the capture itself, and the command for a better one."""

from typing import NamedTuple

import polars as pl

from nsys_diagnose.analysis.compute.kernels import Kernels
from nsys_diagnose.analysis.compute.operators import Operators
from nsys_diagnose.analysis.replay.loader_limits import worker_count
from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.analysis.timeline.lost_records import LostRecords
from nsys_diagnose.core import units
from nsys_diagnose.findings.framework import Framework
from nsys_diagnose.findings.rules.base import SUSPECT_HOST_SHARE
from nsys_diagnose.findings.warnings import MIN_LOST_SHARE
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.result import Capture, Check, Fact
from nsys_diagnose.model.trace import CaptureInfo, OpKind

MIN_STEADY_STEPS = 10  # fewer cannot show a stall that comes every few steps
MIN_STEADY_SHARE = 0.5  # of the GPU's span; less, and the capture is mostly something else
MIN_SPAN_NS = 100 * units.MS  # with no loop, a shorter capture is dominated by first-call effects
HIGH_PROFILER_SHARE = 0.05  # of the window; enough to reorder the smaller findings
SHAPES_FROM_VERSION = (2025, 1)  # an nsys that does not know an option refuses to run

_SHAPES_FLAG = "--pytorch=autograd-shapes-nvtx"
_WARM = ("--capture-range=cudaProfilerApi", "--capture-range-end=stop")
_WARM_ADVICE = "Call cudaProfilerStart() once the program is warm, and cudaProfilerStop() 20 or more steps later."


class _Note(NamedTuple):
    label: str
    text: str
    flags: tuple[str, ...] = ()
    """Those of `nsys profile` that would mend it."""


def _graph_share(window: Window) -> float:
    graphs = window.ops(OpKind.GRAPH) if window.gpus else None
    if graphs is None or graphs.is_empty():
        return 0.0
    return min(int(graphs.select((pl.col("end_ns") - pl.col("start_ns")).sum()).item()) / max(window.total_ns, 1), 1)


def _length_notes(window: Window) -> list[_Note]:
    gpu = window.leader
    if window.gpus[0].chosen:
        return []  # the user's window says nothing about the capture's length
    if window.is_cold:
        return [
            _Note("Cold", f"It holds set-up and a first pass, which loads kernels and allocates. {_WARM_ADVICE}", _WARM)
        ]
    if gpu is None:
        span_ns = max(gpu.timeline.extent.length_ns for gpu in window.gpus)
        if span_ns < MIN_SPAN_NS:
            return [
                _Note(
                    "Too short",
                    f"The GPU works for only {units.duration(span_ns)}, with no loop. {_WARM_ADVICE}",
                    _WARM,
                )
            ]
        return [
            _Note("No loop", f"Start-up cannot be told from steady work. If there is a loop: {_WARM_ADVICE}", _WARM)
        ]
    notes: list[_Note] = []
    if gpu.step_count < MIN_STEADY_STEPS:
        notes.append(
            _Note("Too short", f"It holds only {units.count(gpu.step_count, 'steady step')}. {_WARM_ADVICE}", _WARM)
        )
    extent = gpu.timeline.extent
    if (before := (gpu.edges_ns[0] - extent.start_ns) / extent.length_ns) > 1 - MIN_STEADY_SHARE:
        message = f"{units.percent(before)} of the GPU's span comes before the steady steps."
        notes.append(_Note("Mostly start-up", message if notes else f"{message} {_WARM_ADVICE}", _WARM))
    return notes


def _shape_notes(window: Window, capture: CaptureInfo, operators: Operators, framework: Framework) -> list[_Note]:
    if framework.name != "PyTorch" or operators.has_shapes or not window.time_ns(Cause.COMPUTE):
        return []
    text = (
        "They would give each operator's FLOPs and bytes, a roofline and MFU. Recording them slows the host, so take"
        " idle time from this capture. {} Any version records them inside"
        " torch.autograd.profiler.emit_nvtx(record_shapes=True)."
    )
    version = tuple(map(int, capture.exporter_version.split(".")[:2])) if capture.exporter_version else None
    newer = "nsys {}.{} or later".format(*SHAPES_FROM_VERSION)
    if version and version < SHAPES_FROM_VERSION:
        return [_Note("No operator shapes", text.format(f"With {newer}, add {_SHAPES_FLAG}."))]
    return [_Note("No operator shapes", text.format(f"Leave out --pytorch unless you have {newer}."), (_SHAPES_FLAG,))]


def _notes(
    window: Window, timeline: Timeline, lost: LostRecords, kernels: Kernels, framework: Framework
) -> list[_Note]:
    notes: list[_Note] = []
    if lost.share >= MIN_LOST_SHARE:
        advice = "End with cudaDeviceSynchronize() and cudaProfilerStop(), with an nsys as new as the driver."
        notes.append(_Note("Lost records", advice, ("--cuda-flush-interval=100",)))
    if not window.gpus and kernels.groups:
        return [*notes, _Note("No trace", "Only a trace shows idle time, and how much each kernel matters.")]
    if not window.gpus:
        advice = "Trace CUDA in the process that uses the GPU, and make sure that the capture covers its work."
        return [*notes, _Note("No GPU work", advice, ("--trace-fork-before-exec=true",))]
    notes += _length_notes(window)
    if share := _graph_share(window):
        notes.append(
            _Note(
                "Opaque graphs", f"CUDA graphs hide {units.percent(share)} of the window.", ("--cuda-graph-trace=node",)
            )
        )
    if window.share(Cause.PROFILER) >= HIGH_PROFILER_SHARE:
        notes.append(
            _Note("High overhead", f"The profiler itself takes {units.percent(window.share(Cause.PROFILER))}.", _WARM)
        )
    if timeline.host.calls.is_empty():
        notes.append(_Note("No CUDA calls", "Without them, no gap can be given a cause."))
    if timeline.host.ranges.is_empty():
        notes.append(
            _Note("No NVTX", "Ranges around the step and around data loading would turn inference into evidence.")
        )
    if window.share(Cause.HOST_CODE) + window.share(Cause.DATA_STALL) >= SUSPECT_HOST_SHARE:
        if timeline.host.os_calls.is_empty():
            notes.append(_Note("No OS trace", "It would show whether the host was reading, waiting or computing."))
        if framework.is_python and timeline.python_samples.is_empty():
            message = "They would name the lines that ran in the gaps. Export with --include-json=true to keep them."
            notes.append(_Note("No Python samples", message, ("--python-sampling=true",)))
        elif timeline.cpu_samples.is_empty() and timeline.python_samples.is_empty():
            notes.append(
                _Note(
                    "No CPU samples", "They would name the functions that ran in the gaps.", ("--sample=process-tree",)
                )
            )
    return notes


def capture_verdict(
    window: Window,
    timeline: Timeline,
    capture: CaptureInfo,
    lost: LostRecords,
    kernels: Kernels,
    operators: Operators,
    framework: Framework,
    checks: tuple[Check, ...],
) -> Capture:
    notes = _notes(window, timeline, lost, kernels, framework) + _shape_notes(window, capture, operators, framework)
    flags = [flag for _, _, note_flags in notes for flag in note_flags] + [
        check.capture_flag for check in checks if check.capture_flag
    ]
    traced = ["cuda", "nvtx", "osrt"]
    traced += ["mpi"] if timeline.host.mpi_calls.height or any("mpi" in flag for flag in flags) else []
    traced += ["python-gil"] if any("python-gil" in flag for flag in flags) else []
    others = dict.fromkeys(flag for flag in flags if not flag.startswith("--trace="))
    command = " ".join(["nsys profile", f"--trace={','.join(traced)}", *others, "-o report", "APP ARGS"])
    labels = ", ".join(label[0].lower() + label[1:] for label, _, _ in notes)
    return Capture(
        summary=f"Limits of this capture: {labels}." if notes else "The capture is sound.",
        notes=tuple(Fact(label=label, value=text) for label, text, _ in notes),
        command=command if notes or flags else None,
        exporter_version=capture.exporter_version,
        profiler_options=capture.profiler_options,
        worker_processes=worker_count(window, timeline) if window.gpus and timeline.threads.group_leaders else None,
    )
