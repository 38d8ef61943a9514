"""A check is clear only if the records that could have failed it are there."""

import sqlite3
from contextlib import closing

import pytest

from builders import add_table
from nsys_diagnose import diagnose
from programs import GEMM, NORM, Program
from sample_traces.simulator.kineto import write_kineto
from sample_traces.simulator.program import simulate
from sample_traces.simulator.recording import PID, global_tid
from sample_traces.simulator.workload import Workload
from test_compute_recipes import pointwise, run

HOST_RECORDS = {"gil-contention", "garbage-collection", "cpu-contention"}


def with_status(diagnosis, status):
    return {check.id for check in diagnosis.checks if check.status == status}


def test_a_busy_gpu_clears_nothing_that_was_not_recorded(trace):
    diagnosis = run(trace, [GEMM, pointwise("Add")])
    unrecorded = {*HOST_RECORDS, "shared-gpu", "clock-throttling", "profiler-overhead", "memory-bound-decode"}

    assert diagnosis.verdict.bottleneck == "gpu_bound"
    assert unrecorded <= with_status(diagnosis, "not_checkable")
    assert {"launch-overhead", "blocking-sync", "allocation", "data-stall"} <= with_status(diagnosis, "clear")
    # With no sign of them, they are not worth the next capture's overhead.
    assert not any(flag in diagnosis.capture.command for flag in ("python-gil", "gpuctxsw", "gpu-metrics"))


def test_real_ranks_with_no_host_records(corpus):
    assert with_status(corpus.result("torch-vit-ddp-h100"), "not_checkable") >= HOST_RECORDS


@pytest.mark.parametrize(("program", "status"), [("jacobi", "clear"), ("python3", "not_checkable")])
def test_python_s_checks_are_clear_only_for_another_program(trace, program, status):
    trace.kernel(0, 10, 100)
    name_id = trace.out.intern(program)
    add_table(trace.write(), "ThreadNames", "nameId globalTid", [(name_id, global_tid(PID, PID))])
    assert {"gil-contention", "garbage-collection"} <= with_status(diagnose(trace.path), status)


def test_the_name_of_its_thread_tells_pytorch_where_no_kernel_does(trace):
    trace.kernel(0, 10, 100)
    name_id = trace.out.intern("pt_main_thread")
    add_table(trace.write(), "ThreadNames", "nameId globalTid", [(name_id, global_tid(PID, PID))])
    assert diagnose(trace.path).program.framework.value == "PyTorch"


def test_whole_graphs_hide_what_can_be_inside_them(simulated):
    hidden = {"launch-overhead", "device-wait", "device-memory", "communication", "d2h-transfer", "no-tensor-cores"}
    assert not hidden & with_status(simulated(Workload(graph=True, graph_nodes=False)), "clear")
    assert {"device-memory", "communication"} <= with_status(simulated(Workload(graph=True)), "clear")


def test_lost_records_clear_nothing(trace):
    p = Program(trace)
    for _ in p.steps(20):
        p.run(GEMM, NORM)
        p.call("cudaLaunchKernel", 5)
        p.read_back()
    assert with_status(p.diagnose(), "clear") == set()


def test_without_calls_no_cause_of_idle_time_is_clear(tmp_path):
    path = simulate(Workload(kernel_ns=5000)).recording.write(tmp_path / "t.sqlite")
    with closing(sqlite3.connect(path)) as database:
        database.execute("DROP TABLE CUPTI_ACTIVITY_KIND_RUNTIME")
    idle = {"data-stall", "launch-overhead", "blocking-sync", "communication", "unified-memory", "staged-communication"}
    assert not idle & with_status(diagnose(path), "clear")


def test_one_rank_cannot_show_an_imbalance(trace):
    assert "load-imbalance" in with_status(run(trace, [GEMM, "ncclDevKernel_AllReduce_Sum"]), "not_checkable")


def test_the_pytorch_profiler_records_no_page_faults(tmp_path):
    diagnosis = diagnose(write_kineto(simulate(Workload()).recording, tmp_path / "t.json"))
    assert {"unified-memory", *HOST_RECORDS} <= with_status(diagnosis, "not_checkable")


def test_names_that_hide_the_precision_leave_it_open(trace):
    assert "mixed-precision" in with_status(run(trace, ["my_gemm", pointwise("Add")]), "not_checkable")


@pytest.mark.parametrize(("graph_us", "status"), [(100, "clear"), (700, "not_checkable")])
def test_a_kernel_rule_says_how_much_it_could_check(trace, graph_us, status):
    p = Program(trace)
    for _ in p.steps(10):
        p.run(GEMM, time=900)
        p.graph(1, graph_us)
    check = next(check for check in p.diagnose(window="full").checks if check.id == "layout-conversion")
    assert (check.status, "90%" in check.reason) == (status, status == "clear")


def test_sampling_that_the_system_refused_is_not_asked_for_again(corpus):
    checks = {check.id: check for check in corpus.result("torch-vit-ddp-h100").checks}
    assert checks["cpu-contention"].capture_flag is None
    assert "nsys status --environment" in checks["cpu-contention"].reason
