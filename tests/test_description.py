"""One description of the program, each trait with its evidence or unknown."""

import pytest

from builders import Builder
from nsys_diagnose import Job, compare
from programs import ADAM, GEMM, POINTWISE, Program

TORCH = f"at::native::{POINTWISE}"
BF16_GEMM = "ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_tn"


def values(diagnosis):
    traits = {name: trait for name, trait in vars(diagnosis.program).items() if name != "summary"}
    assert all(trait.evidence for trait in traits.values() if trait)
    return {name: trait.value for name, trait in traits.items() if trait and name != "passes"}


def looping(trace, *kernels, marker="step", **options):
    p = Program(trace)
    for _ in range(6):
        with p.range(marker):
            p.run(*kernels)
            p.read_back()
    return p.diagnose(**options)


@pytest.mark.parametrize(
    ("kernels", "known"),
    [
        (["stencil", "backward_substitution"], {}),
        ([TORCH, GEMM], {"framework": "PyTorch", "mode": "inference", "precision": "fp32"}),
        (
            [TORCH, BF16_GEMM, "flash_bwd_kernel", ADAM],
            {"framework": "PyTorch", "mode": "training", "precision": "bf16", "optimizer": "Adam"},
        ),
        (
            ["vllm::rms_norm_kernel<c10::Half>", "sglang::store_kvcache"],
            {"framework": "PyTorch", "engine": "SGLang", "mode": "inference"},
        ),
    ],
)
def test_what_the_trace_does_not_show_is_unknown(trace, kernels, known):
    assert values(looping(trace, *kernels)) == known | {"platform": "Linux"}


def test_what_the_user_says_comes_first(trace):
    diagnosis = looping(trace, "stencil", job=Job(inference=True, precision="fp16"))
    assert diagnosis.program.summary == "CUDA inference, FP16"
    assert "--precision" in diagnosis.program.precision.evidence


def test_an_engine_s_ranges_give_the_batch_unless_it_is_redacted(trace):
    assert values(looping(trace, GEMM, TORCH, marker="step[DECODE bs=16]"))["batch"] == "16"
    assert "16" not in trace.diagnose(window="auto", redact=True).program.summary


def test_with_another_batch_throughput_is_compared(tmp_path_factory):
    def decoding(batch, time):
        p = Program(Builder(tmp_path_factory.mktemp("run")))
        for _ in range(20):
            with p.range(f"step[DECODE bs={batch}]"):
                p.forward(time=time, blocks=10 * batch)
                p.read_back()
        return p.diagnose()

    before, after = decoding(4, 50), decoding(16, 100)
    comparison = compare(before, after)
    assert (comparison.basis, comparison.before.items_per_step, comparison.after.items_per_step) == ("item", 4, 16)
    assert comparison.speedup.expected == pytest.approx(4 * before.steps.mean_ns / after.steps.mean_ns)


def test_real_shapes_give_the_batch(corpus):
    assert corpus.result("kineto-resnet50-workers0-v100").program.summary == (
        "PyTorch training, FP32, optimizer SGD, batch 32"
    )
