"""Managed memory migrates on demand, and the GPU waits for the pages."""

from nsys_diagnose import units
from nsys_diagnose.causes import Cause, Reason
from nsys_diagnose.rules.base import Blind, Draft, Rule, fact
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.intervals import Spans
from nsys_diagnose.timeline.transfers import total_bytes
from nsys_diagnose.trace import OpKind


def faulting_ns(study: Study, within: Spans | None = None) -> int:
    """Time that the ledger gives to compute, during which the GPU was serving page faults."""
    total_ns = 0
    for scope in study.scopes:
        faults = scope.timeline.faults.clip(scope.window)
        faults = faults if within is None else faults & within
        total_ns += (faults & scope.timeline.ledger.pieces[Reason.COMPUTE]).total_ns
    return total_ns


def _draft(study: Study) -> Draft:
    migrations, inside_ns = study.ops(OpKind.MIGRATION), faulting_ns(study)
    moved = f"{units.size(total_bytes(migrations))} in {units.count(migrations.height, 'migration')}"
    cost_ns = study.time_ns(Cause.UNIFIED_MEMORY) + inside_ns
    prefetches = study.trace.prefetches_managed_memory
    return Draft(
        title="Stop managed memory moving back and forth" if prefetches else "Prefetch managed memory",
        seen=f"Page migrations and faults held up the GPU for {study.amount(cost_ns)}.",
        why="Pages moved while no kernel ran, or kernels stalled on page faults.",
        facts=(
            fact("Moved", moved),
            fact(
                "Faults inside kernels",
                f"{study.amount(inside_ns)}, which the ledger counts as compute" if inside_ns else None,
            ),
        ),
        actions=(
            "The program prefetches already: issue it earlier and on another stream, so that it overlaps compute."
            if prefetches
            else "Call `cudaMemPrefetchAsync` before the kernels, or the host code, that will touch the data.",
            "Keep the working set within the GPU's memory, and use `cudaMalloc` for what only the GPU needs.",
        ),
        confirm="In a new trace, migrations should be few and large, and the kernels that faulted shorter.",
        assumption="no migration or fault is exposed",
    )


def _blind(study: Study) -> Blind | None:
    if study.trace.uses_managed_memory and study.trace.faults.is_empty():
        reason = "The program allocates managed memory, and page faults inside kernels were not recorded."
        return Blind(reason, "--cuda-um-gpu-page-faults=true")
    return None


RULE = Rule("unified-memory", "Unified memory", Cause.UNIFIED_MEMORY, _draft, _blind, inside_kernels_ns=faulting_ns)
