"""Managed memory migrates on demand, and the GPU waits for the pages."""

from nsys_diagnose.analysis.compute.transfers import total_bytes
from nsys_diagnose.analysis.structure.window import Window
from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.core import units
from nsys_diagnose.findings.facts import amount, fact, time_fact
from nsys_diagnose.findings.rules.base import Draft, NotCheckable, Rule
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.trace import CaptureInfo, OpKind


def _faulting_ns(window: Window) -> int:
    return window.faulting_ns()


def _draft(window: Window, capture: CaptureInfo) -> Draft:
    migrations, inside_ns = window.ops(OpKind.MIGRATION), window.faulting_ns()
    moved = f"{units.size(total_bytes(migrations))} in {units.count(migrations.height, 'migration')}"
    cost_ns = window.time_ns(Cause.UNIFIED_MEMORY) + inside_ns
    prefetches = capture.prefetches_managed_memory
    return Draft(
        title="Stop managed memory moving back and forth" if prefetches else "Prefetch managed memory",
        seen=f"Page migrations and faults held up the GPU for {amount(window, cost_ns)}.",
        why="Pages moved while no kernel ran, or kernels stalled on page faults.",
        facts=(
            fact("Moved", moved, size_bytes=total_bytes(migrations), migration_count=migrations.height),
            time_fact("Faults inside kernels", window, inside_ns, ", which the ledger counts as compute"),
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


def _not_checkable(timeline: Timeline, capture: CaptureInfo) -> NotCheckable | None:
    if capture.uses_managed_memory and not any(len(gpu.faults) for gpu in timeline.gpus):
        reason = "The program allocates managed memory, and page faults inside kernels were not recorded."
        return NotCheckable(reason, "--cuda-um-gpu-page-faults=true")
    return None


RULE = Rule(
    "unified-memory", "Unified memory", Cause.UNIFIED_MEMORY, _draft, _not_checkable, inside_kernels_ns=_faulting_ns
)
