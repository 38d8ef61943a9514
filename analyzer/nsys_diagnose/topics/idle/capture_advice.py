"""How to capture launches in a CUDA graph, in the terms of the framework and of what it has captured already."""

import math

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue.meanings import GRAPH_LAUNCH_CALL
from nsys_diagnose.events.waits import on_streams
from nsys_diagnose.findings.rule import MAJORITY_SHARE
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.trace import KERNEL_KINDS, OpKind
from nsys_diagnose.program.ddp import has_compiled_backward
from nsys_diagnose.program.description import PLAIN_CUDA, PYTORCH_ON_WINDOWS
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.scenarios import GRAPH_LAUNCH_NS
from nsys_diagnose.topics.kernels.traits import TraitNeeds

_CAPTURE = {
    "PyTorch": (
        'Compile the model with `torch.compile(model, mode="reduce-overhead")`, or capture the step with '
        "`torch.cuda.graph`. Both need fixed shapes and no blocking call inside, such as `.item()` or an upload; "
        "before PyTorch 2, upgrade first.",
    ),
    PYTORCH_ON_WINDOWS: (
        "Capture the step with `torch.cuda.graph`. It needs fixed shapes and no blocking call inside.",
    ),
    "JAX": ("Put the whole step under one `jax.jit`, and turn Python loops into `jax.lax.scan`.",),
    "TensorFlow": (
        "Wrap the step in `tf.function(jit_compile=True)`, or under Keras's `fit` raise `steps_per_execution`.",
    ),
    "CuPy": ("Capture the launches with a stream's `begin_capture` and `end_capture`, and `launch` that graph.",),
    "OpenACC": (
        "With the loops in one `async` queue, capture that queue's stream (`acc_get_cuda_stream`) with "
        "`cudaStreamBeginCapture`.",
    ),
    "OpenMP": (
        "OpenMP has no portable way to capture one: merge neighbouring loops into one `target` region instead.",
    ),
    PLAIN_CUDA: ("Capture the sequence once with `cudaStreamBeginCapture`, and replay it with `cudaGraphLaunch`.",),
}
_CAPTURE_THE_REST = {
    **_CAPTURE,
    PLAIN_CUDA: ("Part of the work runs as CUDA graphs already. Capture the rest in the same way.",),
    "PyTorch": (
        "Part of the work runs as CUDA graphs already. Bring the rest in: find what `torch.compile` leaves out with "
        "`TORCH_LOGS=graph_breaks,perf_hints`, or capture it with `torch.cuda.graph`, which needs fixed shapes.",
    ),
    PYTORCH_ON_WINDOWS: (
        "Part of the work runs as CUDA graphs already. Capture the rest with `torch.cuda.graph`, which needs fixed "
        "shapes.",
    ),
}
_MERGE_LOOPS = "Or merge neighbouring loops into one `parallel` region."

_OWN_STREAM = "The default stream cannot be captured: move the work, and its copies as `cudaMemcpyAsync`, to another."
_COMPILED = (
    'The model is compiled already, and launches no graph: give `torch.compile` `mode="reduce-overhead"`, which needs '
    'fixed shapes. If it has that or `"max-autotune"`, keep it: '
    "`TORCH_LOGS=perf_hints` says why graphs are skipped."
)
_OTHER_BACKEND = (
    "The model is compiled already, but no kernel is Inductor's: give `torch.compile` that backend, its default, and "
    '`mode="reduce-overhead"`, which needs fixed shapes and captures only what is compiled.'
)
_STATIC_CACHE = (
    'Give the KV cache a fixed size (in Transformers, `cache_implementation="static"`), and compile the decode step '
    'with `torch.compile(mode="reduce-overhead")`. That shortens each token, and so raises throughput too.'
)
_SEVERAL_STEPS = "A step computes for little longer than a graph takes to launch, so put many steps into each graph."
MAX_SHORT_STEP_NS = 5 * GRAPH_LAUNCH_NS.expected
_CAPTURABLE = "To capture the optimizer's step too, give Adam `capturable=True`."


def _how_to_capture(run: TraitNeeds) -> tuple[str, ...]:
    framework = run.program.framework
    calls = catalogue.named(run.timeline.host.calls.select("start_ns", "name"), "name", GRAPH_LAUNCH_CALL)
    has_graphs = calls.filter(run.window.gpus[0].parts.hold_start).height or run.window.ops(OpKind.GRAPH).height
    actions = framework.actions(_CAPTURE_THE_REST if has_graphs else _CAPTURE)
    if framework.name == PLAIN_CUDA and not has_graphs and run.timeline.blocking_streams.height:
        legacy = on_streams(run.window.gpus[0].ops.select("pid", "stream"), run.timeline.blocking_streams, True)
        return (*[_OWN_STREAM] * bool(legacy.mean() > MAJORITY_SHARE), *actions)
    if framework.name == "OpenACC" and (run.window.per_step(run.window.ops(*KERNEL_KINDS).height) or 2) >= 2:
        return (*actions, _MERGE_LOOPS)
    if framework.name != "PyTorch":
        return actions
    if run.window.generator and not has_graphs:
        return (_STATIC_CACHE,)
    if not has_graphs and (run.traits.is_compiled or has_compiled_backward(run.timeline)):
        actions = (_COMPILED if run.traits.is_compiled else _OTHER_BACKEND,)
    if optimizer := run.program.optimizer:  # a program's own class has no such option
        adam = not {"Adam", "AdamW"}.isdisjoint(framework.optimizers or {optimizer.value})
    else:
        adam = run.traits.adaptive
    return (*actions, _CAPTURABLE) if adam else actions


def capture_actions(run: TraitNeeds, loop: Window) -> tuple[str, ...]:
    compute_ns = loop.per_step(loop.time_ns(Cause.COMPUTE)) or math.inf
    is_short = compute_ns < MAX_SHORT_STEP_NS and run.program.framework.name != "OpenMP"
    return (*_how_to_capture(run), *[_SEVERAL_STEPS] * is_short)
