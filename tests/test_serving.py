"""Language model servers: their steps' figures against a simulated server's own, and the advice."""

import statistics
from dataclasses import replace

import pytest

from nsys_diagnose import Job, diagnose
from nsys_diagnose.catalogue import engines
from programs import GEMM, Program
from sample_traces.simulator.server import MS, Server, simulate_server

ENGINES = ["vLLM", "SGLang", "TensorRT-LLM"]
SMALL = Server(
    weight_bytes=10**8, prompt_tokens=40, arrival_ns=MS, dispatch_ns=40_000, schedule_ns=10_000, sample_ns=5_000
)


def served(tmp_path, server, **options):
    run = simulate_server(server)
    return run, diagnose(run.recording.write(tmp_path / "server.sqlite"), **options)


def finding(diagnosis, name):
    return next(own for own in diagnosis.findings if own.id == name)


def shares(found, label):
    return next(own.shares for own in found.facts if own.label == label)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_figures_of_continuous_batching_are_the_servers_own(tmp_path, engine):
    run, diagnosis = served(tmp_path, Server(engine=engine))
    serving, timed = diagnosis.serving, run.steps[1:-1]

    assert diagnosis.program.engine.value == engine
    assert diagnosis.steps.count == len(timed)
    for row in (row for row in serving.kinds if any(step.kind == row.kind for step in timed)):
        true = [step for step in timed if step.kind == row.kind]
        assert row.count == len(true)
        assert row.step_ns == pytest.approx(statistics.mean(own.end_ns - own.start_ns for own in true), rel=0.02)
        assert row.tokens == pytest.approx(
            statistics.mean(own.prefill_tokens + own.decode_requests for own in true), abs=0.01
        )
    assert {row.kind for row in serving.kinds} == {step.kind for step in run.steps}
    true_rate = sum(own.decode_requests for own in timed) / sum(own.end_ns - own.start_ns for own in timed) * 1e9
    assert serving.output_tokens_per_s_per_gpu == pytest.approx(true_rate, rel=0.02)
    assert diagnosis.generation.request_count == sum(own.prefill_requests for own in run.steps)
    assert {point.tokens for point in serving.by_batch if point.kind == "decode"} == {
        own.decode_requests for own in timed if own.kind == "decode"
    }
    decode_ns = statistics.mean(own.end_ns - own.start_ns for own in timed if own.kind == "decode")
    stolen_ns = sum(
        own.end_ns - own.start_ns - (0 if own.stalled_requests else decode_ns)
        for own in timed
        if own.stalled_requests or own.kind == "mixed"
    )
    # A prompt in several chunks looks like several requests, which can hide that another was running.
    assert (0.85 if engine == "SGLang" else 0.97) * stolen_ns < serving.stolen_ns < 1.03 * stolen_ns


@pytest.mark.parametrize(
    ("engine", "option"),
    list(zip(ENGINES, ["--max-num-batched-tokens", "--chunked-prefill-size", "max_num_tokens"], strict=True)),
)
def test_long_prefills_that_stall_decoding_get_smaller_chunks(tmp_path, engine, option):
    _, diagnosis = served(tmp_path, Server(engine=engine, prompt_tokens=1_200, arrival_ns=40 * MS))
    assert option in finding(diagnosis, "prefill-interference").actions[0]


def test_short_prompts_do_not_stall_decoding(tmp_path):
    _, diagnosis = served(tmp_path, Server(prompt_tokens=60))
    assert "prefill-interference" not in {own.id for own in diagnosis.findings}


def test_the_roofs_come_from_the_users_figures_and_are_otherwise_not_checkable(tmp_path):
    server = Server(engine="SGLang")
    run, plain = served(tmp_path, server)
    assert (plain.serving.decode_mbu, plain.serving.prefill_mfu) == (None, None)
    assert plain.to_markdown().count("Not checkable: ") == 2
    assert finding(plain, "memory-bound-decode").confidence == "inferred"

    given = diagnose(
        tmp_path / "server.sqlite", job=Job(weight_bytes=server.weight_bytes, parameters=server.weight_bytes / 2)
    )
    prefills = [own for own in run.steps[1:] if own.kind == "prefill"]
    flops = server.weight_bytes * sum(own.prefill_tokens for own in prefills)
    assert given.serving.decode_mbu == pytest.approx(server.weight_bytes / given.generation.token_ns / 1555, rel=0.01)
    assert given.serving.prefill_mfu == pytest.approx(
        flops / sum(own.end_ns - own.start_ns for own in prefills) / 312e3, rel=0.03
    )
    assert next(own.value for own in given.utilisation.rungs if own.id == "mbu") == pytest.approx(
        given.serving.decode_mbu, abs=1e-3
    )


def test_looking_for_requests_is_a_wait_only_while_none_is_running(tmp_path):
    _, busy = served(tmp_path, Server(arrival_ns=MS, prompt_tokens=40, requests=12, engine="SGLang"))
    assert busy.ledger_ns["waiting_for_requests"] < 200_000  # the looks before the first prefills
    (tmp_path / "server.sqlite").unlink()
    run, idle = served(tmp_path, Server(arrival_ns=400 * MS, requests=8))
    assert idle.verdict.bottleneck == "waiting_for_requests"
    assert idle.ledger_ns["waiting_for_requests"] == pytest.approx(run.idle_ns, rel=0.01)
    assert idle.generation.token_p99_ns < 3 * MS


@pytest.mark.parametrize(
    ("changes", "place", "option"),
    [
        ({"graph_tokens": 4}, "in steps that use no graph", "Raise `--max-cudagraph-capture-size`"),
        ({"graph_tokens": 0}, None, "--enforce-eager"),
        ({"piecewise": True}, "between the graphs of a step that has several", "cudagraph_mode"),
    ],
)
def test_where_the_gaps_lie_chooses_the_option(tmp_path, changes, place, option):
    found = finding(served(tmp_path, replace(SMALL, **changes))[1], "launch-overhead")
    assert option in found.actions[0]
    assert place is None or shares(found, "The gaps lie")[place] > 0.5


def test_host_time_is_divided_by_what_does_it(tmp_path):
    _, diagnosis = served(tmp_path, Server(schedule_ns=900_000, sample_ns=300_000))
    host_ns, steps = diagnosis.serving.host_ns, diagnosis.steps.count
    assert host_ns["scheduler"] / steps == pytest.approx(920_000, rel=0.06)
    assert host_ns["sampling"] / steps == pytest.approx(300_000, rel=0.1)
    assert "--async-scheduling" in " ".join(finding(diagnosis, "blocking-sync").actions)


def growing(trace, rows_at, cache_at):
    p = Program(trace, nvtx=False)
    for number in range(12):
        for _ in range(4):
            p.run("vectorized_layer_norm_kernel", blocks=rows_at(number))
            p.run(GEMM, time=400)
            p.run("vectorized_elementwise_kernel<4, GeluFunctor>", blocks=4 * rows_at(number))
            p.run("vectorized_elementwise_kernel<4, MulFunctor>", blocks=cache_at(number))
        p.read_back()
    return p.diagnose()


def test_grids_that_grow_by_one_position_show_a_missing_kv_cache(trace):
    diagnosis = growing(trace, lambda number: 500 + number, lambda number: 8)
    assert diagnosis.findings[0].id == "missing-kv-cache"
    assert "memory-bound-decode" not in {own.id for own in diagnosis.findings}


@pytest.mark.parametrize("rows_at", [lambda number: 1, lambda number: 500 + number**2])
def test_a_growing_cache_or_sorted_inputs_are_no_missing_cache(trace, rows_at):
    diagnosis = growing(trace, rows_at, lambda number: 500 + number)
    assert "missing-kv-cache" not in {own.id for own in diagnosis.findings}


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("execute_context_1(888_788544)_generation_0(0)", (1, 888, 0, False)),
        ("execute_context_0(0)_generation_4(16)", (0, 0, 4, True)),
        ("execute_9_context_1(sq8sk8sqsq64sqsk64)_generation_1(sq1sk20sqsq1sqsk20)", (1, 8, 1, False)),
        ("step[MIXED bs=9 toks=520]", (9, 520, None, False)),
        ("step[VERIFY bs=4]", (0, 0, 4, True)),
        ("[Executor] _forward_step: 2 ctx reqs, 7 gen reqs", (2, None, 7, False)),
        ("step[DRAFT bs=4]", None),
    ],
)
def test_a_step_range_gives_its_counts(name, counts):
    assert engines.step_counts(name) == counts


def test_more_requests_bring_more_prefills_too(tmp_path):
    server = Server(requests=16, output_tokens=12, layers=4, graph_tokens=1, dispatch_ns=200_000, prompt_tokens=120)
    larger = replace(server, requests=8 * server.requests, arrival_ns=server.arrival_ns / 8)
    rates = [served(tmp_path, own)[1].serving.output_tokens_per_s_per_gpu for own in (larger, server)]
    predicted = served(tmp_path, server, what_if="batch=8")[1].what_if.speedup
    assert predicted.expected == pytest.approx(rates[0] / rates[1], rel=0.2)  # the load, not an option, sets its batch
