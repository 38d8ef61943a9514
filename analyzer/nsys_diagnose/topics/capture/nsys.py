"""How to record a better capture with Nsight Systems: a remedy for each lack, and the next `nsys profile` command."""

import re

from nsys_diagnose.core.arrays import categories
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.findings.missing_records import has_gpu_metrics, usual_trace
from nsys_diagnose.model.records import Record, merged, singly
from nsys_diagnose.model.trace import THREADS_PER_PID, CaptureInfo, InterpreterState, OpKind, Platform
from nsys_diagnose.program.collectives import is_lone_rank
from nsys_diagnose.topics.capture.advice import Need, Remedy

CAPTURE_RANGE = ("--capture-range=cudaProfilerApi", "--capture-range-end=stop")
SHAPES = "--pytorch=autograd-shapes-nvtx"
PYTHON_SAMPLES = Record.PYTHON_SAMPLES.value
OUTPUT = "next"  # not nsys's usual `report`, which is likely to be this capture, and is needed for a comparison

# Without it, a second run leaves the old files in place, and they are diagnosed again.
_OVERWRITE = "--force-overwrite=true"
_METRICS = "--gpu-metrics-devices=all"
_CALL_CHAINS = "--cudabacktrace=all:1000"  # in nanoseconds; the default of 80 us leaves out the launches
_MEMORY = "--cuda-memory-usage=true"
_SAMPLING_REFUSED = (
    "This system refused nsys its CPU samples and scheduling events. `nsys status --environment` says why: "
    "`kernel.perf_event_paranoid` must be 2 or lower, and a container must allow `perf_event_open`."
)
_CAUTIONS = {
    _MEMORY: "`--cuda-memory-usage` slows allocations, and misses those made before the capture begins.",
    _CALL_CHAINS: (
        "`--cudabacktrace` slows every CUDA call, so take idle time from a run without it. It needs CPU sampling: "
        "`nsys status --environment` says whether the system allows that."
    ),
    CAPTURE_RANGE[0]: "With `--capture-range`, nsys records nothing unless the program calls `cudaProfilerStart()`.",
    "--cuda-graph-trace=node": "`--cuda-graph-trace=node` slows the launch of a graph, which can widen its gaps.",
    "--cuda-um-gpu-page-faults=true": (
        "`--cuda-um-gpu-page-faults` shows whether kernels stall on managed memory, and can slow a program that does."
    ),
    _METRICS: (
        "With `--gpu-metrics-devices`, nsys refuses to start unless you may read the GPU's counters; if so, leave it "
        "out. Older versions call it `--gpu-metrics-device`."
    ),
    "--trace=mpi": "If nsys does not find your MPI, it assumes Open MPI: for MPICH, add `--mpi-impl=mpich`.",
}

SHAPES_FROM_VERSION = (2025, 1)  # an nsys that does not know an option refuses to run

_TRACE_CUDA = "Trace CUDA in the process that uses the GPU, and make sure that the capture covers its work."
_REMEDIES = {
    Need.WARM_STEPS: Remedy(
        "Call cudaProfilerStart() once the program is warm, and cudaProfilerStop() after 20 steps or all its work.",
        CAPTURE_RANGE,
    ),
    Need.ALL_RECORDS: Remedy(
        "Use an nsys as new as the driver, and see that the program ends by synchronising and cudaProfilerStop().",
        ("--cuda-flush-interval=100",),
    ),
    Need.GPU_WORK: Remedy(
        f"{_TRACE_CUDA} If that process is forked without exec, as by Python's multiprocessing, start it with spawn. "
        "The last resort is --trace-fork-before-exec=true, which can crash or deadlock the program."
    ),
    Need.GRAPH_NODES: Remedy(options=("--cuda-graph-trace=node",)),
    Need.WHOLE_GRAPHS: Remedy("Time each graph whole.", ("--cuda-graph-trace=graph",)),
    Need.LESS_OVERHEAD: Remedy(options=CAPTURE_RANGE),
    Need.MEMORY: Remedy(options=(_MEMORY,)),
    Need.CUDA_CALLS: Remedy(),
    Need.RANGES: Remedy(label="No NVTX"),
    Need.PYTHON_STACKS: Remedy("Export with --include-json=true to keep them.", (PYTHON_SAMPLES,)),
    Need.CALL_CHAINS: Remedy(options=("--sample=process-tree", _CALL_CHAINS)),
    Need.NATIVE_STACKS: Remedy(
        "nsys takes them by default where the system allows it; nsys status --environment says whether it does.",
        ("--sample=process-tree",),
    ),
}


def _shapes(exporter_version: str | None) -> Remedy:
    text = "{} Any version records them inside torch.autograd.profiler.emit_nvtx(record_shapes=True)."
    version = tuple(map(int, exporter_version.split(".")[:2])) if exporter_version else None
    newer = "nsys {}.{} or later".format(*SHAPES_FROM_VERSION)
    if version and version < SHAPES_FROM_VERSION:
        return Remedy(text.format(f"With {newer}, add {SHAPES}."))
    return Remedy(text.format(f"Leave out --pytorch unless you have {newer}."), (SHAPES,))


def _starts_profiler(timeline: Timeline) -> bool:
    return any(name.endswith("ProfilerStart") for name in categories(timeline.host.calls["name"]))


def remedies(capture: CaptureInfo, timeline: Timeline) -> dict[Need, Remedy]:
    moved = Remedy("The program starts the profiler itself: have that cover 20 or more warm steps.", CAPTURE_RANGE)
    warm = {Need.WARM_STEPS: moved} if _starts_profiler(timeline) else {}
    os_calls = {} if capture.platform == Platform.WINDOWS else {Need.OS_CALLS: Remedy()}
    has_children = not timeline.gpus and (timeline.host.ranges["thread"] // THREADS_PER_PID).n_unique() > 1
    children = {Need.GPU_WORK: Remedy(_TRACE_CUDA)} if has_children else {}
    return _REMEDIES | warm | os_calls | children | {Need.SHAPES: _shapes(capture.exporter_version)}


def _seen_in(timeline: Timeline, capture: CaptureInfo, has_shapes: bool) -> dict[str, bool]:
    """The options whose records are in the trace. Exports list only some options, and old ones none."""
    host, gpus = timeline.host, timeline.gpus
    gil_states = [InterpreterState.HOLDS_GIL, InterpreterState.WAITS_FOR_GIL]
    hooked = any(name.startswith("PyTorch autograd") for name in categories(host.overhead["name"]))
    launches_graphs = any(name.endswith("GraphLaunch") for name in categories(host.calls["name"]))
    whole_graphs = any((gpu.ops["kind"] == OpKind.GRAPH).any() for gpu in gpus)
    seen = {
        "--cuda-graph-trace=node": launches_graphs and not whole_graphs,  # older versions did so unasked
        SHAPES: has_shapes and hooked,  # otherwise the program records them itself
        "--trace=mpi": not host.mpi_calls.is_empty(),
        "--trace=python-gil": host.interpreter["state"].is_in(gil_states).any(),
        **dict.fromkeys(CAPTURE_RANGE, any(name.endswith("ProfilerStart") for name in host.calls["name"].head(1))),
    }
    if capture.profiler_options is not None:
        return seen
    return seen | {
        "--cuda-um-gpu-page-faults=true": any(len(gpu.faults) for gpu in gpus),
        "--gpuctxsw=true": any(gpu.contexts.height for gpu in gpus),
        _METRICS: any(gpu.metrics.height for gpu in gpus),
        _MEMORY: any(gpu.memory.height for gpu in gpus),
        PYTHON_SAMPLES: not timeline.python_samples.is_empty(),
    }


def _lines(options: list[str], output: str, needs_json: bool) -> str:
    profile = ["nsys profile", *options, _OVERWRITE, *([] if needs_json else ["--export=sqlite"]), f"-o {output}"]
    # `nsys profile --export` has no way to ask for the JSON columns.
    export = f"nsys export --type sqlite {_OVERWRITE} --include-json=true {re.sub(r'%q.*', 'N', output)}.nsys-rep"
    return "\n".join([" ".join([*profile, "APP ARGS"]), *([export] if needs_json else [])])


def next_capture(
    lacking: list[str], timeline: Timeline, capture: CaptureInfo, has_shapes: bool
) -> tuple[str, tuple[str, ...]]:
    """The command, and what to know before running it."""
    seen = _seen_in(timeline, capture, has_shapes)
    had = [*(capture.profiler_options or ()), *filter(seen.get, seen)]
    has_metrics = has_gpu_metrics(gpu.device for gpu in timeline.gpus)
    added = [option for option in singly(lacking) if option not in had and (has_metrics or option != _METRICS)]
    # Sampling is on by default, and slows the host.
    unsampled = capture.profiler_options is not None and timeline.cpu_samples.is_empty()
    unsampled &= not any(option.startswith("--sample") for option in had)
    options = merged([usual_trace(capture), *had, *(["--sample=none"] if unsampled else []), *added])
    by_rank = capture.file_count > 1 or is_lone_rank(timeline)
    by_rank |= len(timeline.threads.launching_pids) == 1 and not timeline.host.mpi_calls.is_empty()
    needs_json = PYTHON_SAMPLES in options or not timeline.host.messages.is_empty()

    cautions = [_CAUTIONS[option] for option in dict.fromkeys(added) if option in _CAUTIONS]
    cautions += [_SAMPLING_REFUSED] * (capture.sampling_refused and "--sample=none" not in options)
    if by_rank:
        cautions.append(
            "Run it for each rank. Replace `RANK` with the variable in which your launcher gives the rank, such as "
            "`SLURM_PROCID` or `OMPI_COMM_WORLD_RANK`, or the ranks overwrite each other's file."
            + (" Then export the file of each rank `N`." if needs_json else "")
        )
    return _lines(options, f"{OUTPUT}_rank%q{{RANK}}" if by_rank else OUTPUT, needs_json), tuple(cautions)
