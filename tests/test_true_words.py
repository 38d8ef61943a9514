"""Small traces on which a report could say something that the tables contradict."""

from collections import Counter
from contextlib import nullcontext

import pytest

from builders import Builder, codes, facts, finding, ns, numbers
from nsys_diagnose import diagnose
from programs import GEMM, Program, kinds
from sample_traces.simulator.kineto import kineto_document
from sample_traces.simulator.recording import D2D, H2D, MEMSET, PAGEABLE, PID, global_tid
from test_kineto import host, save, with_events


def advice(found):
    return " ".join(found.actions)


def test_the_worst_instance_is_a_whole_stall(trace):
    """The sync returns 200 us late, and the host then takes 300 us to launch."""
    for at in range(0, 20_000, 2500):
        trace.kernel(at, at + 10, at + 2000)
        trace.sync(at + 10, at + 2200)
    worst = finding(trace.diagnose(), "blocking-sync").instances[0]
    assert (worst.start_ns, worst.duration_ns) == (ns(2000), pytest.approx(505_000, abs=5000))


def test_a_sort_s_passes_are_no_steps(trace):
    program = Program(trace)
    for _ in program.steps(8):
        program.run("cub::DeviceMergeSortBlockSortKernel<P>", time=300)
        program.run(*["cub::DeviceMergeSortPartitionKernel<P>", "cub::DeviceMergeSortMergeKernel<P>"] * 40)
    assert program.diagnose().steps.mean_ns == pytest.approx(program.step_ns, rel=0.01)


@pytest.mark.parametrize("name", ["jax-apax-compile-4070", "kineto-resnet50-workers4-v100"])
def test_the_row_of_the_analysed_loop_has_the_verdict_of_the_report(corpus, name):
    """Each loses over a tenth to one cause, and its kernels have more to give."""
    diagnosis = corpus.result(name)
    assert (
        [own.bottleneck for own in diagnosis.segments if own.judged] == [diagnosis.verdict.bottleneck] == ["gpu_bound"]
    )


def test_pages_that_migrate_long_after_a_loop_are_not_part_of_it(trace):
    program = Program(trace)
    for _ in program.steps(12):
        program.run("stencil", "residual", time=500)
    trace.copy(12, 4096, None, (90_000, 90_010))
    diagnosis = program.diagnose()
    assert kinds(diagnosis).endswith("loop teardown")
    assert diagnosis.segments[-2].end_ns == ns(program.gpu)


def test_a_memset_that_waits_for_pages_is_unified_memory(trace):
    trace.kernel(0, 10, 110)
    place = trace.out.place(trace.call("cudaMemsetAsync", 20, 25))
    trace.out.add(MEMSET, start=ns(110), end=ns(1110), **place, value=0, bytes=400_000, memKind=4)
    trace.out.add("CUDA_UM_GPU_PAGE_FAULT_EVENTS", start=ns(200), end=ns(900), globalPid=global_tid(PID, 0), deviceId=0)
    assert trace.ledger() == {"compute": 100, "unified_memory": 1000}


def test_waits_that_are_as_long_without_munmap_are_not_blamed_on_it(trace):
    for began in range(0, 100_000, 5000):
        trace.kernel(began, began + 3000, began + 4000)
    trace.os_call("munmap", 10, 65_000)
    assert "buffers" not in advice(finding(trace.diagnose(), "device-wait"))


def test_kernels_that_are_held_up_like_the_queue_are_pointed_out(trace):
    for number, began in enumerate(range(0, 100_000, 5000)):
        trace.kernel(began, began + 1500, began + (4600 if number % 10 == 5 else 1600))
    found = numbers(finding(trace.diagnose(), "device-wait"))
    assert (found["launch_count"], found["share"]) == (2, 0.75)


def test_host_time_in_containers_is_told_to_reuse_them(trace):
    trace.kernel(0, 10, 100)
    trace.kernel(40_000, 40_010, 40_100)
    stack = [("void std::_Destroy<float*>(float*, float*)", "/opt/solver"), ("Mesh<float>::clear()", "/opt/solver")]
    for number in range(30):
        trace.out.add("COMPOSITE_EVENTS", id=number, start=ns(1000 * number + 500), globalTid=global_tid(PID, PID))
        for depth, (symbol, module) in enumerate(stack):
            names = {"symbol": trace.out.intern(symbol), "module": trace.out.intern(module)}
            trace.out.add("SAMPLING_CALLCHAINS", id=number, stackDepth=depth, **names)
    found = finding(trace.diagnose(), "host-code")
    assert ("containers" in found.title, found.frames[0].function) == (True, "Mesh::clear")


def test_one_pageable_loop_among_two_is_told_to_pin_and_the_other_is_left_alone(trace):
    trace.out.gpu()
    for at in range(0, 150_000, 15_000):
        trace.copy(H2D, 10**8, (at, at + 12_000), (at + 10, at + 12_000), PAGEABLE)
        trace.kernel(at + 12_010, at + 12_020, at + 14_900, "first")
        trace.sync(at + 12_020, at + 14_905)
    for number, at in enumerate(range(900_000, 1_030_000, 10_000)):
        trace.copy(H2D, 10**8, (at - 20, at - 15), (at, at + 9990), stream=8 + number % 2)
        trace.kernel(at - 10, at + 9995, at + 12_000, "second", stream=8 + number % 2)
    found = finding(trace.diagnose(window="auto"), "h2d-transfer")
    assert "cudaMallocHost" in advice(found)
    assert facts(found)["Overlapped already"].startswith("loop 2")


def test_a_range_of_only_some_steps_says_so(trace):
    program = Program(trace)
    for number in program.steps(22):
        with program.range("marked") if number > 10 else nullcontext():
            program.forward()
        program.read_back()
    assert "`marked` (in 50% of the steps)" in program.diagnose().to_markdown()


@pytest.fixture
def cut_short(tmp_path):
    """On GPU 4: the end of a step, a stall, a batch, and half a step. Then GPU 0 is synchronised."""
    b = Builder(tmp_path)
    b.kernel(None, 0, 1000, "multi_tensor_apply_kernel<Adam>", device=4)
    place = b.out.place(b.call("cudaMemcpyAsync", 500_000, 510_000), device=4)
    b.out.copy(H2D, 10**8, PAGEABLE, ns(500_010), ns(510_000), place)
    for number in range(40):
        launch, start = 510_010 + 10 * number, 510_020 + 500 * number
        if number < 20:
            b.kernel(launch, start, start + 500, f"{GEMM}_{'abcdefghijklmnopqrst'[number]}_backward", device=4)
        else:
            b.call("cudaLaunchKernel", launch, launch + 5)
    b.call("cudaDeviceSynchronize", 519_000, 519_010)
    document = kineto_document(b.out)
    for item in document["traceEvents"]:
        item["tid"] = 1_458_766_272 if item["cat"] == "cuda_runtime" else item["tid"]
    return diagnose(save(document, tmp_path / "t.json"))


def test_a_sync_of_another_gpu_proves_nothing_of_this_one(cut_short):
    assert codes(cut_short) & {"cut_short", "lost_events", "clock_offset"} == {"cut_short"}


def test_a_stall_between_left_over_work_and_a_batch_may_be_a_loader_s(cut_short):
    assert "data loading" in cut_short.verdict.summary


def test_no_made_up_thread_id_is_shown(cut_short):
    assert cut_short.findings[0].instances[0].tid is None


def test_the_stacks_of_an_old_pytorch_profiler_give_lines(tmp_path):
    b, events = Builder(tmp_path), []
    library = "/env/site-packages/torch/nn/modules/conv.py(440): forward;/env/site-packages/timm/vit.py(7): forward"
    for at in range(0, 10_000, 1000):
        b.kernel(at + 5, at + 20, at + 1000)
        events.append(host("cpu_op", "aten::conv2d", at, at + 15, **{"Call stack": f"{library};run.py(46): main"}))
    (line,) = diagnose(with_events(b, *events)).lines
    assert (line.place.file, line.place.line) == ("run.py", 46)


def test_ddp_with_one_rank_shows_the_size_of_its_gradients(corpus):
    """ResNet-50 has 25.6 million parameters."""
    assert "Each step's gradients are 102 MB" in corpus.result("kineto-ddp-v100").to_markdown()


def test_a_kernel_that_starts_early_behind_a_collective_hides_none_of_it(trace):
    trace.kernel(0, 100, 200)
    trace.kernel(10, 200, 700, "ncclDevKernel_AllReduce(args)")
    trace.kernel(20, 202, 710, "rms_norm")
    trace.kernel(30, 300, 350, "beside", stream=8)
    diagnosis = trace.diagnose()
    assert trace.ledger() == {"compute": 160, "communication": 450}
    assert diagnosis.compute.total_ns == 160_000


def test_set_up_after_a_sync_uses_up_what_queued_work_would_have_hidden(trace):
    trace.kernel(0, 10, 2000)
    trace.sync(10, 2000)
    trace.call("cuLibraryLoadData", 2000, 10_000)
    for at in range(10_000, 11_000, 100):
        trace.kernel(at, at + 10, at + 20)
    assert "sync" not in trace.ledger()


def test_a_host_that_spins_for_deepep_is_not_the_limit(corpus):
    diagnosis = corpus.result("parallel-deepseek-v3-dualpipe-h800")
    path, times_ns = diagnosis.critical_path, Counter()
    for part in diagnosis.compute.parts:
        times_ns[part.pass_name] += part.total_ns
    assert path.cause_ns.get("host_code", 0) < 0.1 * path.length_ns
    assert times_ns["backward"] > 2 * times_ns["forward"]


def test_a_root_that_sends_to_each_rank_in_turn_is_not_told_to_send_less(corpus):
    diagnosis = corpus.result("openacc-mpi-4rank-v100")
    assert "3 blocking sends" in advice(finding(diagnosis, "communication"))
    assert "Capture" not in advice(finding(diagnosis, "launch-overhead"))


def test_mpi_s_own_syncs_are_not_the_program_s_to_remove(corpus):
    assert "MPI makes" in advice(finding(corpus.result("jacobi-mpi-4rank-v100"), "blocking-sync"))


def test_a_dominant_kernel_is_not_sped_up_past_its_roof(corpus):
    found = finding(corpus.result("measured-prefill-a100"), "dominant-kernel")
    assert found.speedup.high <= 1 / numbers(found)["roof_share"] < 1.25


def test_a_plan_that_needs_fp8_is_not_projected_to_a_gpu_without_it(corpus):
    options = corpus.result("nan-check-after-every-node").decision.options
    assert {own.label for own in options if own.after_plan} & {"A100", "B200"} == {"B200"}


def test_buffers_that_are_never_freed_are_not_to_be_reused(trace):
    for at in range(0, 200_000, 1000):
        trace.call("cudaMalloc", at, at + 900)
        trace.copy(H2D, 4096, (at + 910, at + 915), (at + 920, at + 930))
    diagnosis = trace.diagnose()
    assert "one large block" in advice(finding(diagnosis, "allocation"))
    assert "only the loading" in diagnosis.verdict.summary


def test_managed_memory_counts_towards_the_peak(corpus):
    """It allocates 20.57 GB, of which the card holds 11.5."""
    memory = corpus.result("torch-uvm-page-faults-2080ti").devices[0].memory
    assert memory.peak_reserved_bytes == pytest.approx(20.57e9, rel=0.001)


def test_where_every_nccl_kernel_has_one_name_the_ranges_tell_the_operations(corpus):
    operations = {own.kind: own.operations for own in corpus.result("kineto-recsys-shapes-a100").parallelism}
    assert (operations.keys(), operations["data"]) == ({"data", "embedding"}, ("all_reduce",))


def test_a_compiler_that_calls_the_driver_midway_is_still_compiling(trace):
    trace.kernel(0, 10, 100)
    trace.call("cuInit", 90_000, 90_005)
    trace.call("cuLinkCreate", 130_000, 130_050)
    trace.kernel(130_060, 130_070, 130_100, "compiled")
    assert "host_code" not in trace.ledger()


def test_device_copies_that_go_take_their_calls_with_them(trace):
    """The host sets the pace, with 10 us for each kernel and each copy."""
    for at in range(0, 4000, 20):
        trace.kernel(at, at + 8, at + 11)
        trace.copy(D2D, 2**20, (at + 10, at + 15), (at + 18, at + 21))
    assert finding(trace.diagnose(window="auto"), "device-memory").speedup.high == pytest.approx(2, rel=0.1)


def test_workers_that_start_between_two_loops_are_to_be_kept(corpus):
    assert "persistent_workers" in advice(finding(corpus.result("torch-mnist-dataloader-nonvtx-a100"), "data-stall"))


@pytest.mark.parametrize(("name", "differs"), [("rtx3080_matmul_100", True), ("gemm-pageable-a6000", False)])
def test_counters_of_another_build_are_told_by_their_registers(corpus, name, differs):
    assert ("ncu_other_build" in {own.code for own in corpus.result(name).warnings}) == differs


def test_no_larger_batch_is_offered_where_allocations_fail(corpus):
    assert "batch" not in {own.kind for own in corpus.result("allocator-retries").decision.options if own.speedup}


def test_a_torchrec_request_is_no_server_s(corpus):
    assert corpus.result("parallel-dlrm-8gpu").ledger_ns["waiting_for_requests"] == 0


def test_a_video_decoder_is_not_projected_to_another_gpu(corpus):
    diagnosis = corpus.result("torchcodec-nvdec-only-a100")
    assert not any(own.speedup for own in diagnosis.decision.options if own.kind == "gpu")
    assert "A faster GPU" not in [own.label for own in diagnosis.not_worth_doing]


def test_host_work_after_a_wait_for_requests_is_not_the_sync_s(corpus):
    assert "blocking-sync" not in {own.id for own in corpus.result("server-waits-for-requests").findings}


def test_a_stall_that_is_part_of_a_gap_gives_the_whole_gap_too(trace):
    trace.kernel(0, 10, 100)
    trace.call("cudaMalloc", 3000, 5000)
    trace.kernel(5090, 5100, 5200)
    diagnosis = trace.diagnose()
    worst = finding(diagnosis, "allocation").instances[0]
    assert (worst.duration_ns, worst.gap_ns) == (2_000_000, 5_000_000)


@pytest.mark.parametrize(
    ("record", "words"), [("Chunk Allocation", "record fewer events"), ("CUDA profiling initialization", "warm steps")]
)
def test_only_overhead_that_comes_once_is_avoided_by_a_later_start(trace, record, words):
    trace.kernel(0, 10, 100)
    trace.named("PROFILER_OVERHEAD", record, 200, 5000)
    trace.kernel(5090, 5100, 5200)
    assert words in finding(trace.diagnose(), "profiler-overhead").actions[0]


def test_pages_that_the_program_prefetches_away_are_not_said_to_be_touched(corpus):
    diagnosis = corpus.result("clue-clustering-2023-t4")
    *_, prefetches, touches = finding(diagnosis, "unified-memory").actions
    assert "own prefetches send 29 MB to the host" in prefetches
    assert "synchronise before it does" in touches
    assert finding(diagnosis, "blocking-sync").cost_ns == pytest.approx(9.6e6, rel=0.03)  # none is a prefetch's start
    assert [phase.step_count for phase in diagnosis.phases] == [10, 10]
    assert diagnosis.plan[1].speedup.expected < 1.85  # kernels, memsets and migrations take 55% of the time, in turn
    assert finding(diagnosis, "unified-memory").speedup.high < 1.22  # the second loop waits for its host anyway
    # Kernels and memsets that took no time would give 1.13: their page faults stay on any GPU.
    assert max(own.speedup.expected for own in diagnosis.decision.options if own.kind == "gpu") < 1.135
    memsets, path_ns = finding(diagnosis, "device-memory"), diagnosis.critical_path.cause_ns
    assert path_ns["device_memory"] < memsets.cost_ns < path_ns["unified_memory"]
    assert memsets.speedup.high <= 1 / (1 - memsets.share)  # their time in page faults stays


def test_a_higher_clock_does_not_raise_a_share_of_cycles(corpus):
    rungs = corpus.result("clock-drops-mid-run").utilisation.rungs
    assert [own.attainable for own in rungs if own.id == "tensor_active"] == [None]


def test_steps_that_overlap_on_the_gpu_are_not_said_to_do_more(corpus):
    assert "overlap it on the GPU" in corpus.result("torch-resnet101-batch64-titanrtx").steps.slowest.explanation


def test_a_model_that_is_compiled_without_inductor_is_not_told_to_compile(corpus):
    diagnosis = corpus.result("parallel-hta-memory-v100")
    for name in ("launch-overhead", "fusable-chain"):
        assert any("no kernel is Inductor's" in action for action in finding(diagnosis, name).actions)


def test_the_attention_operator_on_record_chooses_the_action(corpus):
    diagnosis = corpus.result("kineto-tutorial-transformer-a-h100")
    [action] = finding(diagnosis, "unfused-attention").actions
    assert "need_weights=False" in action
    assert all("too short" in own.next_step for own in diagnosis.operators if own.name == "aten::div_")


def test_a_split_product_s_sum_has_one_family_in_every_table(corpus):
    diagnosis = corpus.result("torch-densenet-single-pass-a4000")
    assert {own.family for own in diagnosis.kernels if "splitKreduce" in own.name} == {"matrix multiply"}
    assert sum(own.total_ns for own in diagnosis.compute.parts if own.family == "reduction") < 100_000


def test_a_rare_sync_is_counted_and_given_no_rate(corpus):
    found = finding(corpus.result("heat512-openacc-v100"), "blocking-sync")
    assert "holds the thread once in the window" in facts(found)["readback of 4 B (cudaMemcpyAsync)"]


def test_what_the_host_does_while_pages_move_is_not_their_cause(corpus):
    assert finding(corpus.result("clue-clustering-2023-t4"), "unified-memory").places == ()


def test_gradients_stay_in_32_bits_under_autocast(corpus):
    """The forward and backward passes take 31.8% of the window."""
    seen = finding(corpus.result("parallel-hta-memory-v100"), "mixed-precision").seen
    assert 29 <= int(seen.partition("%")[0]) <= 32


def test_a_command_in_the_summary_is_code_as_a_whole(corpus):
    """With a part of it in backticks, a shell would run that part."""
    text = corpus.result("tiled-matmul1024-rtx3060").to_markdown()
    assert "`ncu --set full --kernel-name-base mangled --kernel-id '::regex:7TailMul:1|2' -f -o prof APP ARGS`" in text


def test_a_collective_has_one_size_in_a_finding_and_in_the_table(corpus):
    diagnosis = corpus.result("parallel-nanogpt-adam-hook-h100")
    assert "only 192 B" in facts(finding(diagnosis, "communication"))["Probably waiting for another rank"]
    assert 192 in [own.size_bytes for own in diagnosis.message_sizes]


def test_a_kernel_that_widens_its_16_bits_is_held_to_the_fp32_peak(corpus):
    assert numbers(finding(corpus.result("torch-resnet101-batch64-titanrtx"), "no-tensor-cores"))["peak_ratio"] == 8


def test_a_repeated_block_begins_with_the_step_s_first_operator(corpus):
    tree = corpus.result("parallel-collectives-at-socket-speed").compute.tree
    counts = [own.count for own in tree if own.kind == "block"]
    assert len(counts) == 2
    assert counts[0] == counts[1]  # as many layers forward as backward


def test_a_pytorch_trace_gives_occupancy_where_the_limit_on_blocks_cannot_bind(corpus):
    kernels = corpus.result("parallel-hta-memory-v100").kernels
    assert {own.occupancy for own in kernels if own.name == "volta_sgemm_128x32_nt"} == {0.5}


@pytest.mark.parametrize(
    ("name", "percent"), [("torch-resnet101-batch64-titanrtx", 8.3), ("torch-densenet-single-pass-a4000", 5.5)]
)
def test_a_norm_that_can_be_folded_begins_no_chain(corpus, name, percent):
    seen = finding(corpus.result(name), "fusable-chain").seen
    assert float(seen.partition("%")[0]) == pytest.approx(percent, abs=0.3)


def test_a_long_stall_takes_no_sample_of_the_code_after_it(corpus):
    """That function runs for 0.82 ms in all, and the steps keep pace with the sampling."""
    lines = corpus.result("clue-clustering-2023-t4").lines
    assert sum(own.idle_ns for own in lines if "clear_internal_buffers" in own.place.function) < 820_000


def test_an_instance_is_a_launch_that_has_the_problem(corpus):
    """The ReLU at 11.024 ms follows a norm that can be folded, and shares its grid with one that does not."""
    found = finding(corpus.result("torch-densenet-single-pass-a4000"), "fusable-chain")
    assert "some launches of" in found.seen
    assert not found.instances  # the worst of those is not known
