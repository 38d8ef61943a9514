"""The GPU waits while modules load, kernels compile or contexts are set up."""

import polars as pl

from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.fixes import Fix, FixKind
from nsys_diagnose.rules.base import Draft, Rule, fact, in_framework, needs_calls
from nsys_diagnose.rules.evidence import by_event, by_range
from nsys_diagnose.study import PLAIN_CUDA, Study
from nsys_diagnose.trace import CallKind

_ACTIONS = {
    "PyTorch": ("If it recurs, look for recompilation with `TORCH_LOGS=recompiles`, and pad inputs to a few shapes.",),
    "JAX": (
        "If it recurs, look for retracing with `jax_log_compiles`; set `jax_compilation_cache_dir` to keep results.",
    ),
    PLAIN_CUDA: ("Create streams, handles and graphs once, and build for this GPU's architecture to avoid JIT.",),
}


def _draft(study: Study) -> Draft:
    trace, reason = study.trace, Reason.INITIALIZATION
    return Draft(
        title="Set up once, before the work that matters",
        seen=f"The GPU waited for loading, compilation or set-up for {study.amount(study.time_ns(reason))}.",
        why="The launching thread was loading a module, compiling, creating a context or stream, or building a graph.",
        facts=(
            fact("Calls", by_event(study, trace.calls.filter(pl.col("kind") != CallKind.OTHER), reason)),
            fact("Loading", by_event(study, trace.overhead.filter("setup"), reason)),
            fact("NVTX ranges", by_range(study, reason)),
        ),
        actions=(
            "If it happens once and real runs are long, it needs no fix: warm up, then capture.",
            *in_framework(study, _ACTIONS),
        ),
        confirm="Capture a later part of the run (`--capture-range=cudaProfilerApi`): one-off set-up will be gone.",
        fixes=(Fix(FixKind.INIT),),
        assumption="the set-up is done before the window",
    )


RULE = Rule("initialization", "Initialisation", Cause.INITIALIZATION, _draft, needs_calls)
