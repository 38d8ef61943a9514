"""Seeded properties over random simulated workloads."""

import copy
import random

import pytest

from nsys_diagnose import diagnose
from sample_traces.simulator.program import simulate
from sample_traces.simulator.scenarios import PLANTERS, healthy, planted

STRING_COLUMNS = ("demangledName", "shortName", "nameId", "textId")


def mixed(seed):
    return simulate(planted(seed, *random.Random(seed).sample(list(PLANTERS), 2))).recording


def every_row(recording):
    return [(table, row) for table, rows in recording.rows.items() for row in rows]


def result(recording, tmp_path, shift_ns=0):
    """The JSON form, less what names the file, with moments moved back by `shift_ns`."""

    def unshifted(value, key=""):
        if isinstance(value, dict):
            return {key: unshifted(item, key) for key, item in value.items() if key not in ("inputs", "window")}
        if isinstance(value, list):
            return [unshifted(item) for item in value]
        return value - shift_ns if key.endswith(("start_ns", "end_ns")) else value

    return unshifted(diagnose(recording.write(tmp_path / "trace.sqlite")).to_dict())


@pytest.mark.parametrize("seed", range(12))
def test_every_ledger_adds_up_exactly(seed, tmp_path):
    recording, draw = mixed(seed), random.Random(seed)
    for rows in recording.rows.values():  # a damaged capture must add up too
        if seed % 2 and rows and "start" in rows[0]:
            rows[:] = [row for row in rows if draw.random() > 0.1]
    path = recording.write(tmp_path / "trace.sqlite")
    for window in ("auto", "full", "36.5ms:"):
        diagnosis = diagnose(path, window=window)
        for device in diagnosis.devices:
            assert sum(device.ledger_ns.values()) == device.window_ns
            assert min(device.ledger_ns.values()) >= 0
        if steps := diagnosis.steps:
            total_ns = sum(sum(group.ledger_ns.values()) for group in steps.series)
            assert round(total_ns / steps.count) == steps.mean_ns


@pytest.mark.parametrize("seed", range(8))
def test_shifting_time_changes_nothing(seed, tmp_path):
    recording, shift_ns = mixed(seed), [123_456_789_012, 1_700_000_000 * 10**9][seed % 2]
    shifted = copy.deepcopy(recording)
    for _, row in every_row(shifted):
        row.update({key: row[key] + shift_ns for key in ("start", "end") if key in row})
    assert result(shifted, tmp_path, shift_ns) == result(recording, tmp_path)


@pytest.mark.parametrize("seed", range(8))
def test_shuffling_rows_changes_nothing(seed, tmp_path):
    recording = mixed(seed)
    before = result(recording, tmp_path)
    for rows in recording.rows.values():
        random.Random(seed).shuffle(rows)
    assert result(recording, tmp_path) == before


@pytest.mark.parametrize("seed", range(8))
def test_renumbering_ids_changes_nothing(seed, tmp_path):
    recording = mixed(seed)
    before = result(recording, tmp_path)
    new_id = random.Random(seed).sample(range(1, 10**6), 50_000)
    for table, row in every_row(recording):
        columns = ("id",) if table == "StringIds" else (*STRING_COLUMNS, "correlationId", "eventId")
        row.update({key: new_id[row[key]] for key in columns if row.get(key) is not None})
    assert result(recording, tmp_path) == before


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("cause", PLANTERS)
def test_the_planted_cause_comes_first(simulated, cause, seed):
    diagnosis = simulated(planted(seed, cause))
    # The model's kernels have faults of their own, whose fixes can gain more.
    first = next(found for found in diagnosis.findings if found.cause != "compute")
    assert (diagnosis.verdict.bottleneck, first.cause, first.worth_fixing) == (cause, cause, True)
    assert abs(diagnosis.replay.error) < 0.02


@pytest.mark.parametrize("seed", range(8))
def test_a_healthy_workload_is_left_alone(simulated, seed):
    diagnosis = simulated(healthy(seed))
    assert diagnosis.verdict.bottleneck == "gpu_bound"
    assert not diagnosis.warnings
    assert not [found for found in diagnosis.findings if found.cause in PLANTERS and found.worth_fixing]
