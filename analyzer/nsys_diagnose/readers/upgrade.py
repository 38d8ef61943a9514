"""The one step that brings a stored result or comparison up to today's fields. No other code knows of older ones."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import msgspec

from nsys_diagnose.model import figures
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.comparison import ComparisonFields
from nsys_diagnose.model.result import DiagnosisFields, PlanStep

# What a file that lacks a field gets, by the path of the field's object. The schemas mark these fields as optional.
ADDED_TO_RESULT: dict[str, dict[str, Any]] = {
    "": dict.fromkeys(("operators", "explanations", "segments", "threads", "communication", "lines"), ())
    | dict.fromkeys(("parallelism", "message_sizes"), ())
    | dict.fromkeys(("decision", "cost"))
    | dict.fromkeys(("operator_roofline", "generation", "serving", "compute", "critical_path", "program"))
    | {"ledger_ns": {}},
    "verdict": {"duty_cycle": None, "working_bottleneck": None},
    "devices": {"between_ns": {}, "window_end_ns": 0, "memory": None},
    "steps": dict.fromkeys(("slowest", "drift", "tree")),
    "steps.slow": {"excess_per_step_ns": None, "kernel": None},
    "segments": dict.fromkeys(("busy_ns", "loop", "first_step")),
    "ranks": {"wait_map": None},
    "ranks.rows": {"mpi_waiting_ns": 0, "mpi_transfer_ns": 0},
    "findings": {"gain_counted_under": None, "plan_gain": None, "share_in_other_causes": 0, "loop": None}
    | {"places": ()},
    "findings.instances": {"gap_ns": None},
    "what_if": dict.fromkeys(("known_share", "fits", "scaling_efficiency")) | {"notes": (), "next_path": {}},
    "decision.options": {"next_path": {}},
    "checks": {"cost_ns": None},
    "plan": {"expected_so_far": 1, "expected_step_ns": None, "next_path": {}},
    "critical_path": {"excess_stall": None, "is_step": False},
    "kernels": {"threads": None, "longest_ns": None, "shapes": (), "callers": (), "place": None},
    "counter_coverage": {"caution": None},
    "roofline.points": {"levels": {}, "findings": (), "next_step": None},
    "utilisation.cost": {"currency": ""},
    "transfers": {"direction": None, "bytes_per_s_by_device": {}},
    "capture": dict.fromkeys(("profiler_options", "worker_processes", "lost_share", "began_utc_ns"))
    | {"profiler": "nsys", "cautions": ()},
}
ADDED_TO_COMPARISON: dict[str, dict[str, Any]] = {
    "": {"work": None, "differences": (), "costs": ()},
    "causes": {"is_noise": False},
    "kernels": {"is_noise": False},
    "findings": dict.fromkeys(("trend", "unreported_ns", "removed_share", "later_title")) | {"same_grids": False},
}
_DIRECTIONS = {"host-to-device copy": "h2d", "device-to-host copy": "d2h"}


def _objects(value: Any, keys: list[str]) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _objects(item, keys)
    elif isinstance(value, dict):
        yield from _objects(value.get(keys[0]), keys[1:]) if keys else [value]


def _fill(document: Any, added: dict[str, dict[str, Any]]) -> None:
    for path, values in added.items():
        for entry in _objects(document, path.split(".") if path else []):
            entry |= values | entry


def _with_running_gain(plan: tuple[PlanStep, ...]) -> Iterator[PlanStep]:
    for count, step in enumerate(plan, 1):
        so_far, step_ns = figures.running_gain([made.added for made in plan[:count]], step.speedup, step.step_ns)
        yield replace(step, expected_so_far=so_far, expected_step_ns=step_ns)


def _with_figures(old: DiagnosisFields) -> DiagnosisFields:
    ledger_ns, path = figures.total_ledger(old.devices), old.critical_path
    shares = {cause: time_ns / max(sum(ledger_ns.values()), 1) for cause, time_ns in ledger_ns.items()}
    stalls = [device.ledger_ns.get(Cause.DATA_STALL, 0) / max(device.window_ns, 1) for device in old.devices]
    findings = tuple(
        replace(
            own,
            plan_gain=figures.plan_gain(old.plan, own.id, own.speedup),
            share_in_other_causes=figures.share_in_other_causes(own.cause, own.share, shares.get(own.cause, 0)),
        )
        for own in old.findings
    )
    path = path and replace(path, excess_stall=figures.excess_stall(path.cause_ns, stalls))
    plan = tuple(_with_running_gain(old.plan))
    return replace(old, ledger_ns=ledger_ns, findings=findings, plan=plan, critical_path=path)


def upgraded_result(document: dict[str, Any]) -> DiagnosisFields:
    has_figures = "ledger_ns" in document
    for transfer in _objects(document, ["transfers"]):
        transfer.setdefault("direction", _DIRECTIONS.get(str(transfer.get("kind"))))
    for path in _objects(document, ["critical_path"]):
        path.setdefault("is_step", document.get("steps") is not None)
    for cost in _objects(document, ["utilisation", "cost"]):
        cost["currency"] = cost.get("currency") or ""
    _fill(document, ADDED_TO_RESULT)
    result = msgspec.convert(document, DiagnosisFields)
    ends_ns = (own.window_end_ns or own.window_start_ns + own.window_ns for own in result.devices)
    result = replace(
        result,
        devices=tuple(replace(own, window_end_ns=end_ns) for own, end_ns in zip(result.devices, ends_ns, strict=True)),
    )
    return result if has_figures else _with_figures(result)


def upgraded_comparison(document: dict[str, Any]) -> ComparisonFields:
    _fill(document, ADDED_TO_COMPARISON)
    return msgspec.convert(document, ComparisonFields)
