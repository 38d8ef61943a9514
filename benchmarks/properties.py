"""What must hold of any simulated workload. Each function takes a seed and a scratch folder, and raises if it fails."""

import copy
import random
from pathlib import Path
from typing import Any

from nsys_diagnose import Diagnosis, diagnose
from sample_traces.simulator.program import simulate
from sample_traces.simulator.recording import Recording
from sample_traces.simulator.scenarios import PLANTERS, healthy, planted

_STRING_COLUMNS = ("demangledName", "shortName", "nameId", "textId")


def _mixed(seed: int) -> Recording:
    return simulate(planted(seed, *random.Random(seed).sample(list(PLANTERS), 2))).recording


def _every_row(recording: Recording) -> list[tuple[str, dict[str, Any]]]:
    return [(table, row) for table, rows in recording.rows.items() for row in rows]


def _diagnosed(recording: Recording, folder: Path) -> Diagnosis:
    return diagnose(recording.write(folder / "trace.sqlite"))


def _result(recording: Recording, folder: Path, shift_ns: int = 0) -> Any:
    """The JSON form, less what names the file, with moments moved back by `shift_ns`."""

    def unshifted(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {key: unshifted(item, key) for key, item in value.items() if key not in ("inputs", "window")}
        if isinstance(value, list):
            return [unshifted(item) for item in value]
        return value - shift_ns if key.endswith(("start_ns", "end_ns")) else value

    return unshifted(_diagnosed(recording, folder).to_dict())


def every_ledger_adds_up_exactly(seed: int, folder: Path) -> None:
    recording, draw = _mixed(seed), random.Random(seed)
    for rows in recording.rows.values():  # a damaged capture must add up too
        if seed % 2 and rows and "start" in rows[0]:
            rows[:] = [row for row in rows if draw.random() > 0.1]
    path = recording.write(folder / "trace.sqlite")
    for window in ("auto", "full", "36.5ms:"):
        diagnosis = diagnose(path, window=window)
        for device in diagnosis.devices:
            assert sum(device.ledger_ns.values()) == device.window_ns
            assert min(device.ledger_ns.values()) >= 0
        if steps := diagnosis.steps:
            total_ns = sum(sum(group.ledger_ns.values()) for group in steps.series)
            assert round(total_ns / steps.count) == steps.mean_ns
        if compute := diagnosis.compute:
            compute_ns = sum(device.ledger_ns["compute"] for device in diagnosis.devices)
            assert sum(part.total_ns for part in compute.parts) == compute_ns
            assert sum(node.self_ns for node in compute.tree) in (0, compute_ns)


def the_origin_of_time_the_order_of_rows_and_the_ids_change_nothing(seed: int, folder: Path) -> None:
    recording, shift_ns = _mixed(seed), [123_456_789_012, 1_700_000_000 * 10**9][seed % 2]
    before = _result(recording, folder)

    shifted = copy.deepcopy(recording)
    for _, row in _every_row(shifted):
        row.update({key: row[key] + shift_ns for key in ("start", "end") if key in row})
    assert _result(shifted, folder, shift_ns) == before

    for rows in recording.rows.values():
        random.Random(seed).shuffle(rows)
    assert _result(recording, folder) == before

    new_id = random.Random(seed).sample(range(1, 10**6), 50_000)
    for table, row in _every_row(recording):
        columns = ("id",) if table == "StringIds" else (*_STRING_COLUMNS, "correlationId", "eventId")
        row.update({key: new_id[row[key]] for key in columns if row.get(key) is not None})
    assert _result(recording, folder) == before


def each_planted_cause_comes_first(seed: int, folder: Path) -> None:
    for cause in PLANTERS:
        diagnosis = _diagnosed(simulate(planted(seed, cause)).recording, folder)
        # The model's kernels have faults of their own, whose fixes can gain more.
        first = next(found for found in diagnosis.findings if found.cause != "compute")
        assert (first.cause, first.worth_fixing) == (cause, True), cause
        # The verdict follows the first fix.
        assert diagnosis.verdict.bottleneck in ({cause} if first is diagnosis.findings[0] else {cause, "gpu_bound"})
        assert diagnosis.replay and abs(diagnosis.replay.error) < 0.02, cause


def a_healthy_workload_is_left_alone(seed: int, folder: Path) -> None:
    diagnosis = _diagnosed(simulate(healthy(seed)).recording, folder)
    assert diagnosis.verdict.bottleneck == "gpu_bound"
    assert not diagnosis.warnings
    assert not [found for found in diagnosis.findings if found.cause in PLANTERS and found.worth_fixing]


PROPERTIES = (
    every_ledger_adds_up_exactly,
    the_origin_of_time_the_order_of_rows_and_the_ids_change_nothing,
    each_planted_cause_comes_first,
    a_healthy_workload_is_left_alone,
)
