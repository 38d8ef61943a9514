"""Real runs before and after a fix: was the author's fix advised, and did its range hold what they measured?

The width of all ranges is fitted to these pairs, so each is judged with the width that the others give.

python -m benchmarks.pairs CORPUS
"""

import json
import math
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import click

from nsys_diagnose import Diagnosis, Finding, Speedup, compare, diagnose
from nsys_diagnose.replay import gains
from nsys_diagnose.report import finding_words
from nsys_diagnose.topics import kernels
from nsys_diagnose.topics.kernels.rules.base import KernelRule

RUN_TO_RUN = 1.03  # two real runs of one program differ by about this much
HELD_SHARE = 0.9  # of the pairs that the width is fitted to
_TRANSFERS = ("h2d-transfer", "d2h-transfer")


class Pair(NamedTuple):
    before: str
    after: str
    change: str
    findings: tuple[str, ...]
    """Those that advise the author's change. They are model-labelled."""
    variant: str = ""
    """The label of the fact that has the gain, if the author made a smaller change than the finding's own."""


# Every pair of the corpus in which a known change was made to speed up the same work.
PAIRS = (
    Pair(
        "torch-mnist-dataloader-a100",
        "torch-mnist-dataloader-2workers-a100",
        "MNIST: a second worker",
        ("cpu-contention",),
        "More workers alone",
    ),
    Pair(
        "torch-mnist-dataloader-2workers-a100",
        "torch-mnist-pinned-gpumetrics-a100",
        "MNIST: pinned batches",
        _TRANSFERS,
    ),
    Pair("torch-unet3d-dataloader-a100", "torch-unet3d-16workers-a100", "3D U-Net: 16 workers", ("data-stall",)),
    Pair("torch-mlp-item-sync-5090", "torch-mlp-no-item-5090", "MLP: no `.item()`", ("blocking-sync",)),
    Pair("openacc-weather-sync-gp100", "openacc-weather-async-gp100", "miniWeather: `async` loops", ("blocking-sync",)),
    Pair("gemm-pageable-a6000", "gemm-pinned-a6000", "GEMM: pinned buffers", _TRANSFERS),
    Pair(
        "cuda-vecadd-serial-pageable-a100",
        "cuda-vecadd-streams-pinned-a100",
        "Vector add: pinned, four streams",
        _TRANSFERS,
    ),
    Pair(
        "openmp-heat-map-each-step-t4",
        "openmp-heat-data-region-t4",
        "Heat equation: a data region",
        ("round-trip-transfer",),
    ),
    Pair("cuda-uvm-faults-a100", "cuda-uvm-prefetch-a100", "Vector add: prefetch", ("unified-memory",)),
    Pair("torch-vit-fp32-a100", "torch-vit-bf16-a100", "ViT: BF16", ("mixed-precision", "no-tensor-cores")),
    Pair(
        "torch-lm-2p7b-eager-a100",
        "torch-lm-2p7b-compile-graphs-a100",
        "Language model: `torch.compile`",
        ("fusable-chain", "launch-overhead"),
    ),
    Pair("kineto-mlp-eager-5080", "kineto-mlp-graph-5080", "MLP: a CUDA graph", ("launch-overhead",)),
    Pair(
        "cnn-sentiment-wmma-before-4xtitanrtx",
        "cnn-sentiment-wmma-after-4xtitanrtx",
        "Text CNN: a tuned matrix kernel",
        tuple(rule.id for rule in kernels.RULES if isinstance(rule, KernelRule)),
    ),
    Pair("vit23-fp32-a100", "traces/vit23-bf16-a100.sqlite.xz", "ViT, PyTorch 2.0: BF16", ("mixed-precision",)),
    Pair(
        "finch2d-cpubc-2080ti",
        "traces/finch2d-gpubc-2080ti.sqlite.xz",
        "Finch: host work to the GPU",
        ("round-trip-transfer",),
    ),
    Pair(
        "heat512-openacc-v100",
        "traces/heat512-cuda-v100.sqlite.xz",
        "Heat equation: no sync in a step",
        ("blocking-sync", "launch-overhead"),
    ),
    Pair("kineto-resnet50-workers0-v100", "kineto-resnet50-workers4-v100", "ResNet-50: four workers", ("data-stall",)),
    Pair(
        "parallel-nanogpt-adam-late-h100",
        "parallel-nanogpt-adam-hook-h100",
        "nanoGPT: collectives in hooks",
        ("communication",),
    ),
    Pair("reduce-1thread-rtx3060", "traces/reduce-blocks-rtx3060.sqlite.xz", "Reduction: many blocks", ("small-grid",)),
    Pair("tiled-matmul1024-rtx3060", "", "Tiled product: cuBLAS", ("dominant-kernel",)),
    Pair(
        "life-ints-a100", "traces/life-bitpacked-a100.sqlite.xz", "Game of life: a tuned kernel", ("dominant-kernel",)
    ),
    Pair(
        "histogram-global-orin",
        "traces/histogram-shared-orin.sqlite.xz",
        "Histogram: a tuned kernel",
        ("small-grid", "dominant-kernel"),
    ),
    Pair("biasadd-fp32-rtx3060", "traces/biasadd-fp16-rtx3060.sqlite.xz", "Bias add: FP16 data", ()),
    Pair("matmul-blocked-h100", "traces/matmul-async-h100.sqlite.xz", "Blocked product: two slabs at once", _TRANSFERS),
    Pair(
        "serving-llama-decode-slow-h100", "serving-llama-decode-fixed-h100", "Llama: a KV cache", ("missing-kv-cache",)
    ),
)


class Outcome(NamedTuple):
    pair: Pair
    predicted: Speedup | None
    """None unless the change is among the first three fixes."""
    measured: float

    @property
    def gained(self) -> bool:
        return self.measured > RUN_TO_RUN

    @property
    def has_range(self) -> bool:
        return bool(self.predicted and self.predicted.method in ("replay", "estimate"))

    @property
    def holds(self) -> bool:
        gain = self.predicted
        return bool(gain and gain.low / RUN_TO_RUN <= self.measured <= gain.high * RUN_TO_RUN)

    @property
    def error(self) -> float:
        """The `FIX_ERROR` that this pair needs."""
        assert self.predicted
        beyond_noise = abs(math.log(self.measured / self.predicted.expected)) - math.log(RUN_TO_RUN) - gains.RUN_NOISE
        return max(beyond_noise, 0) / (1 - 1 / self.predicted.expected)


def gain_of(found: Finding, variant: str) -> Speedup | None:
    """Of the finding's own change, or of the smaller one whose label begins with `variant`."""
    if not variant:
        return found.speedup
    gain = next(fact.numbers for fact in found.facts if fact.label.startswith(variant))
    return Speedup(
        expected=gain["speedup"],
        low=gain.get("low_speedup", 1),
        high=gain.get("high_speedup", gain["speedup"]),
        method="replay",
    )


def _predicted(pair: Pair, diagnosis: Diagnosis) -> Speedup | None:
    """The gain of the plan's first steps, if the author made them all, or else that of one finding."""
    together = list(takewhile(lambda step: step.finding in pair.findings, diagnosis.plan))
    found = next((own for own in finding_words.top_fixes(diagnosis) if own.id in pair.findings), None)
    return together[-1].speedup if len(together) > 1 else gain_of(found, pair.variant) if found else None


def outcomes(cases: dict[str, Any], result_of: Callable[[str], Diagnosis]) -> Iterator[Outcome]:
    for pair in PAIRS:
        before = result_of(pair.before)
        # The corpus's own figure wins: it allows for what else differed between the two runs.
        if stated := cases[pair.before]["expect"].get("fix"):
            yield Outcome(pair, _predicted(pair, before), stated["measured"])
        elif compared := compare(before, result_of(pair.after)).speedup:
            yield Outcome(pair, _predicted(pair, before), compared.expected)


def fitted_error(results: list[Outcome]) -> float:
    """A change that gained nothing did not do what the range assumes. It counts as a miss, and is not fitted to."""
    errors = sorted(outcome.error for outcome in results if outcome.has_range and outcome.gained)
    return math.ceil(100 * errors[math.ceil(HELD_SHARE * len(errors)) - 1]) / 100


def _left_out(outcome: Outcome, results: list[Outcome], anew: Callable[[str], Diagnosis]) -> Outcome:
    """With the range that it would have had, had the width been fitted without it."""
    error = fitted_error([other for other in results if other is not outcome])
    if not outcome.has_range or error == gains.FIX_ERROR:
        return outcome
    with patch.object(gains, "FIX_ERROR", error):
        return outcome._replace(predicted=_predicted(outcome.pair, anew(outcome.pair.before)))


def _remark(outcome: Outcome) -> str:
    if outcome.predicted is None:
        return "Miss: not advised" if outcome.gained else "Rightly not advised"
    if outcome.has_range:
        return "In range" if outcome.holds else "Miss: out of range"
    return "Under the ceiling" if outcome.holds else "Miss: outside its bounds"


def table(results: list[Outcome], anew: Callable[[str], Diagnosis]) -> str:
    """`anew` diagnoses a case again."""
    judged = [_left_out(outcome, results, anew) for outcome in results]
    text = "| The author's change | Predicted | Measured | |\n|---|---|--:|---|\n"
    for outcome in judged:
        predicted = finding_words.gain_in_full(outcome.predicted) if outcome.predicted else "not advised"
        measured = f"{outcome.measured:.2f}\N{MULTIPLICATION SIGN}"
        text += f"| {outcome.pair.change} | {predicted} | {measured} | {_remark(outcome)} |\n"

    def held(some: list[Outcome]) -> str:
        return f"{(count := sum(own.holds for own in some))} of {len(some)} ({count / len(some):.0%})"

    ranges = [own for own in judged if own.has_range]
    bounds = [own for own in judged if own.predicted and not own.has_range]
    return (
        f"{text}\n- Ranges that hold the measured gain, each with its pair left out of the fit: {held(ranges)}.\n"
        f"- Ceilings and what-ifs whose bound holds: {held(bounds)}.\n"
        f"- Changes that gained, were advised, and had a range or a bound that holds: "
        f"{held([own for own in judged if own.gained])}.\n"
        f"- The error that nine pairs in ten stay within, which sets the width of every range: {fitted_error(results)}."
    )


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(corpus: Path) -> None:
    cases = {case["name"]: case for case in json.loads((corpus / "cases.json").read_text())}

    def result_of(name: str) -> Diagnosis:
        return diagnose(corpus / (cases[name]["inputs"][0] if name in cases else name))

    click.echo(table(list(outcomes(cases, result_of)), result_of))


if __name__ == "__main__":
    main()
