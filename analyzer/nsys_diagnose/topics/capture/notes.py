"""What a capture lacks, whichever profiler made it."""

from collections.abc import Iterator
from typing import NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.findings.rule import SUSPECT_HOST_SHARE
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.result import Capture, Fact
from nsys_diagnose.model.trace import SLOWING_OPTIONS, CallKind, Profiler
from nsys_diagnose.program.graphs import runs_in_graphs
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.loader_limits import worker_count
from nsys_diagnose.topics.capture import nsys, pytorch
from nsys_diagnose.topics.capture.advice import Need, Remedy
from nsys_diagnose.topics.capture.warnings import MIN_LOST_SHARE, CaptureNeeds, host_is_slowed

MIN_STEADY_STEPS = 10  # fewer cannot show a stall that comes every few steps
MIN_STEADY_SHARE = 0.5  # of the GPU's span; less, and the capture is mostly something else
MIN_SPAN_NS = 100 * units.MS  # with no loop, a shorter capture is dominated by first-call effects
HIGH_PROFILER_SHARE = 0.05  # of the window; enough to reorder the smaller findings
_ONE_LOOP = "A schedule records only some early steps: put it around the loop that a finding names."
_SECOND_RUN = "This command is for timing, and leaves out stacks, shapes and memory. Record those in a second run."


class _Note(NamedTuple):
    label: str
    text: str
    need: Need | None = None


def _length_notes(window: Window) -> Iterator[_Note]:
    gpu = window.leader
    if window.gpus[0].chosen:
        return  # the user's window says nothing about the capture's length
    if window.is_cold:
        yield _Note("Cold", "It holds set-up and a first pass, which loads kernels and allocates.", Need.WARM_STEPS)
    elif gpu is None and (span_ns := max(gpu.timeline.extent.length_ns for gpu in window.gpus)) < MIN_SPAN_NS:
        yield _Note("Too short", f"GPU work spans only {units.duration(span_ns)}, with no loop.", Need.WARM_STEPS)
    elif gpu is None:
        yield _Note("No loop", "Start-up cannot be told from steady work. If there is a loop:", Need.WARM_STEPS)
    else:
        count = sum(len(own.loop.edges_ns) - 1 for own in gpu.main_runs if own.loop) or gpu.step_count
        if short := count < MIN_STEADY_STEPS:
            yield _Note(
                "Too short", f"The report times only {units.count(count, 'step')} of the main loop.", Need.WARM_STEPS
            )
        extent = gpu.timeline.extent
        steady_ns = min([gpu.edges_ns[0], *(segment.span.start_ns for segment in gpu.segments if segment.loop)])
        if (before := (steady_ns - extent.start_ns) / extent.length_ns) > 1 - MIN_STEADY_SHARE:
            message = f"{units.percent(before)} of the run comes before the steady steps."
            yield _Note("Mostly start-up", message, None if short else Need.WARM_STEPS)


def _host_notes(run: CaptureNeeds) -> Iterator[_Note]:
    timeline, host = run.timeline, run.timeline.host
    if host.calls.is_empty():
        yield _Note("No CUDA calls", "Without them, no gap can be given a cause.", Need.CUDA_CALLS)
    if host.ranges.is_empty():
        loads = run.program.trains or (run.program.mode and run.activity.has_loader)
        parts = "around data loading" if loads else "around its main parts"
        yield _Note("No ranges", f"Ranges around the step and {parts} would confirm what is now inferred.", Need.RANGES)
    if host_is_slowed(run.window, run.capture):
        yield _Note("Slowed host", "Stacks, shapes and memory records add work to every operator.", Need.PLAIN_HOST)
    if timeline.stream_calls["stream"].count() == 0 and (host.calls["kind"] == CallKind.STREAM_WAIT).any():
        yield _Note("No sync events", "Waits between streams are inferred from timing.", Need.STREAM_WAITS)
    host_matters = run.window.share(Cause.HOST_CODE, Cause.DATA_STALL) >= SUSPECT_HOST_SHARE
    if host_matters and host.os_calls.is_empty():
        yield _Note("No OS trace", "It would show whether the host was reading, waiting or computing.", Need.OS_CALLS)
    if not any(outcome.detection for outcome in run.outcomes):
        return
    if run.program.framework.is_python:
        if timeline.python_samples.is_empty():
            yield _Note(
                "No Python samples", "They would give the lines of your code behind the findings.", Need.PYTHON_STACKS
            )
    elif host_matters and timeline.cpu_samples.is_empty() and timeline.python_samples.is_empty():
        yield _Note("No CPU samples", "They would name the functions that ran in the gaps.", Need.NATIVE_STACKS)
    elif run.line_costs and not run.line_costs.has_code:
        yield _Note(
            "No call chains", "Those of CUDA calls would name your functions behind the findings.", Need.CALL_CHAINS
        )


def _notes(run: CaptureNeeds) -> Iterator[_Note]:
    window = run.window
    if run.lost.share >= MIN_LOST_SHARE:
        yield _Note("Lost records", "", Need.ALL_RECORDS)
    if not window.gpus:
        if run.kernels.groups:
            yield _Note("No trace", "Only a trace shows idle time, and how much each kernel matters.")
        elif not run.lost.launch_count:  # a process that launched was traced
            yield _Note("No GPU work recorded", "", Need.GPU_WORK)
        return
    if any(len(gpu.timeline.untraced) for gpu in window.gpus):
        yield _Note("Paused", "CUDA was not traced for some steps. Leave its collection on throughout.")
    yield from _length_notes(window)
    if share := min(run.kernels.opaque_graph_ns / max(window.total_ns, 1), 1):
        yield _Note("Opaque graphs", f"CUDA graphs hide {units.percent(share)} of the window.", Need.GRAPH_NODES)
    if run.lost.lacks_graph_nodes:
        yield _Note("Incomplete graphs", "Some kernels of CUDA graphs probably have no record.", Need.WHOLE_GRAPHS)
    if (share := window.share(Cause.PROFILER)) >= HIGH_PROFILER_SHARE:
        message = f"The profiler itself takes {units.percent(share)} of the window."
        yield _Note("High overhead", message, Need.LESS_OVERHEAD)
    yield from _host_notes(run)
    if run.program.framework.name == "PyTorch" and not run.operators.has_shapes and window.time_ns(Cause.COMPUTE):
        gives = "They would give each operator's FLOPs and bytes, a roofline and MFU."
        slows = " Recording them slows the host, so take idle time from a run without them."
        if runs_in_graphs(window.gpus[0].timeline, run.timeline.host.calls, window.gpus[0].parts):
            gives += " A CUDA graph's replay runs no operators, so record them with graphs turned off."
        message = gives + slows * (not host_is_slowed(window, run.capture))
        yield _Note("No operator shapes", message, Need.SHAPES)
    # An engine takes most of the memory for its cache whatever it needs, so its peak tells nothing.
    if (
        run.program.mode
        and not run.program.framework.engine
        and not any(gpu.timeline.memory.height for gpu in window.gpus)
    ):
        yield _Note("No memory records", "They would show how large a batch fits, and on which GPUs.", Need.MEMORY)


def capture_verdict(run: CaptureNeeds) -> Capture:
    """What the capture's profiler cannot record is not held against it."""
    capture = run.capture
    is_nsys = capture.profiler == Profiler.NSYS
    remedies = nsys.remedies(capture, run.timeline) if is_nsys else pytorch.remedies(run.program)
    advised = [(note, remedy) for note in _notes(run) if (remedy := remedies.get(note.need) if note.need else Remedy())]
    # An option that was on, and recorded nothing, would record nothing again: the work is in a graph.
    was_on = set(capture.slowing_options)
    advised = [(note, remedy) for note, remedy in advised if not (remedy.options and was_on >= {*remedy.options})]
    notes = tuple(
        Fact(label=remedy.label or note.label, value=f"{note.text} {remedy.text}".strip()) for note, remedy in advised
    )
    options = [option for _, remedy in advised for option in remedy.options]
    if is_nsys:
        options += [outcome.next_flag for outcome in run.outcomes if outcome.next_flag]
        command, cautions = nsys.next_capture(options, run.timeline, capture, run.operators.has_shapes)
    else:
        command, cautions = pytorch.command(options, capture, host_is_slowed(run.window, capture), run.program), ()
        cautions += (_SECOND_RUN,) * (
            host_is_slowed(run.window, capture) and not {*SLOWING_OPTIONS}.isdisjoint(options)
        )
        loop_count = len({own.segment.number for own in run.window.stretches} - {None})
        cautions += (_ONE_LOOP,) * (loop_count > 1 and not run.program.framework.serves_tokens)
    labels = ", ".join(note.label[0].lower() + note.label[1:] for note in notes)
    return Capture(
        summary=f"Limits of this capture: {labels}." if notes else "The capture is sound.",
        notes=notes,
        command=command if notes or options else None,
        cautions=cautions if notes or options else (),
        exporter_version=capture.exporter_version,
        profiler_options=capture.profiler_options,
        worker_processes=worker_count(run.window, run.timeline)
        if run.window.gpus and run.activity.has_loader
        else None,
        profiler="nsys" if is_nsys else "pytorch",
        began_utc_ns=capture.began_utc_ns,
        lost_share=round(run.lost_in_trace.share, 6),
    )
