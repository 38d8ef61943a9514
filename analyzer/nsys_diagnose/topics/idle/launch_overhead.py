"""Kernels finish faster than the host can launch them."""

import numpy as np

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.meanings import GRAPH_LAUNCH_CALL
from nsys_diagnose.core import blocks, units
from nsys_diagnose.core.arrays import Ints, among, column, columns, run_starts
from nsys_diagnose.core.intervals import Span
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host_gaps import MAX_DISPATCH_NS
from nsys_diagnose.events.launches import NO_CALL, pids_at
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import LISTED, fact, how_many
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.result import Fact
from nsys_diagnose.model.trace import KERNEL_KINDS, CallKind, OpKind
from nsys_diagnose.program.description import PLAIN_CUDA, PYTORCH_ON_WINDOWS, VLLM
from nsys_diagnose.program.window import Window
from nsys_diagnose.topics.kernels.traits import TraitNeeds

BATCH_HEADROOM = 1.5  # of step time over kernel time; below it, a larger batch has little overhead to spread

_CAPTURE = {
    "PyTorch": (
        'Compile the model with `torch.compile(model, mode="reduce-overhead")`, or capture the step with '
        "`torch.cuda.graph`. Both need fixed shapes and no `.item()` inside.",
    ),
    PYTORCH_ON_WINDOWS: ("Capture the step with `torch.cuda.graph`. It needs fixed shapes and no `.item()` inside.",),
    VLLM: (
        "Let vLLM use its CUDA graphs: leave `enforce_eager` off, and make `cudagraph_capture_sizes` (in "
        "`compilation_config`) reach this step's number of tokens. Larger steps, such as long prefills, run without.",
    ),
    "JAX": ("Put the whole step under one `jax.jit`, and turn Python loops into `jax.lax.scan`.",),
    "TensorFlow": ("Wrap the step in `tf.function(jit_compile=True)`, and raise `steps_per_execution`.",),
    "OpenACC": ("Merge neighbouring loops into one `parallel` region, and launch the rest with `async`.",),
    "OpenMP": ("Merge neighbouring loops into one `target` region, and launch the rest with `nowait`.",),
    PLAIN_CUDA: (
        "Capture the sequence once with `cudaStreamBeginCapture`, and replay it with `cudaGraphLaunch`.",
        "Fuse neighbouring small kernels, or give each launch more work.",
    ),
}
_CAPTURE_THE_REST = {
    **_CAPTURE,
    "PyTorch": (
        "Part of the work runs as CUDA graphs already. Bring the rest in: find what `torch.compile` leaves out with "
        "`TORCH_LOGS=graph_breaks,perf_hints`, or capture it with `torch.cuda.graph`, which needs fixed shapes.",
    ),
    PYTORCH_ON_WINDOWS: (
        "Part of the work runs as CUDA graphs already. Capture the rest with `torch.cuda.graph`, which needs fixed "
        "shapes.",
    ),
    VLLM: (
        "Part of the work runs as CUDA graphs already. In vLLM's `compilation_config`, make `cudagraph_capture_sizes` "
        "cover every step's number of tokens, and choose a `cudagraph_mode` that captures attention too.",
    ),
}
_CAPTURABLE = "To capture the optimizer's step too, give Adam `capturable=True`."
_FUSE = (
    "Fuse neighbouring small kernels, so that launch latency is paid less often.",
    "Put several iterations into one graph, and read results back less often.",
)


def _launches(window: Window, timeline: Timeline) -> tuple[Ints, Ints, list[Ints]]:
    """Each kernel's duration; the time between closely spaced launches; and each GPU's launch calls."""
    start_ns, durations, spacings, launches = column(timeline.host.calls, "start_ns"), [], [], []

    def spacings_ns(before: Ints, after: Ints) -> Ints:
        apart_ns = start_ns[after] - start_ns[before]
        return apart_ns[apart_ns <= MAX_DISPATCH_NS]

    for gpu in window.gpus:
        kernel = among(column(gpu.ops, "kind"), KERNEL_KINDS)
        times_ns = columns(gpu.ops, "start_ns", "end_ns")
        durations.append(blocks.mapped(lambda own, start, end: (end - start)[own], kernel, *times_ns))
        calls = blocks.in_order(blocks.taken(column(gpu.ops, "call"), kernel))
        launches.append(blocks.mapped(lambda call, first: call[first & (call != NO_CALL)], calls, run_starts(calls)))
        spacings.append(blocks.mapped(spacings_ns, launches[-1][:-1], launches[-1][1:]))
    return blocks.concatenated(*durations), blocks.concatenated(*spacings), launches


def _capturable_runs(timeline: Timeline, launches: Ints) -> Fact | None:
    """A graph cannot hold a blocking call or an allocation, so those end a run."""
    label = "Capturable launch sequences"
    calls = timeline.host.calls
    if len(launches) < 2:
        return None
    stops = np.flatnonzero(timeline.blocking | among(column(calls, "kind"), (CallKind.ALLOCATE, CallKind.FREE)))
    stops = stops[pids_at(calls, stops) == pids_at(calls, launches[:1])]
    runs = np.diff(np.searchsorted(launches, np.concatenate([[0], stops, [calls.height]]).astype(launches.dtype)))
    if runs.max() == len(launches):
        return fact(label, "no blocking call or allocation interrupts the launches", longest_run_launches=len(launches))
    lengths, counts = np.unique(runs[runs > 0], return_counts=True)
    longest = zip(lengths[::-1][:LISTED], counts[::-1], strict=False)
    listed = ", ".join(f"{length:,} ({units.count(count, 'time')})" for length, count in longest)
    return fact(label, f"launches between blocking calls: {listed}", longest_run_launches=runs.max())


def _changing_shapes(window: Window) -> Fact | None:
    """A graph replays the grids that it was captured with."""
    if (gpu := window.leader) is None or gpu.step_count < 2:
        return None
    first, last = (
        gpu.timeline.ops_in(Span(*edges_ns.tolist())).filter(kind=int(OpKind.KERNEL)).select("name", "grid")
        for edges_ns in (gpu.edges_ns[:2], gpu.edges_ns[-2:])
    )
    changed = last.join(first, on="name", how="semi").join(first, on=["name", "grid"], how="anti").height
    remedy = "a static KV cache" if gpu.tokens else "inputs padded to a few sizes"
    value = f"the last step has {units.count(changed, 'launch', 'launches')} with a grid that the first lacks, "
    return fact("Shapes change", f"{value}so a graph needs {remedy} first" if changed else None, launch_count=changed)


def _larger_batch(cost: TimeCost, home: Window) -> Fact | None:
    label, overhead_ns = "A larger batch", cost.in_stretch_ns(home)
    if home.time_ns(Cause.DATA_STALL) > overhead_ns:
        return fact(label, "would not help: the loader is the limit, and its work grows with the batch")
    if (growth := 1 + overhead_ns / max(home.time_ns(Cause.COMPUTE), 1)) < BATCH_HEADROOM:
        return fact(label, "would help little: the overhead is small beside the kernels")
    value = f"would help: it can grow about {units.factor(growth)} before a step takes longer, "
    value += "and more if the kernels do not fill the GPU"
    return fact(label, value, overhead_ratio=growth - 1, free_growth=growth)


def _capture_actions(run: TraitNeeds) -> tuple[str, ...]:
    framework = run.program.framework
    calls = catalogue.named(run.timeline.host.calls.select("start_ns", "name"), "name", GRAPH_LAUNCH_CALL)
    has_graphs = calls.filter(run.window.gpus[0].parts.hold_start).height or run.window.ops(OpKind.GRAPH).height
    actions = framework.actions(_CAPTURE_THE_REST if has_graphs else _CAPTURE)
    if framework.name != "PyTorch":
        return actions
    if optimizer := run.program.optimizer:  # a program's own class has no such option
        adam = not {"Adam", "AdamW"}.isdisjoint(framework.optimizers or {optimizer.value})
    else:
        adam = run.traits.adaptive
    return (*actions, _CAPTURABLE) if adam else actions


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    home = cost.home
    durations_ns, spacings_ns, launches = _launches(home, run.timeline)
    count = len(durations_ns)
    in_graphs = sum(map(len, launches)) < MAJORITY_SHARE * count or not count
    host_late = cost.is_mostly(Reason.DISPATCH)
    each = home.per_step(count)
    median_ns, pace = blocks.median(durations_ns) if count else None, None
    if len(spacings_ns) and not in_graphs:
        spacing_ns = int(spacings_ns.sum()) / len(spacings_ns)
        shorter = float((durations_ns < spacing_ns).mean())
        value = f"one launch every {units.duration(spacing_ns)}; "
        value += f"{units.percent(shorter)} of the kernels are shorter than that"
        pace = fact("Launch rate", value, launch_interval_ns=spacing_ns, shorter_share=shorter)
    proposed = Recommendation(
        title="Fuse small kernels into fewer launches" if in_graphs else "Capture the launches in a CUDA graph",
        seen=f"The GPU was idle between short operations for {cost.in_words}.",
        why=(
            "The queue was empty while the launching thread issued closely spaced launches, with no wait, load or "
            "allocation to explain the delay. Tracing slows launches, so expect a smaller gain outside the profiler."
            if host_late and not in_graphs
            else "The gaps lie between the kernels of CUDA graphs. Recording each of a graph's kernels slows it, so "
            "the gaps may be the profiler's: compare the step time with that of a run without the profiler."
            if in_graphs and count
            else "The work was already queued. Each operation takes microseconds to start, and there are many."
        ),
        facts=(
            fact("Kernels", how_many(home, count), kernel_count=count, kernels_per_step=each),
            fact("Median kernel", None if median_ns is None else units.duration(median_ns), median_ns=median_ns),
            pace,
            None if in_graphs else _capturable_runs(run.timeline, launches[0]),
            None if in_graphs else _changing_shapes(home),
            run.evidence.by_range(cost, Reason.DISPATCH) if host_late else None,
            _larger_batch(cost, home),
        ),
        frames=run.hot_frames.during(run.evidence.idle_by_thread(cost, [Reason.DISPATCH])) if host_late else (),
        actions=_FUSE if in_graphs else _capture_actions(run),
        confirm="Double the batch or the problem size: a launch-bound step takes far less than twice as long.",
        fixes=() if in_graphs else (Fix(FixKind.GRAPH),),
        assumption="no time passes between operations"
        if in_graphs
        else "each run of launches becomes one graph launch",
    )
    return run.evidence.with_doubt(cost, Reason.DISPATCH, proposed) if host_late else proposed


RULE = LedgerRule("launch-overhead", "Launch overhead", Cause.LAUNCH_OVERHEAD, _recommend)
