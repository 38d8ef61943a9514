"""Which parallelism a job has, what its collectives reach, and who is really late."""

from dataclasses import replace

import pytest

from nsys_diagnose import diagnose
from nsys_diagnose.catalogue.parallelism import AXIS_OF_GROUP, first_fit
from nsys_diagnose.hardware.links import bus_factor, peer_link
from sample_traces.simulator.lockstep import Job, collective
from sample_traces.simulator.three_axes import (
    BUCKET_BYTES,
    GRADIENT,
    PRODUCT,
    UPDATE,
    ThreeAxes,
    simulate_three_axes,
)
from sample_traces.simulator.workload import MS

ALL_REDUCE = "AllReduce_Sum_f32_RING_LL"


def diagnosed(tmp_path, job):
    return diagnose(job.out.write(tmp_path / "job.sqlite"))


def ids(diagnosis):
    return {own.id for own in diagnosis.findings}


def holds(diagnosis, name, gain):
    speedup = next(own.speedup for own in diagnosis.findings if own.id == name)
    return speedup.method == "replay" and speedup.low <= gain <= speedup.high


def test_three_axes_are_told_apart_and_a_sound_job_has_no_fault(tmp_path):
    diagnosis = diagnosed(tmp_path, simulate_three_axes(ThreeAxes()))
    axes = {axis.kind: axis for axis in diagnosis.parallelism}

    assert {kind: axis.size for kind, axis in axes.items()} == {"data": 2, "tensor": 2, "pipeline": 2}
    assert axes["data"].transfer_ns / diagnosis.steps.count == pytest.approx(3 * (BUCKET_BYTES / 110 + 12_000), rel=0.1)
    assert axes["tensor"].waiting_ns < axes["tensor"].transfer_ns < axes["pipeline"].waiting_ns
    bucket = next(row for row in diagnosis.message_sizes if row.axis == "data")
    assert (bucket.size_bytes, bucket.bound, bucket.link_bytes_per_s) == (BUCKET_BYTES, "bandwidth", 150e9)
    assert bucket.bus_bytes_per_s == pytest.approx(110e9, rel=0.02)
    assert diagnosis.ranks.straggler is None
    assert not ids(diagnosis) & {"slow-interconnect", "load-imbalance", "redundant-all-reduce", "small-collectives"}
    assert len(diagnosis.ranks.wait_map.shares) == 8


def test_a_late_rank_is_found_behind_the_ranks_that_it_makes_late(tmp_path):
    job = simulate_three_axes(ThreeAxes(late_rank=5))
    diagnosis = diagnosed(tmp_path, job)
    assert (diagnosis.ranks.straggler.device, diagnosis.ranks.straggler.cause) == ("gpu5", "sync")
    assert holds(diagnosis, diagnosis.findings[0].id, job.step_ns / simulate_three_axes(ThreeAxes()).step_ns)


@pytest.mark.parametrize(
    ("fault", "name"), [({"data_bytes_per_ns": 5}, "slow-interconnect"), ({"stage_work": (0.6, 1.4)}, "load-imbalance")]
)
def test_a_slow_link_and_an_uneven_stage_are_found_with_their_gains(tmp_path, fault, name):
    job = simulate_three_axes(replace(ThreeAxes(), **fault))
    diagnosis = diagnosed(tmp_path, job)
    assert diagnosis.findings[0].id == name
    assert holds(diagnosis, name, job.step_ns / simulate_three_axes(ThreeAxes()).step_ns)


def accumulating(rounds, micro_batches=3):
    job = Job(0, 2)
    for _ in range(8):
        with job.step():
            for number in range(micro_batches):
                for rank in job.ranks:
                    start_ns = rank.host_ns
                    rank.kernel(PRODUCT, MS)
                    job.out.range("DistributedDataParallel.forward", start_ns, rank.host_ns, rank.pid, rank.tid)
                    rank.kernel(GRADIENT, 2 * MS)
                for _ in range(2 * (number >= micro_batches - rounds)):
                    collective(job.ranks, ALL_REDUCE, MS, BUCKET_BYTES, 1)
            for rank in job.ranks:
                rank.kernel(UPDATE, MS)
    return job


@pytest.mark.parametrize("rounds", [1, 3])
def test_reducing_after_every_micro_batch_is_redundant(tmp_path, rounds):
    job = accumulating(rounds)
    diagnosis = diagnosed(tmp_path, job)
    assert ("redundant-all-reduce" in ids(diagnosis)) == (rounds > 1)
    assert rounds == 1 or holds(diagnosis, "redundant-all-reduce", job.step_ns / accumulating(1).step_ns)


@pytest.mark.parametrize("ratio", [1, 1.6])
def test_kernels_that_a_collective_slows_are_found(trace, ratio):
    for at in range(0, 40_000, 4_000):
        trace.kernel(at, at + 10, at + 1_010, PRODUCT)
        trace.kernel(at + 6, at + 1_012, at + 2_700, f"ncclDevKernel_{ALL_REDUCE}", stream=9)
        trace.kernel(at + 12, at + 1_014, at + 1_014 + 1_000 * ratio, PRODUCT)
    found = {own.id: own for own in trace.diagnose().findings}
    assert ("slowed-by-collectives" in found) == (ratio > 1)
    assert ratio == 1 or found["slowed-by-collectives"].cost_ns == pytest.approx(10 * 600_000, rel=0.01)


def test_bandwidths_are_counted_as_nccl_tests_counts_them():
    assert [bus_factor(own, 8) for own in ("all_reduce", "all_gather", "broadcast")] == [1.75, 0.875, 1]
    assert peer_link("NVIDIA H100 80GB HBM3", 3).bus_bytes_per_s == 318e9
    assert peer_link("NVIDIA H100 PCIe", 2) is None


def test_a_groups_description_names_its_axis():
    names = ("mesh_tp", "DATA_PARALLEL_GROUP_WITH_CP", "default_pg", "undefined")
    assert [first_fit(AXIS_OF_GROUP, name) for name in names] == ["tensor", "data", None, None]
