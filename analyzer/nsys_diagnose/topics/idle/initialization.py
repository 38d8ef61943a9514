"""The GPU waits while modules load, kernels compile or contexts are set up."""

import polars as pl

from nsys_diagnose.core import frames, units
from nsys_diagnose.core.mappings import sums
from nsys_diagnose.findings import names
from nsys_diagnose.findings.costs import TimeCost
from nsys_diagnose.findings.facts import breakdown, fact, leading, time_fact
from nsys_diagnose.findings.ledger_rule import LedgerRule
from nsys_diagnose.findings.missing_records import later_steps
from nsys_diagnose.findings.rule import Recommendation
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.trace import CallKind
from nsys_diagnose.program.description import PLAIN_CUDA
from nsys_diagnose.topics.kernels.traits import TraitNeeds

_ONCE = "Create streams, handles and graphs once, and run every shape once before the loop."
_ONLY_ONCE = "If real runs are long, it needs no fix: warm up, then capture."
_WARM_UP = "Run every shape once before the loop starts, or pad inputs to a few sizes and warm those up."
_RECOMPILING_MODEL = (
    "Find what triggers it with `TORCH_LOGS=recompiles`, and mark sizes that vary with `torch._dynamo.mark_dynamic`.",
)
_RECOMPILING = {
    "PyTorch": ("If the kernel is Triton's, do not pass it sizes that vary as `tl.constexpr`.",),
    "JAX": ("Find what triggers it with `jax_log_compiles`, and keep values that vary out of `static_argnums`.",),
    PLAIN_CUDA: ("Cache each compiled kernel, and pass values that vary as arguments instead of compiling them in.",),
}


def _for_compilation(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    gpu = max(run.window.gpus, key=lambda own: len(cost.pieces(own, Reason.COMPILING)))
    gaps = cost.pieces(gpu, Reason.COMPILING)
    awaited = map(names.kernel, gpu.timeline.ops["name"][gaps.tag])
    mean_ns = gaps.total_ns / len(gaps)
    return Recommendation(
        title="Compile before the loop, not in it",
        seen=f"The GPU waited for compilation for {cost.in_words}.",
        why="Each of these gaps ends in the load of a new module, as when a JIT compiler meets a new shape.",
        confidence="likely",
        facts=(
            fact("Compilations", f"{len(gaps):,}, of {units.duration(mean_ns)} each", count=len(gaps), mean_ns=mean_ns),
            breakdown("Followed by", sums(zip(awaited, gaps.length_ns.tolist(), strict=True)), gaps.total_ns),
            run.evidence.by_event(cost, "OS calls", run.timeline.host.os_calls, Reason.COMPILING),
            run.evidence.by_range(cost, Reason.COMPILING),
        ),
        actions=(
            _WARM_UP,
            *(_RECOMPILING_MODEL if run.traits.is_compiled else run.program.framework.actions(_RECOMPILING)),
        ),
        confirm="Send the same inputs twice: the second time should have no such gaps.",
        fixes=(Fix(FixKind.INIT),),
        assumption="everything is compiled before the loop",
    )


def _recommend(run: TraitNeeds, cost: TimeCost) -> Recommendation:
    host, reason = run.timeline.host, Reason.INITIALIZATION
    in_loop = run.window.recurs(Cause.INITIALIZATION)
    if in_loop and cost.is_mostly(Reason.COMPILING):
        return _for_compilation(run, cost)
    calls = run.evidence.by_event(cost, "Calls", frames.filtered(host.calls, pl.col("kind") != CallKind.OTHER), reason)
    moved = f"{name}: move it out of the loop" if (name := leading(calls)) and "Launch" not in name else None
    return Recommendation(
        title=moved or "Move initialisation out of the loop" if in_loop else "Capture again, once the program is warm",
        seen=f"The GPU waited for loading, compilation or set-up for {cost.in_words}.",
        why=(
            "The launching thread was loading a module, preparing a kernel's first launch, compiling, creating a "
            "context or stream, or building a graph."
        ),
        confidence="likely" if cost.is_mostly(Reason.COMPILING) else "measured",
        facts=(
            time_fact("Compiling", run.window, cost.time_ns(Reason.COMPILING), ", in gaps that end in a module's load"),
            calls,
            run.evidence.by_event(cost, "Loading", host.overhead.filter("setup"), reason),
            run.evidence.by_range(cost, reason, Reason.COMPILING),
        ),
        actions=(_ONCE if in_loop else _ONLY_ONCE,),
        confirm=f"Run more steps, and capture later ones with {later_steps(run.capture)}: one-off set-up will be gone.",
        fixes=(Fix(FixKind.INIT),) if in_loop else (),
        assumption="the set-up is done before the loop" if in_loop else None,
    )


RULE = LedgerRule("initialization", "Initialisation", Cause.INITIALIZATION, _recommend)
