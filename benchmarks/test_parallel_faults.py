"""Faults of a simulated job with three axes, each on ten seeds."""

from dataclasses import replace
from pathlib import Path

import pytest

from nsys_diagnose import diagnose
from sample_traces.simulator.three_axes import ThreeAxes, simulate_three_axes

TOP = 3  # findings


def _planted(fault: str, sound: ThreeAxes) -> ThreeAxes:
    if fault == "late rank":
        return replace(sound, late_rank=sound.seed % 8)
    if fault == "slow-interconnect":
        return replace(sound, data_bytes_per_ns=3 + sound.seed)
    return replace(sound, stage_work=(0.6, 1.4) if sound.seed % 2 else (1.4, 0.6))


def _is_found(fault: str, seed: int, folder: Path) -> bool:
    plan = _planted(fault, sound := ThreeAxes(seed=seed))
    job = simulate_three_axes(plan)
    diagnosis, gain = (
        diagnose(job.out.write(folder / f"{seed}.sqlite")),
        job.step_ns / simulate_three_axes(sound).step_ns,
    )
    findings = [own for own in diagnosis.findings[:TOP] if own.id == fault]
    if diagnosis.ranks and (late := diagnosis.ranks.straggler) and late.device == f"gpu{plan.late_rank}":
        findings = [own for own in diagnosis.findings[:TOP] if own.cause == late.cause]
    return any(
        own.speedup and own.speedup.method == "replay" and own.speedup.low <= gain <= own.speedup.high
        for own in findings
    )


@pytest.mark.parametrize("fault", ["late rank", "slow-interconnect", "load-imbalance"])
def test_nine_in_ten_are_found_with_the_true_gain_in_range(tmp_path: Path, fault: str) -> None:
    missed = [seed for seed in range(10) if not _is_found(fault, seed, tmp_path)]
    print(f"{fault}: {10 - len(missed)} of 10")
    assert len(missed) <= 1, missed
