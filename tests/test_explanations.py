"""What a profile says of a kernel, and whether it is of the traced work at all."""

import re
import shlex

import pytest

from builders import add_table, codes, facts, finding, message, ns
from nsys_diagnose import diagnose
from sample_traces.simulator.recording import PID, Shape, global_tid
from test_kernels import loop, rungs, speed_of_light, with_profile
from test_ncu_reader import one_launch

STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"
CYCLES = {"selected": "1.00", "long_scoreboard": "6.00", "barrier": "2.50", "wait": "0.50"}
CLOCK = ["SM Frequency", "Ghz", "1.41"]


def ids(diagnosis):
    return [found.id for found in diagnosis.findings]


def taking(time_us, *metrics):
    return one_launch(["Duration", "us", str(time_us)], *speed_of_light(40, 40, 20)[1:], *metrics, name="work")


@pytest.mark.parametrize(
    "stalls",
    [
        [[STALL.format(reason), "inst", cycles] for reason, cycles in CYCLES.items()],
        [
            [("" if reason == "selected" else "Stall ") + reason.replace("_", " ").title(), "inst", cycles]
            for reason, cycles in CYCLES.items()
        ],
    ],
)
def test_stalls_hit_rates_and_occupancy_reach_every_view(trace, stalls):
    others = ["L1/TEX Hit Rate", "%", "12"], ["L2 Hit Rate", "%", "100.8"], ["Achieved Occupancy", "%", "61"]
    diagnosis = with_profile(loop(trace), taking(1000, *stalls, *others))
    (row,) = diagnosis.explanations

    assert row.stalls == {"long_scoreboard": 0.6, "barrier": 0.25}
    assert (row.l1_hit_rate, row.l2_hit_rate, row.achieved_occupancy) == (0.12, 1, 0.61)
    assert "loads in flight" in row.next_step
    for view in (diagnosis.to_html(), diagnosis.to_markdown()):
        assert "60% of their cycles waiting for global memory" in view
    assert with_profile(trace, taking(1000, *stalls), redact=True).explanations[0].kernel != "work"


def test_one_stall_reason_alone_is_not_all_the_cycles(trace):
    diagnosis = with_profile(loop(trace), taking(1000, [STALL.format("barrier"), "inst", "0.25"]))
    assert diagnosis.explanations[0].stalls == {}


def product(trace, name, read_mb, dram):
    """4096 by 4096 by 4096 in BF16: three matrices of 33.6 MB."""
    metrics = [
        ["sm__ops_path_tensor_src_bf16_dst_fp32.sum", "", str(2 * 4096**3)],
        ["dram__bytes_read.sum", "byte", str(read_mb * 10**6)],
        ["dram__bytes_write.sum", "byte", str(2 * 4096**2)],
    ]
    return with_profile(loop(trace, name), one_launch(*speed_of_light(44, dram, dram), CLOCK, *metrics, name=name))


def test_a_product_that_rereads_its_operands(trace):
    diagnosis = product(trace, "my_gemm_bf16", 1100, 73)
    found = finding(diagnosis, "poor-cache-reuse")
    assert "hand-written-matmul" not in ids(diagnosis)
    numbers = found.facts[0].numbers
    assert (numbers["data_bytes"], round(numbers["traffic_ratio"])) == (3 * 2 * 4096**2, 11)
    assert found.worth_fixing


@pytest.mark.parametrize(
    ("name", "read_mb", "dram"),
    [("my_gemm_bf16", 200, 73), ("my_gemm_bf16", 1100, 30), ("ampere_bf16_s16816gemm_bf16_128x64_nn", 1100, 73)],
)
def test_little_traffic_an_idle_dram_or_a_library_is_no_poor_reuse(trace, name, read_mb, dram):
    assert "poor-cache-reuse" not in ids(product(trace, name, read_mb, dram))


@pytest.mark.parametrize(
    ("time_us", "mhz", "joined"), [(1500, 1410, True), (3000, 1410, False), (3000, 585, True), (9000, 585, False)]
)
def test_a_profile_that_clocks_cannot_explain_is_of_a_larger_problem(trace, time_us, mhz, joined):
    diagnosis = with_profile(loop(trace), taking(time_us, ["SM Frequency", "Mhz", str(mhz)]))
    assert diagnosis.counter_coverage.share == joined
    assert joined or "larger problem" in message(diagnosis, "ncu_mismatch")


@pytest.mark.parametrize(("of_the_peak", "shown"), [(0.9, 0.9), (1.2, 1), (1.6, None)])
def test_flops_that_the_traced_time_cannot_hold_are_not_joined_and_no_rung_passes_the_peak(trace, of_the_peak, shown):
    flops = ["sm__ops_path_tensor_src_bf16_dst_fp32.sum", "", str(round(of_the_peak * 2048 * 108 * 1.41e6))]
    value = rungs(with_profile(loop(trace), taking(1800, CLOCK, flops)))["flops"].value
    assert (value and round(value, 3)) == shown


def test_a_kernel_ten_times_slower_than_its_profile_is_the_finding_and_not_its_grid(trace):
    diagnosis = with_profile(loop(trace, shape=Shape(blocks=8)), taking(100))
    first = diagnosis.findings[0]

    assert (first.id, first.share, first.speedup.method) == ("slower-than-profiled", 0.9, "ceiling")
    assert "10 times its 100 µs" in facts(first)["work"]
    assert finding(diagnosis, "small-grid").share < 0.1
    assert rungs(diagnosis)["compute_sol"].value == pytest.approx(0.04)
    assert "may be of a smaller problem" in message(diagnosis, "ncu_mismatch")


def test_page_faults_under_it_make_that_evidence_for_unified_memory(trace):
    path, profile = loop(trace).write(), trace.path.with_suffix(".csv")
    faults = [(ns(start + 20), ns(start + 900), global_tid(PID, 0), 0, 50) for start in range(0, 6000, 1000)]
    add_table(path, "CUDA_UM_GPU_PAGE_FAULT_EVENTS", "start end globalPid deviceId numberOfPageFaults", faults)
    profile.write_text(taking(100))
    diagnosis = diagnose(path, profile, window="full")

    assert ids(diagnosis) == ["unified-memory"]
    assert "10 times its 100 µs" in facts(diagnosis.findings[0])["work"]
    assert "ncu_mismatch" not in codes(diagnosis)


def test_larger_problems_on_the_same_grid_are_no_slowdown(trace):
    for start in range(0, 12_000, 2000):
        trace.kernel(start // 100, start + 200, start + 300)
        trace.kernel(start // 100 + 10, start + 300, start + 2200)
    assert "slower-than-profiled" not in ids(with_profile(trace, taking(100)))


def test_streams_that_share_the_gpu_are_no_slowdown(trace):
    loop(trace).kernel(7, 15, 6000, "other", stream=8)
    assert "slower-than-profiled" not in ids(with_profile(trace, taking(100)))


def test_the_ncu_command_selects_each_variant_by_its_mangled_name_and_no_collective(trace):
    mangled = {
        "void at::each<Add>(int)": "_ZN2at4eachI3AddEEvi",
        "void at::each<Mul>(int)": "_ZN2at4eachI3MulEEvi",
        "triton_poi_1": "triton_poi_1",
        "void ring(int)": "_Z4ringi",
        "void ncclDevKernel_AllReduce<ring>(int)": "_Z23ncclDevKernel_AllReduceI4ringEvi",
    }
    for index, name in enumerate(mangled):
        trace.kernel(index * 10, 100 + index * 1000, 1100 + index * 1000, name)
    words = shlex.split(trace.diagnose().counter_coverage.profile_command)
    _, _, _, pattern, launches = words[words.index("--kernel-id") + 1].split(":")

    assert (words[words.index("--kernel-name-base") + 1], launches) == ("mangled", "1|2")
    assert [name for name, symbol in mangled.items() if re.search(pattern, symbol)] == list(mangled)[:3]


def test_no_ncu_command_for_a_gpu_that_it_cannot_profile(trace):
    assert loop(trace, computeMajor=6).diagnose().counter_coverage.profile_command is None
