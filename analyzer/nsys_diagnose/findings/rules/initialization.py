"""The GPU waits while modules load, kernels compile or contexts are set up."""

import polars as pl

from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.findings.evidence import Evidence
from nsys_diagnose.findings.facts import amount
from nsys_diagnose.findings.framework import PLAIN_CUDA, Framework
from nsys_diagnose.findings.rules.base import Draft, Rule, needs_calls, recurs
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.trace import CallKind

_ACTIONS = {
    "PyTorch": ("If it recurs, look for recompilation with `TORCH_LOGS=recompiles`, and pad inputs to a few shapes.",),
    "JAX": (
        "If it recurs, look for retracing with `jax_log_compiles`; set `jax_compilation_cache_dir` to keep results.",
    ),
    PLAIN_CUDA: ("Create streams, handles and graphs once, and build for this GPU's architecture to avoid JIT.",),
}


def _draft(window: Window, timeline: Timeline, evidence: Evidence, framework: Framework) -> Draft:
    host, reason = timeline.host, Reason.INITIALIZATION
    in_loop = recurs(window, Cause.INITIALIZATION)
    return Draft(
        title="Set up once, before the work that matters" if in_loop else "Capture again, once the program is warm",
        seen=f"The GPU waited for loading, compilation or set-up for {amount(window, window.time_ns(reason))}.",
        why="The launching thread was loading a module, compiling, creating a context or stream, or building a graph.",
        facts=(
            evidence.by_event("Calls", host.calls.filter(pl.col("kind") != CallKind.OTHER), reason),
            evidence.by_event("Loading", host.overhead.filter("setup"), reason),
            evidence.by_range("NVTX ranges", reason),
        ),
        actions=(
            "If it happens once and real runs are long, it needs no fix: warm up, then capture.",
            *framework.actions(_ACTIONS),
        ),
        confirm="Capture a later part of the run (`--capture-range=cudaProfilerApi`): one-off set-up will be gone.",
        fixes=(Fix(FixKind.INIT),) if in_loop else (),
        assumption="the set-up is done before the loop" if in_loop else None,
    )


RULE = Rule("initialization", "Initialisation", Cause.INITIALIZATION, _draft, needs_calls)
