"""A report claims no more than its trace shows."""

import pytest

from builders import codes, facts, finding
from nsys_diagnose import diagnose
from programs import GEMM, Program
from sample_traces.simulator.recording import Shape
from test_kineto import host, with_events


def ids(diagnosis):
    return [own.id for own in diagnosis.findings]


def test_the_critical_path_after_a_change_is_given_in_shares(trace):
    program = Program(trace)
    for _ in program.steps(20):
        program.run(GEMM, time=2000)
        program.sync()
        program.wait(1000)
    diagnosis = program.diagnose(what_if=["kernels=4"])
    assert list(diagnosis.what_if.next_path)[:2] == ["host_code", "compute"]
    assert diagnosis.what_if.next_path["compute"] == pytest.approx(1 / 3, abs=0.02)
    assert "The critical path is then host code 66%, compute 33%." in diagnosis.to_html()


@pytest.mark.parametrize(("id_step", "is_thinned"), [(1, False), (20, True)])
def test_idle_time_in_a_thinned_trace_is_unexplained(trace, id_step, is_thinned):
    operators = []
    for number, at in enumerate(range(0, 600_000, 1000)):
        trace.kernel(at, at + 10, at + 100)
        operators.append(host("cpu_op", "aten::mm", at - 2, at + 7, **{"External id": 1 + number * id_step}))
    diagnosis = diagnose(with_events(trace, *operators))
    assert ("thinned_trace" in codes(diagnosis)) == is_thinned
    assert diagnosis.verdict.bottleneck == ("inconclusive" if is_thinned else "launch_overhead")


@pytest.mark.parametrize(("uneven_us", "is_found"), [(1500, True), (1040, False)])
def test_a_last_wave_is_waste_only_if_it_takes_time(trace, uneven_us, is_found):
    trace.out.gpu()
    program = Program(trace)
    for _ in program.steps(10):
        program.run(GEMM, time=1000, blocks=216)
        program.run(GEMM, time=uneven_us, blocks=224)
    assert ("quantisation" in ids(program.diagnose())) == is_found


def test_a_lone_overrun_is_not_at_stake_where_there_is_no_loop(trace):
    trace.out.gpu()
    at = 10
    for number, time in enumerate([100, 100, 5000, 100, 100]):
        trace.kernel(number * 20, at, at + time, "small", shape=Shape(4))
        for other in range(number):
            trace.kernel(number * 20 + 1 + other, at + time, at + time + 5, f"other{number}{other}", shape=Shape(108))
            time += 5
        at += time
    diagnosis = trace.diagnose()
    assert diagnosis.steps is None
    assert finding(diagnosis, "small-grid").cost_ns < 500_000


def test_a_job_that_is_short_of_cpus_is_not_projected_to_a_larger_one(corpus):
    options = corpus.result("launcher-preempted-on-one-core").decision.options
    assert [own.speedup for own in options if own.kind in ("batch", "gpus")] == [None]


def test_a_ceiling_of_the_plan_is_not_called_its_gain(corpus):
    diagnosis = corpus.result("validation-loop-starves")
    assert "gains at most 7.7" in diagnosis.decision.summary
    assert "if it is a `DataLoader`" in diagnosis.findings[0].actions[0]


def test_a_decode_step_is_told_to_leave_the_causal_mask_off(corpus):
    (action,) = finding(corpus.result("torch-kv-decode-eager-a10g"), "unfused-attention").actions
    assert "only for the prefill" in action


def test_a_graph_s_gain_is_not_counted_on_while_the_sequence_grows(corpus):
    assert "launch-overhead" not in corpus.result("serving-llama-decode-slow-h100").decision.after_fixes


def test_an_engine_s_operator_is_not_told_to_wrap_a_module(corpus):
    found = finding(corpus.result("serving-sglang-qwen3moe-bs16-gb300"), "fusable-chain")
    assert "torch.compile" not in " ".join(found.actions)


def test_a_library_cannot_pass_the_peak_that_the_fma_pipe_shows(corpus):
    """The pipe is 48% busy."""
    assert finding(corpus.result("rtx3080_matmul_100"), "hand-written-matmul").speedup.high < 1 / 0.48


def test_collectives_that_hold_few_sms_are_not_capped(corpus):
    """16 of 132 SMs do not make kernels take 1.7 times as long."""
    found = finding(corpus.result("parallel-kernels-slowed-beside-collectives"), "slowed-by-collectives")
    assert facts(found)["The collectives hold"] == "at most 12% of the SMs"


def test_a_rank_whose_steps_are_lost_is_not_averaged_in(corpus):
    assert [own.key for own in corpus.result("jacobi-nccl-4rank-lost-kernels-v100").devices] == ["gpu2"]


def test_a_step_begins_with_its_graph_whichever_node_starts_first(corpus):
    diagnosis = corpus.result("graph-pdl-overlap-gb200")
    assert {own.count for own in diagnosis.kernels} == {diagnosis.steps.count}


def test_a_loop_keeps_its_last_step_before_another_begins(corpus):
    segments = corpus.result("cuda-jacobi-2gpu-staged-v100").segments
    assert [own.step_count for own in segments if own.device == "gpu0" and own.step_count] == [998, 998]


def test_samples_with_no_backtrace_count_for_the_lines_that_the_others_show(corpus):
    diagnosis = corpus.result("life-ints-a100")
    found = finding(diagnosis, "blocking-sync")
    assert diagnosis.lines[0].idle_ns == pytest.approx(found.places[0].share * found.cost_ns, rel=0.05)


def test_memory_of_no_known_origin_has_its_row(corpus):
    memory = corpus.result("torch-lm-memory-records-t4").devices[0].memory
    assert (memory.holders[0].operator, memory.holders[0].place) == (None, None)
    assert memory.holders[0].size_bytes > 0.9 * memory.peak_reserved_bytes


def test_collectives_leave_room_on_the_path_for_the_compute_that_cannot_hide_them(corpus):
    """They take 60 ms of a predicted step of 82 ms."""
    path = corpus.result("parallel-hta-memory-v100").plan[-1].next_path
    assert path["communication"] < 0.8 and path["compute"] > 0.2


def test_an_old_export_s_volta_is_known_by_its_name(corpus):
    diagnosis = corpus.result("cuda-jacobi-2gpu-staged-v100")
    assert not any("gpu-metrics" in (own.capture_flag or "") for own in diagnosis.checks)


def test_collectives_between_machines_do_not_follow_another_gpu_s_link(corpus):
    options = corpus.result("node-clocks-3s-apart").decision.options
    assert next(own for own in options if own.label == "B200").speedup.expected == pytest.approx(1.53, abs=0.04)


def test_host_code_of_threads_that_launch_side_by_side_is_shown_for_both(corpus):
    found = finding(corpus.result("moe-llm-expert-offload-4090"), "host-code")
    assert facts(found)["Meanwhile the thread that launched first is in"].startswith("\u201cwait_experts\u201d")
    assert found.confidence == "inferred"


def test_attention_is_placed_where_its_own_launches_are(corpus):
    """The backward pass launches the same kernels with the same grids."""
    found = finding(corpus.result("torch-lm-small-train-62k-kernels-a100"), "unfused-attention")
    assert found.places[0].place.function == "computing softmax"
    assert "backward" not in [own.place.function for own in found.places]


def test_the_gaps_shown_for_a_graph_are_those_that_it_would_remove(corpus):
    """The gap between two steps, from a readback to an upload, is 104 us."""
    found = finding(corpus.result("serving-decode-falls-out-of-graphs"), "launch-overhead")
    assert 0 < found.instances[0].duration_ns < 60_000


def test_slow_steps_whose_rhythm_slips_are_all_counted(corpus):
    diagnosis = corpus.result("torchcodec-nvdec-only-a100")
    assert diagnosis.steps.slow[0].count in range(154, 170)  # 154 take over 4 ms, and 110 keep the beat
    assert "partial_decoder_calls" in codes(diagnosis)


def test_a_ceiling_is_not_below_what_its_gaps_take(corpus):
    found = finding(corpus.result("graph-pdl-overlap-gb200"), "launch-overhead")
    assert found.speedup.high == pytest.approx(1 / (1 - found.share), abs=0.001)


def test_a_larger_batch_says_that_it_counts_on_tensor_cores(corpus):
    diagnosis = corpus.result("torch-resnet101-batch1-titanrtx")
    assert "tensor cores" in finding(diagnosis, "small-batch").assumption
    assert not any(own.capture_flag == "--sample=process-tree" for own in diagnosis.checks)  # the system refused it


def test_a_host_bound_job_needs_no_peaks_to_rule_out_a_faster_gpu(corpus):
    assert "next to nothing" in corpus.result("kineto-resnet50-workers0-v100").decision.summary


def test_ranks_with_the_same_steps_have_whole_counts_a_step(corpus):
    (axis,) = (diagnosis := corpus.result("node-clocks-3s-apart")).parallelism
    assert axis.per_step_ns == pytest.approx(axis.total_ns / diagnosis.steps.count, abs=1)


def test_no_range_is_blamed_for_time_whose_records_are_missing(corpus):
    diagnosis = corpus.result("parallel-hta-recsys-128")
    assert diagnosis.nvtx_ranges and not any(own.idle_ns for own in diagnosis.nvtx_ranges)
    assert not any(own.nvtx_path for own in finding(diagnosis, "unexplained-time").instances)


def test_a_gap_that_holds_a_sync_is_no_example_for_a_graph(corpus):
    """Every tenth step, the program synchronises and pauses for over 100 us."""
    found = finding(corpus.result("triton-mlp-sync-each-call-h100"), "launch-overhead")
    assert 0 < found.instances[0].duration_ns < 100_000
