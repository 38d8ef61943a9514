"""Figures that a reader sees side by side agree, or say why they differ."""

from dataclasses import replace

import pytest

from builders import facts, finding, ns
from nsys_diagnose import Speedup, compare
from nsys_diagnose.report import finding_words, plan_words
from programs import GEMM, POINTWISE, Program
from sample_traces.simulator.device_faults import MIGRATE_OUT
from sample_traces.simulator.recording import PID, global_tid
from sample_traces.simulator.workload import MS, Workload
from test_compute_recipes import SGEMM, pointwise, run
from test_plain_words import views, with_new_figures
from test_segments import calls

X = "\N{MULTIPLICATION SIGN}"


def ceiling(most):
    return Speedup(expected=most, low=1.0, high=most, method="ceiling")


def with_plan(diagnosis, last):
    """A step of 3 ms. The first fix gives 1.5, and the second adds 2."""
    first, alone = diagnosis.findings[0], Speedup(expected=1.5, low=1.2, high=2.0, method="replay")
    plan = (
        replace(diagnosis.plan[0], finding="a", added=1.5, speedup=alone, step_ns=2_000_000),
        replace(diagnosis.plan[0], finding="b", added=2.0, speedup=last, step_ns=round(3e6 / last.expected)),
    )
    return with_new_figures(diagnosis, findings=tuple(replace(first, id=key, speedup=alone) for key in "ab"), plan=plan)


@pytest.mark.parametrize(
    ("last", "so_far", "step_time"),
    [
        (ceiling(6.0), f"roughly 3.0{X} (at most 6.0{X})", "roughly 1 ms"),
        (ceiling(3.0), f"at most 3.0{X}", "at least 1 ms"),
        (Speedup(expected=3.0, low=2.5, high=4.0, method="replay"), f"3.0{X} (2.5 to 4.0{X})", "1 ms"),
    ],
)
def test_a_row_of_the_plan_is_the_product_of_what_its_fixes_add(stalled, last, so_far, step_time):
    diagnosis = with_plan(stalled, last)
    row = plan_words.rows(diagnosis)[1]

    assert (row.added.removeprefix("roughly "), row.so_far, row.step_time) == (f"2.0{X}", so_far, step_time)
    assert ("top of its range" in plan_words.note(diagnosis)) == ("at most" in so_far)
    assert ("the likely gain" in plan_words.note(diagnosis)) == ("roughly" in so_far)
    assert all(so_far in text and row.added in text for text in views(diagnosis).values())


def test_the_cards_skip_no_number(stalled):
    first = stalled.findings[0]
    unpriced = replace(first, id="unpriced", cause="host_code", speedup=None, worth_fixing=False)
    findings = (first, unpriced, replace(first, id="last"), replace(unpriced, id="below"))
    assert finding_words.first_findings(replace(stalled, findings=findings)) == list(findings[:3])


def test_a_cold_capture_is_first_of_all_to_be_repeated(trace):
    program = Program(trace)
    program.load_weights(10)
    program.run(POINTWISE, GEMM)
    program.call("cuModuleLoadData", 500)
    program.forward(layers=30, time=2)
    program.read_back()
    first, second = program.diagnose().findings[:2]

    assert first.title == "Capture again, once the program is warm"
    assert second.share > first.share


@pytest.mark.parametrize(("gain", "text"), [(1.012, "1.01"), (1.016, "under 1.02"), (1.021, "1.02")])
def test_a_dismissed_gain_is_not_rounded_up_to_one_that_is_advised(gain, text):
    assert finding_words.gain(Speedup(expected=gain, low=1.0, high=1.1, method="replay")) == text + X


def test_a_finding_on_kernels_ties_their_time_to_its_cost(trace):
    diagnosis = run(trace, [(SGEMM, 20_000), (pointwise("AddFunctor"), 5)])
    found = finding(diagnosis, "no-tensor-cores")
    at_stake = finding_words.cost(diagnosis, found).removeprefix("at stake: ")

    assert not found.seen.startswith(at_stake)
    assert f"a step ({at_stake}): the part of these kernels' time" in facts(found)["At stake"]
    assert finding_words.KERNEL_COSTS in compare(diagnosis, diagnosis).to_markdown()
    assert "attention" not in repr(finding(diagnosis, "mixed-precision"))


def test_faults_inside_a_kernel_lead_to_that_kernel(trace):
    trace.kernel(0, 10, 1010, "faults")
    trace.kernel(6, 1010, 4010, "longer")
    trace.out.add("CUDA_UM_GPU_PAGE_FAULT_EVENTS", start=ns(100), end=ns(700), globalPid=global_tid(PID, 0), deviceId=0)
    diagnosis = trace.diagnose()
    found = finding(diagnosis, "unified-memory")

    assert [(instance.operation, instance.duration_ns) for instance in found.instances] == [("faults", 1_000_000)]
    assert found.seen.endswith(
        "100% of that lies inside kernels, which may compute meanwhile, and is listed under compute."
    )
    assert (
        finding_words.cost(diagnosis, found)
        == "unified memory: 15% of the window, counting 15% listed under other causes"
    )


def test_time_after_the_last_launch_is_not_between_launches(trace):
    trace.kernel(0, 10, 1010)
    for start in range(3000, 20_000, 2000):
        trace.out.copy(MIGRATE_OUT, 4096, 0, ns(start), ns(start + 10), trace.out.place(0))
    found = finding(trace.diagnose(), "host-code")

    assert found.title == "Speed up the host's reading of managed memory"
    assert "cudaMemPrefetchAsync" in found.actions[0]


def test_a_late_rank_s_figures_say_whose_they_are(simulated):
    diagnosis = simulated(Workload(ranks=2, straggler=1, straggler_load_ns=20 * MS))
    stall, waiting = finding(diagnosis, "data-stall"), finding(diagnosis, "communication")

    assert "a step on the average GPU" in stall.seen
    assert facts(stall)["Most affected GPU"].startswith(diagnosis.devices[1].key)
    assert waiting.gain_counted_under == "data-stall"
    for text in (diagnosis.to_html(), diagnosis.to_markdown()):
        assert "counted under fix 1" in text.lower()
        assert "cannot tell what fixing" not in text


@pytest.mark.parametrize(("idle", "why"), [((40, 40), None), ((0, 40), "one_gpu"), ((0, 20), "saturated_loader")])
def test_a_loader_runs_flat_out_only_if_no_gpu_s_idle_time_explains_the_path(stalled, idle, why):
    """Data stall is 40% of the path."""
    devices = [
        replace(stalled.devices[0], window_ns=100, ledger_ns={"data_stall": time, "compute": 100 - time})
        for time in idle
    ]
    path = replace(stalled.critical_path, length_ns=100, cause_ns={"data_stall": 40, "compute": 60})
    diagnosis = with_new_figures(stalled, devices=tuple(devices), critical_path=path)

    assert diagnosis.critical_path.excess_stall == why
    assert [("flat out" in text) for text in (diagnosis.to_html(), diagnosis.to_markdown())] == [idle == (0, 20)] * 2


@pytest.mark.parametrize(("count", "said"), [(3, "only 1 timed step"), (4, "only 2 timed steps"), (5, None)])
def test_a_gain_from_a_step_or_two_says_so(trace, count, said):
    program = Program(trace)
    calls(program, count)
    for text in views(program.diagnose()).values():
        assert (said in text) if said else ("gains rest on" not in text)


def test_a_phase_of_two_loops_is_not_called_one(trace):
    program = Program(trace)
    for _ in range(2):
        calls(program, 40)
        program.wait(23_000)
    for _ in range(30):
        program.run("pack", "sort", "scan")
        program.sync()
    assert (
        program.diagnose().phases[0].name == "main loop and 1 other loop of the same work (2 kernels or graphs a step)"
    )
