"""Real profiles. These tests skip where the corpus is absent."""

import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner

from benchmarks import pairs
from conftest import CORPUS, ROOT
from nsys_diagnose import compare, diagnose

ANNOTATED_TRAINING = [
    "torch-mnist-dataloader-a100",
    "torch-mnist-dataloader-2workers-a100",
    "torch-mnist-pinned-gpumetrics-a100",
    "torch-unet3d-dataloader-a100",
    "torch-unet3d-16workers-a100",
    "torch-unet3d-ddp-one-rank-a100",
    "torch-vit-4workers-healthy-a100",
    "torch-vit-ddp-h100",
    "torch-lm-small-train-62k-kernels-a100",
    "torch-lm-ddp-2proc-3090",
    "torch-mlp-item-sync-5090",
    "torch-mlp-no-item-5090",
]


def test_the_known_answers_hold(corpus):
    """Exactly the listed cases fail, so a case that comes to pass must leave the list."""
    command = shlex.join([sys.executable, "-m", "nsys_diagnose"])
    score = [
        sys.executable,
        CORPUS.parent / "tools" / "score.py",
        "--known-failures",
        ROOT / "tests" / "known-failures.txt",
    ]
    done = subprocess.run(score, env=os.environ | {"NSYS_DIAGNOSE": command}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("name", ANNOTATED_TRAINING)
def test_without_nvtx_the_verdict_and_the_step_stay(corpus, name, tmp_path):
    (path,) = corpus.inputs(name)
    bare_path = shutil.copy(path, tmp_path)
    with closing(sqlite3.connect(bare_path)) as database:
        database.execute("DROP TABLE NVTX_EVENTS")
    annotated, bare = diagnose(path), diagnose(bare_path)

    assert bare.verdict.bottleneck == annotated.verdict.bottleneck
    assert (bare.steps and bare.steps.mean_ns) == (annotated.steps and pytest.approx(annotated.steps.mean_ns, rel=0.08))


def test_an_unchanged_replay_reproduces_real_traces(corpus):
    names = [name for name, case in corpus.cases.items() if len(case["inputs"]) == 1 and case["expect"].get("devices")]
    errors = [abs(diagnose(*corpus.inputs(name)).replay.error) for name in names]
    assert sum(error <= 0.02 for error in errors) >= 0.95 * len(errors)


@pytest.mark.parametrize(
    ("before", "after", "speedup", "words"),
    [
        ("torch-unet3d-dataloader-a100", "torch-unet3d-16workers-a100", 4.2, "by less data stall"),
        ("gemm-pageable-a6000", "gemm-pinned-a6000", 1.13, "by less device-to-host transfer"),
        ("torch-mlp-item-sync-5090", "torch-mlp-no-item-5090", 1.0, "has not changed"),
    ],
)
def test_real_pairs(corpus, before, after, speedup, words):
    comparison = compare(*corpus.inputs(before), *corpus.inputs(after))
    assert comparison.speedup.expected == pytest.approx(speedup, rel=0.015)
    assert words in comparison.summary


def test_two_real_ranks(corpus):
    summary = diagnose(
        *corpus.inputs("nccl-allgather-rank0-a100"), *corpus.inputs("nccl-allgather-rank4-a100")
    ).ranks.summary
    assert summary.startswith("Rank 4 comes late")
    assert summary.endswith("Rank 0 mostly waits: 167 ms of its 186 ms in collectives.")


def test_every_counter_file_s_result_fits_the_schema(corpus):
    names = [name for name, case in corpus.cases.items() if case["inputs"][-1].endswith(".csv")]
    results = [diagnose(*corpus.inputs(name)) for name in names if not corpus.cases[name]["expect"].get("refused")]
    assert all(result.kernels for result in results)


def test_the_documented_figures_on_real_pairs_are_today_s(corpus):
    table = CliRunner().invoke(pairs.main, [str(CORPUS)]).output
    assert table in (ROOT / "docs" / "accuracy.md").read_text()
