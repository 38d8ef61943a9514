"""Whose lateness the ranks wait for. A rank that is late because it had to wait passes the blame on."""

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Floats, column, columns, run_starts

MAX_FOLLOWED = 100_000  # calls; steps repeat, so the first so many speak for the rest


def _followed(ops: pl.DataFrame, gpu_count: int) -> Floats:
    """Each rank carries the delays that lie behind its present time, by origin. A meeting gives all the last one's."""
    gpus, last, start_ns, arrival_ns, meeting = columns(
        ops, "gpu", "last_gpu", "start_ns", "last_arrival_ns", "meeting"
    )
    carried_ns, blamed_ns = np.zeros((gpu_count, gpu_count)), np.zeros(gpu_count)
    for rows in np.split(np.arange(ops.height), np.flatnonzero(run_starts(meeting))[1:]):
        late, waited_ns = last[rows[0]], (arrival_ns[rows] - start_ns[rows]).clip(0)
        ahead_ns = (carried_ns[late] - carried_ns[gpus[rows]]).clip(0)
        passed_ns = ahead_ns * np.minimum(waited_ns / ahead_ns.sum(axis=1).clip(1), 1)[:, None]
        own_ns = waited_ns - passed_ns.sum(axis=1)
        blamed_ns += passed_ns.sum(axis=0)
        blamed_ns[late] += own_ns.sum()
        carried_ns[late, late] += own_ns.max()
        carried_ns[gpus[rows]] = carried_ns[late]
    return blamed_ns


def caused_waits_ns(ops: pl.DataFrame, mpi_calls: pl.DataFrame, gpu_count: int) -> list[int]:
    """For each GPU, the waiting of all the others that began with it. The frames are those of `Collectives`."""

    def direct_ns(events: pl.DataFrame) -> Floats:
        waits = events.drop_nulls(["gpu", "last_gpu"]).filter(pl.col("gpu") != pl.col("last_gpu"))
        # A rank that waits on two streams at once loses that time only once.
        waits, until_ns = waits.sort("start_ns"), pl.col("last_arrival_ns")
        counted_ns = until_ns.cum_max().shift().over("gpu", "last_gpu")
        waited_ns = column(
            waits.select((until_ns - pl.max_horizontal("start_ns", counted_ns)).clip(0)), "last_arrival_ns"
        )
        return np.bincount(column(waits, "last_gpu"), waited_ns, gpu_count).astype(np.float64)

    on_gpu_ns, matched = direct_ns(ops), ops.drop_nulls("meeting")
    if (
        matched.height and matched["meeting"].value_counts()["count"].to_numpy().mean() < gpu_count - 1
    ):  # several groups
        followed_ns = _followed(
            matched.sort(pl.col("end_ns").min().over("meeting"), "meeting").head(MAX_FOLLOWED), gpu_count
        )
        on_gpu_ns = followed_ns * on_gpu_ns.sum() / max(followed_ns.sum(), 1)
    return [round(own) for own in on_gpu_ns + direct_ns(mpi_calls)]
