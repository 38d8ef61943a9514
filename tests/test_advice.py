"""Advice has to be something that this program can do. Times are microseconds, as in `builders`."""

import pytest

from builders import facts, finding, ns
from sample_traces.simulator.recording import D2D, Shape

ADD = "void at::native::vectorized_elementwise_kernel<(int)4, at::native::CUDAFunctor_add<float>>(int, T2)"
ADAM = "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor<float>>(T1)"
VLLM_NORM = "void vllm::rms_norm_kernel<c10::BFloat16>(T1 *)"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def advice(trace, finding_id):
    return " ".join(finding(trace.diagnose(), finding_id).actions)


@pytest.mark.parametrize(
    ("other", "in_graph", "said", "unsaid"),
    [
        (ADD, False, "reduce-overhead", "Adam"),
        (ADAM, False, "capturable=True", "already"),
        (ADD, True, "CUDA graphs already", "reduce-overhead"),
        (VLLM_NORM, False, "--enforce-eager", "torch.compile"),
        (VLLM_NORM, True, "cudagraph-capture-size", "torch.compile"),
    ],
)
def test_graph_advice_fits_the_program(trace, other, in_graph, said, unsaid):
    for at in range(0, 2000, 40):
        trace.kernel(at, at + 8, at + 11, other if at % 80 else ADD)
    if in_graph:
        trace.out.kernel(ADD, ns(2010), ns(2013), trace.out.place(trace.call("cudaGraphLaunch", 2000, 2005)))
    text = advice(trace, "launch-overhead")
    assert said in text and unsaid not in text


@pytest.mark.parametrize(
    ("around", "other", "said"),
    [
        ("exchange", ADD, "async_op"),
        ("torch::autograd::AccumulateGrad", ADD, "bucket_cap_mb"),
        ("nn.Module: RowParallelLinear_0", ADD, "tensor-parallel"),
        ("exchange", VLLM_NORM, "tensor-parallel"),
    ],
)
def test_only_a_collective_that_the_program_calls_can_be_made_asynchronous(trace, around, other, said):
    trace.range("DistributedDataParallel.forward", -1, 15)
    trace.kernel(0, 10, 500, ADD)
    trace.kernel(7, 500, 1000, other)
    trace.range(around, 19, 30)
    trace.kernel(20, 1000, 2000, ALL_REDUCE)
    found = finding(trace.diagnose(), "communication")
    text = " ".join(found.actions)
    assert said in text and ("async_op" in text) == (said == "async_op")
    ranges = facts(found)["NVTX ranges"]
    assert ranges.startswith(f"\u201c{around[:20]}") and ranges.endswith("100% of the exposed time")


@pytest.mark.parametrize(("end", "is_the_limit"), [(10_010, True), (14_000, False)])
def test_a_lone_exchange_has_no_gain_and_is_the_limit_only_if_it_fills_the_window(trace, end, is_the_limit):
    trace.kernel(0, 10, 10_000, ALL_REDUCE)
    trace.copy(D2D, 1000, (10, 15), (10_001, end))
    found = finding(trace.diagnose(), "communication")
    assert (found.title, found.speedup, found.worth_fixing) == ("Trace the other ranks too", None, is_the_limit)


@pytest.mark.parametrize(
    ("name", "said"),
    [("ampere_sgemm_128x64_nn", "each tile of the result"), ("stencil", "Make the number"), (ADAM, None)],
)
def test_a_partial_wave_gets_advice_that_fits_its_kernel(trace, name, said):
    trace.out.gpu()
    trace.kernel(0, 10, 1000, name, shape=Shape(blocks=109, threads=1024, registers=64))
    if said:
        assert said in advice(trace, "quantisation")
    else:
        assert "quantisation" not in [found.id for found in trace.diagnose().findings]
