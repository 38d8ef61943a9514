"""Real profiles. These tests skip where the corpus is absent."""

import html
import shutil
import sqlite3
from contextlib import closing

import pytest

from benchmarks import pairs
from conftest import ROOT
from corpus import CASES
from nsys_diagnose import Diagnosis, compare, diagnose
from nsys_diagnose.replay import gains
from nsys_diagnose.report import finding_words

KNOWN_FAILURES = [line.split(": ")[:2] for line in (ROOT / "tests" / "known-failures.txt").read_text().splitlines()]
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


@pytest.mark.parametrize("name", CASES)
def test_the_known_answers_hold(corpus, name):
    """Exactly the listed groups fail, so one that comes to pass must leave the list."""
    failures = corpus.failures(name)
    assert set(failures) == {group for case, group in KNOWN_FAILURES if case == name}, failures


def test_every_known_failure_is_of_a_case(corpus):
    assert {case for case, _ in KNOWN_FAILURES} <= set(CASES)


@pytest.mark.parametrize("name", ANNOTATED_TRAINING)
def test_without_nvtx_the_verdict_and_the_step_stay(corpus, name, tmp_path):
    (path,) = corpus.inputs(name)
    bare_path = shutil.copy(path, tmp_path)
    with closing(sqlite3.connect(bare_path)) as database:
        database.execute("DROP TABLE NVTX_EVENTS")
    annotated, bare = corpus.result(name), diagnose(bare_path)

    assert bare.verdict.bottleneck == annotated.verdict.bottleneck
    assert (bare.steps and bare.steps.mean_ns) == (annotated.steps and pytest.approx(annotated.steps.mean_ns, rel=0.08))


@pytest.mark.parametrize("name", ["torch-vit-ddp-h100", "jacobi-nccl-2rank-v100", "kineto-resnet50-workers0-v100"])
def test_a_process_of_its_own_with_many_threads_gives_the_same_result(corpus, process, name, tmp_path):
    assert process(*corpus.inputs(name), "--json", "r.json", env={"POLARS_MAX_THREADS": "4"}).returncode == 0
    assert Diagnosis.from_json((tmp_path / "r.json").read_bytes()) == corpus.result(name)


def test_an_unchanged_replay_reproduces_real_traces(corpus):
    names = [name for name, case in CASES.items() if len(case["inputs"]) == 1 and case["expect"].get("devices")]
    errors = [abs(corpus.result(name).replay.error) for name in names]
    assert sum(error <= 0.02 for error in errors) >= 0.95 * len(errors)


@pytest.mark.parametrize(
    ("before", "after", "speedup", "cause"),
    [
        ("torch-unet3d-dataloader-a100", "torch-unet3d-16workers-a100", 4.2, "data_stall"),
        ("gemm-pageable-a6000", "gemm-pinned-a6000", 1.13, "d2h_transfer"),
        ("torch-mlp-item-sync-5090", "torch-mlp-no-item-5090", 1.0, None),
    ],
)
def test_real_pairs(corpus, before, after, speedup, cause):
    comparison = compare(corpus.result(before), corpus.result(after))
    largest = max(comparison.causes, key=lambda change: change.before_ns - change.after_ns)
    assert comparison.speedup.expected == pytest.approx(speedup, rel=0.015)
    assert (comparison.outcome, cause and largest.name) == ("faster" if cause else "unchanged", cause)


def compared(corpus, name):
    case = CASES[name]
    return compare(corpus.result(name), corpus.result(case["expect"].get("compare", {}).get("after") or case["pair"]))


@pytest.mark.parametrize(
    ("name", "outcome"),
    [("life-ints-a100", "faster"), ("matmul-blocked-h100", "slower"), ("slow-kernel-every-100-steps", "slower")],
)
def test_a_real_change_is_neither_noise_nor_other_work(corpus, name, outcome):
    comparison = compared(corpus, name)
    assert (comparison.outcome, comparison.work.status) == (outcome, "same")


def test_a_faster_kernel_with_the_same_grid_has_not_fixed_its_grid(corpus):
    changes = {change.id: change for change in compared(corpus, "histogram-global-orin").findings}
    assert (changes["small-grid"].same_grids, changes["small-grid"].trend) == (True, "unchanged")


def test_a_compiler_s_processes_are_no_loader_workers(corpus):
    assert "Worker processes" not in {own.name for own in compared(corpus, "torch-lm-2p7b-eager-a100").differences}


def test_two_real_ranks(corpus):
    ranks = diagnose(*corpus.inputs("nccl-allgather-rank0-a100"), *corpus.inputs("nccl-allgather-rank4-a100")).ranks
    first = ranks.rows[0]
    assert ranks.straggler.device == "rank4"
    assert (first.waiting_ns, first.waiting_ns + first.transfer_ns) == pytest.approx((167e6, 186e6), abs=1e6)


def test_the_documented_figures_on_real_pairs_are_today_s(corpus):
    results = list(pairs.outcomes(CASES, corpus.result))
    assert pairs.fitted_error(results) == gains.FIX_ERROR
    assert (
        pairs.table(results, lambda name: diagnose(*corpus.inputs(name))) in (ROOT / "docs" / "accuracy.md").read_text()
    )


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case["expect"].get("refused")])
def test_the_plan_heads_the_list_and_nothing_hides_under_a_small_fix(corpus, name):
    result = corpus.result(name)
    found, planned = {own.id: own for own in result.findings}, [step.finding for step in result.plan]
    dismissed = [fact.numbers["speedup"] for fact in result.not_worth_doing if fact.numbers]

    assert [own.id for own in result.findings if own.speedup and own.id != "small-batch"][: len(planned)] == planned
    assert max(dismissed, default=1) <= 1.02
    for own in result.findings:
        assert own.id in planned or not own.speedup or own.worth_fixing == (own.speedup.expected >= 1.02)
        if own.gain_counted_under:
            assert 1 - 1 / found[own.gain_counted_under].speedup.expected >= max(own.share / 2, 0.019)


def test_a_real_autotuner_is_recognised(corpus):
    diagnosis = diagnose(*corpus.inputs("torch-resnet101-batch64-titanrtx"), window="full")
    assert "autotuning" in {own.id for own in diagnosis.findings}


def test_a_real_directive_is_the_line_that_costs_most(corpus):
    place = corpus.result("openacc-mpi-4rank-v100").lines[0].place
    assert (place.file, place.line) == ("test.f90", 84)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case["expect"].get("refused")])
def test_each_view_gives_a_fix_and_the_decision_the_same_figures(corpus, name):
    result = corpus.result(name)
    page, markdown = html.unescape(result.to_html()), result.to_markdown().replace("\\", "")
    for finding in finding_words.first_findings(result):
        gain = finding_words.headline_gain(result, finding)[0][1:]  # views differ in its first letter's case
        assert gain in page
        assert gain in markdown
    for option in result.decision.options if result.decision else ():
        assert option.kind != "fix" or option.speedup == result.plan[-1].speedup
        assert option.kind == "fix" or not option.speedup or option.speedup.high <= 2.001 * option.speedup.low
        assert result.decision.summary in page
    batched = [own.speedup for own in result.findings if own.id == "small-batch"]
    assert not batched or batched == [own.speedup for own in result.decision.options if own.kind == "batch"]


def test_real_output_from_managed_memory_is_called_writing(corpus):
    found = next(own for own in corpus.result("rtx4070s_icon_thrust").findings if own.id == "host-code")
    assert found.facts[0].numbers["time_ns"] > found.cost_ns / 2
