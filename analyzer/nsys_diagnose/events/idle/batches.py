"""Whether the host gaps before an upload are a loader's, where no range says so.

Uploads that the same kernel follows are one site: one place in the step. A site is scored over all its steps, in
log-odds. Each term is continuous, so inputs that differ by a hair get scores that do.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import among, categories, column, columns
from nsys_diagnose.core.intervals import FOREVER_NS, Spans
from nsys_diagnose.events.build import GpuTimeline
from nsys_diagnose.events.launches import NO_CALL, at_calls, in_launch_order
from nsys_diagnose.model.trace import COMPUTE_KINDS, THREADS_PER_PID, OpKind, OsKind

MIN_BATCH_BYTES = 512  # smaller uploads are scalars and kernel arguments
MAX_KERNELS_IN_BURST = 2  # casts and transposes that may sit between the tensors of one batch
MAX_SIZE_SPREAD = 4  # padded sequences vary in size from batch to batch, but by less than this factor
MAX_SITES = 8  # of a process, those with most waiting; a step has one batch, and validation another

PRIOR_ODDS = -3.0  # most host work before an upload is no loader
SURE_ODDS = 3.0  # nearer to even than this, a report gives both readings
# Signs of a loader. Together they count for no more than MAX_SIGN_ODDS, so that what speaks against one still tells.
MAX_SIGN_ODDS = 8.0
EVEN_UPLOAD_BYTES = 256 * 1024  # ids, positions, masks and coefficients fit in this; a batch of samples rarely does
TRAINING_ODDS, READING_ODDS, SLEEPING_ODDS, WORKERS_ODDS = 6.0, 6.0, 5.0, 1.0
FULL_READ_SHARE = 0.1  # of the waits; a loader that decodes what it reads spends little of its time reading
FULL_SLEEP_SHARE = 0.8
# Against one.
RARITY_ODDS, FULL_BATCHES = -3.0, 4  # for each factor of two by which it has fewer uploads; any program makes a few
FEEDBACK_ODDS = -2.5  # a host that reads a result between uploads may be making the next input from it
HALVING_ODDS = -4.0  # for each factor of two by which a site falls short of one of the next two
FULL_MODEL_KERNELS = 12  # a batch feeds a model; upload, one kernel, download is a plain offload
FULL_BATCH_BYTES = 1024
SHORTFALL_ODDS = -20.0  # times the part by which a share falls short of FULL_SHARE
FULL_SHARE = 0.75
MAX_REQUEST_SHARE = 0.5  # of the waits; with more in waits for requests, which are observed, it is a server


class Site(NamedTuple):
    waits: Spans
    """From the last kernel launch before each upload to its last call."""
    odds: float


def _bursts(ops: pl.DataFrame) -> pl.DataFrame:
    """Runs of uploads in one process's operations, which are in launch order, and the work after each run."""
    kind, size_bytes = columns(ops, "kind", "size_bytes")
    kernels, graphs, downloads, uploads = (
        blocks.true_rows(among(kind, kinds)) for kinds in (COMPUTE_KINDS, [OpKind.GRAPH], [OpKind.D2H], [OpKind.H2D])
    )
    uploads = uploads[size_bytes[uploads] >= MIN_BATCH_BYTES]
    marks = np.append(uploads, ops.height)
    position = np.searchsorted(kernels, marks)
    work = position + (FULL_MODEL_KERNELS - 1) * np.searchsorted(graphs, marks)  # a graph stands for a whole model
    downloaded = np.append(0, np.cumsum(size_bytes[downloads]))[np.searchsorted(downloads, marks)]
    firsts = np.flatnonzero(np.diff(work[:-1], prepend=-MAX_KERNELS_IN_BURST - 1) > MAX_KERNELS_IN_BURST)
    lasts = np.append(firsts[1:], len(uploads))[: len(firsts)] - 1
    # The kernels right after each run and right before it, where there are any.
    after, before = position[lasts], position[firsts] - 1
    opening, after_call = np.zeros(len(firsts), dtype=np.int64), np.full(len(firsts), NO_CALL)
    opening[after < len(kernels)] = column(ops, "name")[kernels[after[after < len(kernels)]]]
    after_call[before >= 0] = column(ops, "call")[kernels[before[before >= 0]]]
    burst_bytes = np.add.reduceat(size_bytes[uploads], firsts)
    return pl.DataFrame(
        {
            "size_bytes": burst_bytes,
            "uploaded": np.cumsum(burst_bytes),
            "call": column(ops, "call")[uploads[lasts]],
            # Libraries choose among variants by shape, so one kernel names a sequence more reliably than many.
            "opening": opening,
            "work": np.diff(work[lasts], append=work[-1]),
            "downloaded": np.diff(downloaded[lasts], append=downloaded[-1]),
            "after_call": after_call,
        }
    )


def _sites(bursts: pl.DataFrame, calls: pl.DataFrame, drained_ns: int) -> pl.DataFrame:
    """`drained_ns` is when the kernels launched before the capture ended, or FOREVER_NS if there are none."""
    size, uploaded = pl.col("size_bytes"), pl.col("uploaded")
    usual_size = size.median().over("opening")
    alike = bursts.filter(size.is_between(usual_size / MAX_SIZE_SPREAD, usual_size * MAX_SIZE_SPREAD))
    alike = alike.with_columns(
        # Training and validation batches open alike and differ in length, so any length that recurs counts.
        regular=(pl.len().over("opening", "work") > 1) | (pl.len().over("opening") == 1),
        start_ns=pl.Series(at_calls(calls, "end_ns", column(alike, "after_call"), drained_ns)),
        end_ns=pl.Series(at_calls(calls, "start_ns", column(alike, "call"))),
    )
    follows_work = pl.col("start_ns") != FOREVER_NS
    sites = alike.group_by("opening").agg(
        pl.len(),
        pl.col("size_bytes", "work", "downloaded").median(),
        pl.col("regular").mean(),
        pl.col("start_ns", "end_ns").filter(follows_work),
        upload_share=size.sum() / (uploaded.last() - uploaded.first() + size.first()),
        waited_ns=(pl.col("end_ns") - pl.col("start_ns")).filter(follows_work).clip(0).sum(),
    )
    return sites.filter(pl.col("waited_ns") > 0).sort("waited_ns", "opening", descending=True).head(MAX_SITES)


def _odds_against(site: dict[str, float]) -> float:
    amounts = (site["work"], FULL_MODEL_KERNELS), (site["size_bytes"], FULL_BATCH_BYTES)
    # Batches carry most of what is uploaded while they recur, where offloaded weights have rivals. And a model
    # consumes its batch: data that comes back is the host's working set.
    shares = site["regular"], site["upload_share"], max(1 - site["downloaded"] / site["size_bytes"], 0)
    odds = sum(HALVING_ODDS * max(math.log2(full / max(amount, 1)), 0) for amount, full in amounts)
    odds += RARITY_ODDS * max(math.log2(FULL_BATCHES / site["len"]), 0)
    return odds + sum(SHORTFALL_ODDS * max(FULL_SHARE - share, 0) for share in shares)


class Uploads:
    """One process's sites."""

    def __init__(self, pid: int, ops: pl.DataFrame, calls: pl.DataFrame, drained_ns: int) -> None:
        self._pid, self._sites = pid, _sites(_bursts(ops), calls, drained_ns)
        self._trains = any(map(catalogue.TRAINING_KERNEL.search, categories(ops["name"])))

    def scored(self, launchers: list[int], os_calls: pl.DataFrame, requests: Spans) -> Iterator[Site]:
        """`requests` is where the process's launching threads waited for one, however briefly."""
        own = [thread for thread in launchers if thread // THREADS_PER_PID == self._pid]
        on_launchers = frames.filtered(os_calls, pl.col("thread").is_in(own))
        reading, asleep = (Spans.cover(on_launchers.filter(kind=int(kind))) for kind in (OsKind.READ, OsKind.WAIT))
        pids = blocks.distinct(column(os_calls, "thread")) // THREADS_PER_PID
        has_workers = not np.isin(pids, np.array(launchers) // THREADS_PER_PID).all()
        for row, site in enumerate(self._sites.drop("start_ns", "end_ns").iter_rows(named=True)):
            start_ns, end_ns = (self._sites[name][row].to_numpy() for name in ("start_ns", "end_ns"))
            waits = Spans.union(start_ns, np.maximum(start_ns, end_ns))
            if waits[waits.touches(requests)].total_ns > MAX_REQUEST_SHARE * waits.total_ns:
                continue
            read_share, sleep_share = ((waits & spans).total_ns / waits.total_ns for spans in (reading, asleep))
            size_odds = min(max(math.log2(site["size_bytes"] / EVEN_UPLOAD_BYTES) - PRIOR_ODDS, 0), -2 * PRIOR_ODDS)
            signs = (
                size_odds
                + TRAINING_ODDS * self._trains
                + READING_ODDS * min(read_share / FULL_READ_SHARE, 1)
                + (SLEEPING_ODDS + WORKERS_ODDS * has_workers) * min(sleep_share / FULL_SLEEP_SHARE, 1)
            )
            if site["downloaded"] and not self._trains:
                signs += FEEDBACK_ODDS * min(2 + size_odds / PRIOR_ODDS, 1)  # a large input is not made from a result
            yield Site(waits, PRIOR_ODDS + min(signs, MAX_SIGN_ODDS) + _odds_against(site))


def _left_over_end_ns(gpu: GpuTimeline) -> int:
    left_over = gpu.ops[: int(np.searchsorted(gpu.latest_call, NO_CALL, "right"))]
    kernels = frames.filtered(left_over.select("kind", "end_ns"), pl.col("kind").is_in(COMPUTE_KINDS))
    return int(column(kernels, "end_ns").max()) if kernels.height else FOREVER_NS


def find_uploads(gpus: Sequence[GpuTimeline], calls: pl.DataFrame) -> dict[int, Uploads]:
    """By process."""
    uploading = set[int]()
    for gpu in gpus:
        pids = gpu.ops_of([OpKind.H2D]).filter(pl.col("size_bytes") >= MIN_BATCH_BYTES, pl.col("call") != NO_CALL)[
            "pid"
        ]
        uploading.update(pids.unique())
    found = {}
    for pid in sorted(uploading):
        wanted = ("pid", "call", "kind", "name", "size_bytes")
        ops = frames.stacked([gpu.ops.select(wanted) for gpu in gpus if pid in gpu.pids])
        drained_ns = min(_left_over_end_ns(gpu) for gpu in gpus if pid in gpu.pids)
        found[pid] = Uploads(pid, in_launch_order(ops, pid, "kind", "name", "size_bytes"), calls, drained_ns)
    return found
