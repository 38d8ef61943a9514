"""PyTorch profiler traces. Times are microseconds, as in `builders`."""

import gzip
import json
from dataclasses import replace

import pytest

from builders import Builder, codes, facts, finding, ns
from nsys_diagnose import InputError, OptionError, compare, diagnose
from nsys_diagnose.model.operators import Signature
from nsys_diagnose.readers.kineto import stream
from nsys_diagnose.readers.kineto.operators import parse_signature
from running import batch_here
from sample_traces.simulator.counters import write_counters
from sample_traces.simulator.kineto import event, kineto_document, write_kineto
from sample_traces.simulator.program import simulate
from sample_traces.simulator.recording import D2H, PAGEABLE, PID
from sample_traces.simulator.scenarios import SAMPLES
from sample_traces.simulator.workload import MS, Workload
from test_cli import refused

SMALL = Workload(steps=8, layers=1, osrt=False)


def save(document, path):
    path.write_text(json.dumps(document))
    return path


@pytest.fixture
def document():
    return kineto_document(simulate(SMALL).recording)


def with_events(builder, *events):
    document = kineto_document(builder.out)
    document["traceEvents"] += events
    return save(document, builder.path.with_suffix(".json"))


def host(category, name, start, end, **args):
    return event(category, name, ns(start), ns(end), **args)


@pytest.mark.parametrize(
    "workload",
    [
        *(SAMPLES[name] for name in ("data-stall", "sync-every-step", "pageable-h2d")),
        Workload(prefetch=True, batch_bytes=90_000_000),
        Workload(graph=True, alloc_ns=MS),
    ],
    ids=["data stall", "sync", "pageable", "two streams", "graph"],
)
def test_both_formats_give_the_same_diagnosis(workload, tmp_path):
    out = simulate(replace(workload, osrt=False, steps=8, layers=2)).recording
    nsys, torch = diagnose(out.write(tmp_path / "t.sqlite")), diagnose(write_kineto(out, tmp_path / "t.json"))

    assert [device.ledger_ns for device in torch.devices] == [device.ledger_ns for device in nsys.devices]
    assert (torch.steps.count, torch.steps.mean_ns) == (nsys.steps.count, nsys.steps.mean_ns)
    assert [(f.id, f.cost_ns, f.speedup) for f in torch.findings] == [
        (f.id, f.cost_ns, f.speedup) for f in nsys.findings
    ]
    assert [(row.name, row.flops) for row in torch.operators] == [(row.name, row.flops) for row in nsys.operators]
    assert torch.transfers == nsys.transfers


def test_the_layout_and_the_cuts_between_blocks_change_nothing(document, tmp_path, monkeypatch):
    document["traceEvents"] = sorted(document["traceEvents"], key=lambda item: item["ts"])[:60]
    document["traceEvents"][5]["args"]["nested"] = [{"a": '}, {"'}] * 40
    whole = diagnose(save(document, tmp_path / "whole.json"))
    monkeypatch.setattr(stream, "MAX_PENDING_BLOCKS", 20)
    forms = [({}, 700), ({"indent": 2}, 700), ({"sort_keys": True}, 5000), ({"separators": (",", ":")}, 700)]
    for form, block_chars in forms:
        (tmp_path / "t.json").write_text(json.dumps(document | {"after": [{"a": 1}] * 100}, **form), encoding="utf-16")
        monkeypatch.setattr(stream, "BLOCK_CHARS", block_chars)
        assert diagnose(tmp_path / "t.json").devices == whole.devices != (), form


def test_one_file_for_each_rank_is_one_job(tmp_path):
    out = simulate(replace(SMALL, steps=14, ranks=2, straggler=1, straggler_load_ns=9 * MS)).recording
    pids = sorted({row["globalPid"] >> 24 & 0xFFFFFF for row in out.rows["CUPTI_ACTIVITY_KIND_KERNEL"]})
    job = diagnose(*(write_kineto(out, tmp_path / f"{pid}.json", pid, rank) for rank, pid in enumerate(pids)))
    assert [device.key for device in job.devices] == ["rank0", "rank1"]
    assert job.ranks.straggler.device == "rank1"


def test_it_works_in_compare_in_batch_and_beside_an_ncu_file(command, tmp_path):
    (folder := tmp_path / "in").mkdir()
    slow = write_kineto(simulate(replace(SMALL, load_ns=20 * MS)).recording, folder / "slow.pt.trace.json")
    fast = folder / "fast.json.gz"
    fast.write_bytes(gzip.compress(json.dumps(kineto_document(simulate(SMALL).recording)).encode()))
    (folder / "config.json").write_text('{"rate": 0.1}')
    counters = write_counters(SMALL, folder / "slow.ncu.csv")

    assert compare(slow, fast).speedup.expected > 2
    assert diagnose(slow, counters).counter_coverage.share == pytest.approx(1)
    assert not batch_here(folder, output=tmp_path / "out").failures
    assert sorted(path.name[:4] for path in (tmp_path / "out" / "reports").glob("*.html")) == ["fast", "slow"]
    refused(command(fast, "-o", slow), "holds a profile")


def test_python_lines_and_modules_name_the_code_in_gaps_and_at_syncs(tmp_path):
    b, events = Builder(tmp_path), []
    for at in range(0, 200_000, 10_000):
        for launch in range(0, 3000, 100):
            b.kernel(at + launch, at + launch + 10, at + launch + 50)
        b.kernel(at + 6000, at + 6010, at + 7000, "long")
        b.copy(D2H, 4, (at + 6020, at + 7010), (at + 7001, at + 7003), PAGEABLE)
        events += [
            host("python_function", "/home/PRIVATE/train.py(5): step", at - 1, at + 9990),
            host("python_function", "nn.Module: Router_0", at + 2950, at + 5990),
            host("python_function", "model/router.py(40): pick", at + 2960, at + 5980),
            host("python_function", "numpy/core/fromnumeric.py(9): sort", at + 2970, at + 5970),
            host("python_function", "<built-in method item of Tensor object at 0x7f00>", at + 6015, at + 7015),
        ]
    diagnosis = diagnose(with_events(b, *events))
    code, sync = finding(diagnosis, "host-code"), finding(diagnosis, "blocking-sync")

    assert (code.frames[0].function, code.frames[0].place) == ("pick", "model/router.py:40")
    assert "nn.Module: Router_0" in facts(code)["Ranges"]
    assert [(frame.place, frame.source) for frame in sync.frames] == [("train.py:5", "Python stacks")]
    assert "profiler_slows_host" in codes(diagnosis)
    assert "with_stack" not in diagnosis.capture.command and "torch.profiler.profile(" in diagnosis.capture.command
    compile(diagnosis.capture.command, "advice", "exec")
    assert not any("nsys" in note.value or "--" in note.value for note in diagnosis.capture.notes)


def test_shapes_types_and_scalars():
    texts = [
        [[2, 3], [[4], [5]], [], []],
        ["c10::BFloat16", "TensorList", "ScalarList", "Scalar"],
        ["", "", "[2, 1]", "True"],
    ]
    assert parse_signature("op", *(json.dumps(text).encode() for text in texts)) == Signature(
        "op", ((2, 3), (4,), (5,), (), ()), ("bf16", None, None, None, None), (None, None, None, (2, 1), (1,))
    )


@pytest.mark.parametrize("on_kernel", [True, False])
def test_a_collective_has_its_size_and_queueing_it_is_dispatch(tmp_path, on_kernel):
    b = Builder(tmp_path)
    b.kernel(0, 10, 20)
    b.kernel(100, 110, 400, "ncclDevKernel_AllGather_RING_LL")
    b.kernel(120, 400, 410)
    document = kineto_document(b.out)
    if on_kernel:
        document["traceEvents"][-2]["args"] |= {"In msg nelems": 500, "Out msg nelems": 4000, "dtype": "BFloat16"}
    shapes = {} if on_kernel else {"Input Dims": [[50, 10]], "Input type": ["c10::BFloat16"]}
    document["traceEvents"].append(host("user_annotation", "nccl:all_gather", 30, 108, **shapes))
    diagnosis = diagnose(save(document, tmp_path / "t.json"), window="full")
    assert [row.mean_size_bytes for row in diagnosis.communication] == [1000]
    assert diagnosis.devices[0].ledger_ns["communication"] == 290_000


def test_names_of_users_hosts_and_jobs_stay_out(document, tmp_path):
    document |= {"traceName": "/home/PRIVATE/t", "host_name": "PRIVATE", "distributedInfo": {"job": "PRIVATE"}}
    document["traceEvents"].append({"ph": "M", "name": "process_name", "pid": PID, "args": {"name": "PRIVATE"}})
    diagnosis = diagnose(save(document, tmp_path / "PRIVATE_4200.1767189312000000000.pt.trace.json"))
    assert diagnosis.inputs[0].name == "worker_4200.1767189312000000000.pt.trace.json"
    assert "PRIVATE" not in diagnosis.to_json() + diagnosis.to_markdown()


def test_events_without_a_time_are_counted(document, tmp_path):
    next(item for item in document["traceEvents"] if item["cat"] == "kernel")["ts"] = 0
    warnings = diagnose(save(document, tmp_path / "t.json")).warnings
    assert "1 row of the kernel events had unusable" in " ".join(warning.message for warning in warnings)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[: len(text) // 2], "is cut short"),
        (lambda text: text.replace('"traceEvents":', '"traceEvents"', 1), "is damaged"),
        (lambda text: f"// run 7\n{text}", "other text before"),
        (lambda text: text.replace('"cudaLaunch', '"hipLaunch'), "ROCm"),
        (lambda text: text.replace("cuda_runtime", "xpu_runtime"), "XPU"),
        (lambda text: text.replace(f'"pid": {PID}', '"pid": 1', 5), "merges the traces of 2 processes"),
        (lambda _: '{"traceEvents": [{"ph": "X", "cat": "v8", "ts": 1, "dur": 1}]}', "of another program"),
        (lambda _: '[{"ph": "X", "ts": 1, "dur": 1}]', "of another program"),
        (lambda _: '{"rate": 0.1}', "no traceEvents"),
        (lambda _: '{"capture": {}, "schema_version": 1}', "a saved result of nsys-diagnose"),
    ],
)
def test_refusals_name_the_cause_in_one_line(document, tmp_path, change, cause):
    (path := tmp_path / "t.json").write_text(change(json.dumps(document)))
    with pytest.raises(InputError, match=rf"\A.*{cause}.*;.*\Z"):
        diagnose(path)


def test_long_waits_inside_a_graph_that_was_launched_ahead_promise_no_gain(tmp_path):
    b = Builder(tmp_path)
    place = b.out.place(b.call("cudaGraphLaunch", 0, 20))
    for start in (30, 20_000, 40_000):
        b.out.kernel("work", ns(start), ns(start + 5000), place)
    diagnosis = diagnose(with_events(b), window="full")
    found = diagnosis.findings[0]
    assert (found.title, found.speedup) == ("Check for CUDA graph kernels missing from the trace", None)
    assert diagnosis.verdict.bottleneck == "inconclusive" and "for 67% of the time" in diagnosis.verdict.summary
    assert {segment.bottleneck for segment in diagnosis.segments} == {"inconclusive"}
    assert "Incomplete graphs" in [note.label for note in diagnosis.capture.notes]
    with pytest.raises(OptionError, match="probably missing"):
        diagnose(with_events(b), window="full", what_if=["graph"])


@pytest.mark.parametrize(("loads", "cause"), [(True, "initialization"), (False, "host_code")])
def test_an_operators_first_call_is_initialisation_if_it_loads_its_kernel(tmp_path, loads, cause):
    b = Builder(tmp_path)
    b.kernel(0, 10, 20, "first")
    b.kernel(5000, 5010, 5020, "second")
    load = [host("overhead", "Lazy Function Loading", 4800, 4900)] if loads else []
    diagnosis = diagnose(with_events(b, host("cpu_op", "aten::mm", 20, 5008), *load), window="full")
    assert diagnosis.devices[0].ledger_ns[cause] == pytest.approx(4_980_000, abs=10_000)


def test_work_that_was_launched_before_the_capture_is_not_the_workload(tmp_path):
    b = Builder(tmp_path)
    for number, start in enumerate(range(0, 1000, 100)):
        b.kernel(None if number < 3 else start - 20, start, start + 90, f"step_{'abcdefghij'[number]}")
    diagnosis = diagnose(with_events(b))
    assert sum(kernel.count for kernel in diagnosis.kernels) == 7
    assert [segment.kind for segment in diagnosis.segments] == ["left_over", "pass"]


def test_a_shim_is_not_the_hottest_code(tmp_path):
    b = Builder(tmp_path)
    b.kernel(0, 10, 20)
    b.kernel(5000, 5010, 5020)
    caller = host("python_function", "model.py(7): route", 6, 4990)
    shim = host("python_function", "lib/parameter.py(90): __torch_function__", 7, 4980)
    frame = finding(diagnose(with_events(b, caller, shim), window="full"), "host-code").frames[0]
    assert (frame.function, frame.source) == ("route", "Python stacks")


def test_a_trace_of_the_cpu_alone_does_not_say_that_the_gpu_was_unused(tmp_path):
    document = {"schemaVersion": 1, "traceEvents": [host("cpu_op", "aten::mm", 0, 10)]}
    diagnosis = diagnose(save(document, tmp_path / "t.json"))
    assert diagnosis.verdict.bottleneck == "no_gpu_activity" and "either not traced" in diagnosis.verdict.summary
    check = next(check for check in diagnosis.checks if check.id == "launch-overhead")
    assert check.capture_flag is None and "ProfilerActivity.CUDA" in check.reason


def test_an_option_of_another_profiler_comes_with_its_name(tmp_path):
    out = simulate(replace(SMALL, load_ns=20 * MS)).recording
    flagged = [check for check in diagnose(write_kineto(out, tmp_path / "t.json")).checks if check.capture_flag]
    assert flagged and all("Nsight Systems" in check.reason for check in flagged)


def test_a_kernel_with_a_lambda_meets_its_counters(tmp_path):
    traced = "void at::native::k<4, at::native::run<float>(at::Iter&, float const&)::{lambda(int)#1}>(int, float)"
    profiled = "void k<4, void run<float>(Iter &, const T1 &)::[lambda(int) (instance 1)]>(int, T2)"
    b = Builder(tmp_path)
    b.kernel(0, 10, 110, traced)
    (counters := tmp_path / "t.csv").write_text(
        '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n'
        f'"0","{profiled}","gpu__time_duration.sum","us","100"\n'
    )
    assert diagnose(with_events(b), counters).counter_coverage.share == 1
