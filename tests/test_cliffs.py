"""Inputs that differ by a hair get gains that do, and never opposite verdicts that both claim to be measured."""

from itertools import pairwise

import pytest

from builders import Builder
from programs import GEMM, Program

MAX_JUMP = 1.15  # between the gains of two neighbouring inputs


def one_gap(p, gap_us, steps):
    for number in range(steps):
        p.wait(gap_us * (number == steps // 2))
        p.forward()
        p.read_back()


def work_before_an_upload(p, size_bytes, kernels, time):
    for _ in range(20):
        p.wait(8000)
        p.upload(size_bytes)
        p.run(*(f"{GEMM}_{number}" for number in range(kernels)), time=time // kernels)
        p.sync()


WALKS = {
    "the length of one gap": [(one_gap, gap_us, 30) for gap_us in range(14_500, 22_000, 1000)],
    "the steps around one gap": [(one_gap, 100_000, steps) for steps in range(7, 13)],
    "the size of an upload": [
        (work_before_an_upload, size_bytes, 16, 2000)
        for size_bytes in (200_000, 250_000, 262_144, 262_145, 275_000, 320_000, 400_000, 480_000)
    ],
    "the kernels after an upload": [(work_before_an_upload, 2_000_000, count, 2000) for count in range(5, 9)],
}


def diagnosed(folder, body, *arguments):
    folder.mkdir()
    body(program := Program(Builder(folder)), *arguments)
    return program.diagnose()


@pytest.mark.parametrize("walk", WALKS)
def test_there_is_no_cliff(tmp_path, walk):
    results = [diagnosed(tmp_path / str(number), *inputs) for number, inputs in enumerate(WALKS[walk])]
    gains = [result.findings[0].speedup.expected for result in results]

    assert max(max(pair) / min(pair) for pair in pairwise(gains)) < MAX_JUMP, gains
    for one, other in pairwise(results):
        if one.verdict.bottleneck != other.verdict.bottleneck:
            assert {one.findings[0].confidence, other.findings[0].confidence} == {"inferred"}
            assert "could be" in one.verdict.summary
            assert "could be" in other.verdict.summary
    verdicts = {result.verdict.bottleneck for result in results}
    assert verdicts == ({"host_code", "data_stall"} if "upload" in walk else {"host_code"})


def test_far_from_even_odds_there_is_one_reading(tmp_path):
    small, large = (
        diagnosed(tmp_path / str(size), work_before_an_upload, size, 16, 2000) for size in (4096, 4_000_000)
    )
    assert (small.verdict.bottleneck, large.verdict.bottleneck) == ("host_code", "data_stall")
    assert "could be" not in small.verdict.summary + large.verdict.summary
    assert large.findings[0].speedup.expected > 2 * small.findings[0].speedup.expected
