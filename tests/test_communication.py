import pytest

from builders import finding, ns
from nsys_diagnose import diagnose
from sample_traces.simulator import exchange_faults
from sample_traces.simulator.lockstep import Job, collective
from sample_traces.simulator.recording import D2H, H2D, PID, PINNED, global_tid
from sample_traces.simulator.workload import MS


def run(job, folder):
    return diagnose(job.out.write(folder / "job.sqlite"))


def mpi(trace, name, start, end, pid=PID, size=None):
    text = trace.out.intern(name)
    trace.out.add(
        "MPI_P2P_EVENTS", start=ns(start), end=ns(end), globalTid=global_tid(pid, pid), textId=text, size=size
    )


def test_mpi_time_is_waiting_until_the_last_rank_calls_and_transfer_after(trace):
    for pid, device, arrives in ((10, 0, 200), (20, 1, 900)):
        trace.kernel(0, 10, 110, pid=pid, device=device)
        for _direction in ("send", "receive"):
            mpi(trace, "MPI_Sendrecv", arrives, 1000, pid, size=10**6)
        trace.kernel(1000, 1010, 1110, pid=pid, device=device)
    diagnosis = trace.diagnose()
    (row,) = diagnosis.communication

    assert (row.kind, row.count, row.waiting_ns, row.transfer_ns) == ("mpi", 2, 700_000, 200_000)
    assert (row.mean_size_bytes, row.bytes_per_s, row.hidden_share) == (10**6, 10**10, 0)
    assert [(rank.mpi_waiting_ns, rank.mpi_transfer_ns) for rank in diagnosis.ranks.rows] == [
        (700_000, 100_000),
        (0, 100_000),
    ]
    assert (diagnosis.ranks.straggler.device, diagnosis.ranks.straggler.cause) == ("gpu1", "host_code")
    assert all("MPI_Sendrecv" in view for view in (diagnosis.to_html(), diagnosis.to_markdown()))


def test_the_late_mpi_rank_is_named_or_there_is_none(tmp_path):
    late, even = (run(exchange_faults.halo_exchange(0, kind="direct", late_ns=time), tmp_path) for time in (2 * MS, 0))
    assert late.ranks.straggler.device == late.devices[-1].key
    assert finding(late, "communication").title == "Remove the wait for the straggler"
    assert even.ranks.straggler is None


def test_a_lone_rank_has_a_table_with_sizes_and_no_split(tmp_path):
    job = Job(0)
    for _ in range(8):
        with job.step():
            job.ranks[0].kernel("work", 1 * MS)
            collective(job.ranks, "AllGather", 0.5 * MS, 5 * 10**6)
            collective(job.ranks, "AllGather", 0.5 * MS, 15 * 10**6)
    diagnosis = run(job, tmp_path)
    (row,) = diagnosis.communication
    assert (row.per_step, row.mean_size_bytes, row.bytes_per_s, row.waiting_ns) == (2, 10**7, 2 * 10**10, None)
    assert "all ranks' traces" in finding(diagnosis, "communication").actions[-1]


def test_older_exports_keep_mpi_calls_as_ranges(trace):
    trace.kernel(0, 10, 110)
    trace.range("MPI_Recv", 200, 900)["domainId"] = 1
    trace.range("MPI_phase_of_the_program", 900, 950)
    trace.kernel(1000, 1010, 1110)
    assert [(row.name, row.total_ns) for row in trace.diagnose().communication] == [("MPI_Recv", 700_000)]


@pytest.mark.parametrize("kind", ["by_mpi", "by_program"])
def test_staged_copies_are_not_the_program_s_transfers(tmp_path, kind):
    diagnosis = run(exchange_faults.halo_exchange(0, kind=kind), tmp_path)
    assert not {"h2d-transfer", "d2h-transfer"} & {found.id for found in diagnosis.findings}
    assert sum(found.cost_ns for found in diagnosis.findings if found.cause != "compute") <= sum(
        device.window_ns - device.ledger_ns["compute"] for device in diagnosis.devices
    )


@pytest.mark.parametrize("one_call", [True, False])
def test_one_call_that_downloads_here_and_uploads_there_is_a_staged_peer_copy(trace, one_call):
    trace.kernel(0, 10, 110)
    first = trace.call("cudaMemcpyAsync", 10, 15)
    second = first if one_call else trace.call("cudaMemcpyAsync", 20, 25)
    trace.out.copy(D2H, 10**6, PINNED, ns(111), ns(211), trace.out.place(first))
    trace.out.copy(H2D, 10**6, PINNED, ns(212), ns(312), trace.out.place(second, device=1))
    trace.kernel(30, 313, 413, device=1)
    titles = [found.title for found in trace.diagnose().findings if found.cause != "compute"]
    assert (titles == ["Enable peer access between the GPUs"]) == one_call


def test_a_pipeline_has_bubbles_and_a_stencil_has_none(tmp_path):
    pipeline, stencil = (run(plant(0), tmp_path) for plant in (exchange_faults.pipeline, exchange_faults.stencil))
    assert finding(pipeline, "communication").title == "Use more micro-batches in the pipeline"
    assert pipeline.ranks.bubble_share > 0.15
    assert stencil.ranks.bubble_share == 0
    assert "micro-batches" not in stencil.to_json()


@pytest.mark.parametrize(
    ("kernel", "advice"), [("at::native::add", "DistributedDataParallel"), ("add", "ncclGroupStart")]
)
def test_bucket_advice_fits_the_framework(tmp_path, kernel, advice):
    job = exchange_faults.reductions(0)
    job.ranks[0].kernel(kernel, 1000)
    assert advice in finding(run(job, tmp_path), "small-collectives").actions[0]


def test_a_model_without_peer_access_is_not_told_to_use_it(tmp_path):
    job = exchange_faults.halo_exchange(0)
    for gpu in job.out.rows["TARGET_INFO_GPU"]:
        gpu["name"] = "NVIDIA GeForce RTX 4090"
    found = finding(run(job, tmp_path), "staged-communication")
    assert (found.title, found.speedup.method) == ("Reduce GPU-to-GPU traffic", "what_if")


def test_receivers_wait_for_the_root_that_sends_to_each_in_turn(tmp_path):
    job = Job(0, 4)
    root, *others = job.ranks
    for _ in range(10):
        with job.step():
            for rank in job.ranks:
                rank.kernel("work", 100_000)
                rank.synchronize()
            root.host_ns += 300_000
            for rank in others:
                posted_ns, sent_ns = rank.host_ns, root.host_ns
                rank.host_ns = root.host_ns = sent_ns + 50_000
                root.mpi("MPI_Send", sent_ns, 1000)
                rank.mpi("MPI_Recv", posted_ns, 1000)
    diagnosis = run(job, tmp_path)
    assert (diagnosis.ranks.straggler.device, diagnosis.ranks.straggler.wait_share) == ("gpu0", 1)
    assert "halo" not in {axis.kind for axis in diagnosis.parallelism}
