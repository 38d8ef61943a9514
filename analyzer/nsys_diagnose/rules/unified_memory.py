"""Managed memory migrates on demand, and the GPU waits for the pages."""

from nsys_diagnose import units
from nsys_diagnose.causes import Cause
from nsys_diagnose.rules.base import Blind, Draft, Rule, fact
from nsys_diagnose.study import Study
from nsys_diagnose.timeline.transfers import total_bytes
from nsys_diagnose.trace import OpKind


def _draft(study: Study) -> Draft:
    migrations = study.ops(OpKind.MIGRATION)
    moved = f"{units.size(total_bytes(migrations))} in {units.count(migrations.height, 'migration')}"
    return Draft(
        title="Prefetch managed memory",
        seen=f"Page migrations and faults held up the GPU for {study.amount(study.time_ns(Cause.UNIFIED_MEMORY))}.",
        why="Pages moved, or faults were being served, while no kernel ran. Faults inside kernels count as compute.",
        facts=(fact("Moved", moved),),
        actions=(
            "Call `cudaMemPrefetchAsync` before the kernels, or the host code, that will touch the data.",
            "Stop pages going back and forth: set `cudaMemAdvise`, or use `cudaMalloc` for what only the GPU needs.",
        ),
        confirm="In a new trace, migrations should be few and large, and the kernels that faulted shorter.",
        assumption="no migration or fault is exposed",
    )


def _blind(study: Study) -> Blind | None:
    if study.trace.uses_managed_memory and study.trace.faults.is_empty():
        reason = "The program allocates managed memory, and page faults inside kernels were not recorded."
        return Blind(reason, "--cuda-um-gpu-page-faults=true")
    return None


def _remark(study: Study) -> str | None:
    faults = study.trace.faults
    inside = sum(
        faults.filter(faults["start_ns"].is_between(*scope.window), gpu=scope.timeline.index).height
        for scope in study.scopes
    )
    return f"{inside:,} groups of page faults fall inside kernels, and count as compute." if inside else None


RULE = Rule("unified-memory", "Unified memory", Cause.UNIFIED_MEMORY, _draft, _blind, _remark)
