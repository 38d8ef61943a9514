"""Communicators, imbalance inside a step, large groups, and reading on a cluster. Times are microseconds."""

from contextlib import ExitStack

import numpy as np
import pytest
from distributed import LocalCluster

from builders import Builder, add_table, facts, finding, ns
from nsys_diagnose import InputError, OptionError, diagnose
from nsys_diagnose.core import blocks
from nsys_diagnose.events.joining.partners import partners
from sample_traces.simulator.kineto import kineto_document
from sample_traces.simulator.program import simulate
from sample_traces.simulator.recording import global_tid
from sample_traces.simulator.workload import MS, Workload
from test_kineto import save

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)"
WORLD, PAIR = 900, 901


class MpiJob:
    """Four ranks with the tables that nsys 2025.3 writes. Ranks 0 and 2 are a communicator, as are 1 and 3."""

    def __init__(self, trace):
        self.trace, self.rows = trace, {"P2P": [], "COLLECTIVES": [], "START_WAIT": []}
        for rank in range(4):
            trace.out.add("MPI_RANKS", globalTid=global_tid(10 + rank, 10 + rank), rank=rank)
            for at in (0, 9000):
                trace.kernel(at, at + 10, at + 100, pid=10 + rank, device=rank)

    def call(self, table, rank, name, start, end, handle=WORLD, tag=None, remote=None, request=None):
        thread, text = global_tid(10 + rank, 10 + rank), self.trace.out.intern(name)
        self.rows[table].append((ns(start), ns(end), thread, text, handle, tag, remote, request))

    def diagnose(self):
        path, columns = self.trace.write(), "start end globalTid textId commHandle tag remoteRank requestHandle"
        for table, rows in self.rows.items():
            if rows:
                add_table(path, f"MPI_{table}_EVENTS", columns, rows)
        made = [(rank, 0, WORLD, rank, 4, None, None) for rank in range(4)]
        made += [(rank, 1, PAIR, rank // 2, 2, rank % 2, 0) for rank in range(4)]
        add_table(path, "MPI_COMMUNICATORS", "rank timestamp commHandle localRank size groupRoot groupRootUid", made)
        return diagnose(path, window="full")


def waits_us(diagnosis):
    return [(row.mpi_waiting_ns / 1000, row.caused_wait_ns / 1000) for row in diagnosis.ranks.rows]


def test_a_collective_waits_only_for_its_own_communicator(trace):
    job = MpiJob(trace)
    for rank, start in enumerate((200, 4000, 1200, 4900)):
        job.call("COLLECTIVES", rank, "MPI_Allreduce", start, 5000, PAIR)
    diagnosis = job.diagnose()
    assert waits_us(diagnosis) == [(1000, 0), (900, 0), (0, 1000), (0, 900)]
    assert diagnosis.parallelism[0].size == 2


def test_a_wait_is_for_the_rank_that_its_message_comes_from_and_not_for_a_bystander(trace):
    """Rank 0 waits for rank 2, which is rank 1 of their communicator. Ranks 1 and 3 finish just as it does."""
    job = MpiJob(trace)
    job.call("P2P", 0, "MPI_Irecv", 200, 205, PAIR, tag=7, remote=1, request=5)
    job.call("START_WAIT", 0, "MPI_Wait", 300, 5000, request=5)
    job.call("P2P", 2, "MPI_Send", 2300, 4990, PAIR, tag=7, remote=0)
    job.call("P2P", 1, "MPI_Recv", 4800, 5000, tag=7, remote=3)
    job.call("P2P", 3, "MPI_Send", 4900, 5000, tag=7, remote=1)
    assert waits_us(job.diagnose()) == [(2000, 0), (100, 0), (0, 2000), (0, 100)]


def test_the_two_rows_of_a_send_and_receive_are_one_call(trace):
    job = MpiJob(trace)
    for rank, start in enumerate((1000, 1000, 4000, 1000)):
        job.call("P2P", rank, "MPI_Sendrecv", start, start, tag=1, remote=(rank + 1) % 4)
        job.call("P2P", rank, "MPI_Sendrecv", start, 1100 if rank == 0 else 4100, tag=1, remote=(rank - 1) % 4)
    diagnosis = job.diagnose()
    assert [row.count for row in diagnosis.communication] == [4]
    assert waits_us(diagnosis) == [(0, 0), (3000, 0), (0, 6000), (3000, 0)]


@pytest.mark.parametrize("group_size", [2, 16, 17, 18, 100])
def test_every_rank_of_a_large_group_learns_who_came_last(group_size):
    """Three groups meet five times each, 5 ms apart."""
    draw, count = np.random.default_rng(group_size), 15 * group_size
    meeting = np.arange(count) // group_size
    rank = np.arange(count) % (3 * group_size)
    end_ns = (meeting + 1) * 5 * MS + draw.integers(0, 20_000, count)
    start_ns = meeting * 5 * MS + MS + draw.permutation(count) * 1000
    rows, last = partners(start_ns, end_ns, rank, np.zeros(count, dtype=np.int64))
    assert rows.tolist() == list(range(count))
    assert start_ns[last].tolist() == start_ns.reshape(15, -1).max(axis=1).repeat(group_size).tolist()


def phases(folder, times_us):
    """Two GPUs work through phases, and meet after each. Gives the result and the time of a step."""
    trace, now, launches = Builder(folder), 0, iter(range(-2000, 0, 10))
    for _ in range(12):
        for name, own_us in zip(("advect", "solve"), times_us, strict=True):
            end = now + max(own_us) + 50
            for gpu, time_us in enumerate(own_us):
                place = {"pid": 10 + gpu, "device": gpu}
                trace.kernel(next(launches), now, now + time_us, name, **place)
                trace.kernel(next(launches), now + time_us, end, ALL_REDUCE, **place)
            now = end
    return trace.diagnose(window="auto"), now / 12


def test_imbalance_that_evens_out_over_a_step_is_found_with_its_gain(tmp_path):
    uneven, uneven_us = phases(tmp_path, [(3000, 1000), (1000, 3000)])
    (tmp_path / "even").mkdir()
    even, even_us = phases(tmp_path / "even", [(2000, 2000), (2000, 2000)])
    found = finding(uneven, "load-imbalance")

    assert found.speedup.expected == pytest.approx(uneven_us / even_us, rel=0.03)
    assert "one exchange to the next" in facts(found)["The busiest GPU"]
    assert "load-imbalance" not in {own.id for own in even.findings}


def test_a_process_of_a_job_keeps_its_own_large_id(tmp_path):
    paths = []
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        trace = Builder(folder)
        for at in (0, 50_000):
            trace.kernel(at, at + 10, at + 100, pid=4_000_000 + rank)
        paths.append(trace.write().rename(tmp_path / f"rank{rank}.sqlite"))
    assert {own.pid for own in diagnose(*paths).findings[0].instances} == {4_000_000, 4_000_001}


@pytest.fixture(scope="module")
def scheduler():
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "worker_dashboard_address": "127.0.0.1:0"}
    no_pages = {"dashboard": False, "dashboard_address": None}
    settings = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with ExitStack() as stack:
        cluster = LocalCluster(n_workers=1, threads_per_worker=2, scheduler_kwargs=settings, **loopback, **no_pages)
        yield stack.enter_context(cluster).scheduler_address


@pytest.mark.parametrize("profiler", ["nsys", "pytorch"])
def test_a_job_that_is_read_on_a_cluster_has_the_same_result(scheduler, tmp_path, profiler):
    recordings = simulate(Workload(ranks=3, straggler=1, straggler_load_ns=25 * MS), True).recordings
    paths = [
        out.write(tmp_path / f"rank{rank}.sqlite")
        if profiler == "nsys"
        else save(kineto_document(out), tmp_path / f"rank{rank}.json")
        for rank, out in enumerate(recordings)
    ]
    assert diagnose(*paths, scheduler=scheduler).to_html() == diagnose(*paths).to_html()


def test_stacks_are_fetched_from_a_file_that_a_cluster_read(scheduler, corpus):
    far = diagnose(*corpus.inputs("openacc-mpi-4rank-v100"), scheduler=scheduler)
    assert far.lines and far.lines == corpus.result("openacc-mpi-4rank-v100").lines


def test_a_worker_s_refusal_reaches_the_user(scheduler, tmp_path):
    (path := tmp_path / "empty.json").write_text('{"traceEvents": [')
    with pytest.raises(InputError, match=r"empty\.json"):
        diagnose(path, scheduler=scheduler)
    with pytest.raises(OptionError, match="tcp://HOST:PORT"):
        diagnose(path, scheduler="inproc://x")


def test_a_settings_file_s_cluster_is_for_batches_alone(command, trace, tmp_path):
    trace.kernel(0, 10, 100)
    (tmp_path / "settings.toml").write_text('scheduler = "inproc://x"')
    assert command(trace.write(), "--config", "settings.toml").returncode == 0


@pytest.mark.parametrize("order", ["interleaved", "rank after rank", "nearly sorted"])
def test_sorting_in_parts_is_a_stable_sort(monkeypatch, order):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 100)
    rows = np.arange(9_000)
    keys = {"interleaved": rows % 60 * 1000 + rows // 200, "rank after rank": rows % 150, "nearly sorted": rows ^ 5}[
        order
    ]
    assert blocks.sorting_order(keys).tolist() == np.argsort(keys, kind="stable").tolist()
