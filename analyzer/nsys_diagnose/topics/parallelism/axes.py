"""Which kind of parallelism each collective and each MPI call serves, and what each kind costs."""

import re
from collections import Counter
from typing import cast

import numpy as np
import polars as pl

from nsys_diagnose import catalogue
from nsys_diagnose.catalogue import parallelism as known
from nsys_diagnose.catalogue.families import MATRIX_FAMILIES, family
from nsys_diagnose.core import frames
from nsys_diagnose.core.arrays import Flags, Ints, categories, column, columns, count_between
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.keyed import KeyedSpans
from nsys_diagnose.core.once import once
from nsys_diagnose.findings.rule import MAJORITY_SHARE, TraceNeeds
from nsys_diagnose.model.causes import Reason
from nsys_diagnose.model.parallelism import AXES, Axis, AxisEvidence, AxisKind, Operation
from nsys_diagnose.program.collectives import by_gpu, waiting_spans
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.repeats import MIN_REPEATS
from nsys_diagnose.program.window import GpuWindow

MAX_ACTIVATION_SIZES = 2  # tensor parallelism exchanges activations of one or two sizes; parameters have more
MIN_SERIAL_SHARE = 0.4  # of its all-reduces have no compute beside them: at least those of the forward pass
MIN_LAYER_EXCHANGES = 4  # in a step
_FIELDS = ("start_ns", "end_ns", "gpu", "last_arrival_ns", "last_gpu", "size_bytes")
_GROUP = {"group": pl.UInt64, "group_size": pl.Int64, "group_axis": pl.UInt8, "meeting": pl.Int64}


def _by_name(names: pl.Series, patterns: dict[str, str]) -> pl.Expr:
    fits = {name: known.first_fit(patterns, name.partition("<")[0]) for name in names.unique()}
    return pl.lit(names.replace_strict(fits, return_dtype=pl.String))


def _launched_in(run: TraceNeeds, events: pl.DataFrame, pattern: str) -> Flags:
    ranges = catalogue.named(run.timeline.host.ranges, "label", f"(?-i){pattern}")
    return KeyedSpans.cover(ranges).contains(*columns(events, "thread", "launch_ns"))


def _matrix_starts_ns(gpu: GpuWindow) -> Ints:
    names = [name for name in categories(gpu.ops["name"]) if family(name) in MATRIX_FAMILIES]
    return column(frames.filtered(gpu.ops.select("start_ns", "name"), pl.col("name").is_in(names)), "start_ns")


def _lies_in_layers(gpu: GpuWindow, events: pl.DataFrame) -> bool:
    """Whether one GPU's all-reduces each stand between two products, and hold up the next."""
    start_ns, end_ns = columns(events.sort("start_ns"), "start_ns", "end_ns")
    if (
        len(start_ns) < MIN_LAYER_EXCHANGES * max(gpu.step_count, 1)
        or events["size_bytes"].drop_nulls().n_unique() > MAX_ACTIVATION_SIZES
    ):
        return False
    follows = count_between(_matrix_starts_ns(gpu), end_ns[:-1], np.maximum(start_ns[1:], end_ns[:-1])) > 0
    alone = gpu.pieces(Reason.COMPUTE).covered_between(start_ns, end_ns) == 0
    return bool((follows & alone[:-1]).mean() >= MIN_SERIAL_SHARE)


MIN_SWAPPED_SHARE = 0.75  # of a rank's messages; the window's ends cut some exchanges in two


def _is_one_way(run: TraceNeeds) -> bool:
    """Neighbours swap their halos. A root that hands out work, or gathers it, does more of the one."""
    calls = run.collectives.mpi_calls
    sent, received = (Counter(catalogue.named(calls, "name", own)["gpu"]) for own in ("(?i)send", "(?i)recv"))
    return bool(sent and received) and (sent & received).total() < MIN_SWAPPED_SHARE * (sent | received).total()


def _beside(run: TraceNeeds, gpu: GpuWindow) -> AxisKind:
    names = [*categories(gpu.ops["name"]), *categories(run.timeline.host.ranges["label"])]
    fits = (axis for axis, pattern in known.AXIS_BESIDE.items() if any(re.search(pattern, own) for own in names))
    return cast(AxisKind, next(fits, "unknown"))


def _by_pattern(run: TraceNeeds, operation: str, events: pl.DataFrame) -> AxisKind:
    """For the exchanges of one operation on one GPU and group, of which no name says more."""
    program, gpu = run.program, next(own for own in run.window.gpus if own.index == events["gpu"][0])
    if operation == "all_to_all":
        return _beside(run, gpu)
    if operation == "send_receive":
        if events.height < MIN_REPEATS:
            return "unknown"
        if program.mode or program.framework.runs_models:
            return "pipeline"
        return "unknown" if _is_one_way(run) else "halo"
    if not program.mode or operation == "other":
        return "unknown"
    if program.infers:
        return "unknown" if operation == "broadcast" else "tensor"
    if operation in ("all_gather", "reduce_scatter"):
        # Row-wise shards of an embedding table exchange like this too.
        if _beside(run, gpu) != "embedding":
            return "sharded"
        in_update = _launched_in(run, events, catalogue.OPTIMIZER_RANGE).mean() > MAJORITY_SHARE
        return "sharded" if in_update else "embedding"
    # Tensor parallelism reduces in the forward pass too.
    has_forward = catalogue.named(run.timeline.host.ranges, "label", catalogue.DDP_FORWARD_RANGE).height
    if has_forward and not _launched_in(run, events, catalogue.DDP_FORWARD_RANGE).any():
        return "data"
    return "tensor" if operation == "all_reduce" and _lies_in_layers(gpu, events) else "data"


def _named(run: TraceNeeds, events: pl.DataFrame) -> pl.DataFrame:
    """With `operation`, and the `axis` and `evidence` that names give."""
    names = events["name"].cast(pl.String)
    operation = _by_name(names, known.OPERATIONS).fill_null("other")
    # A process group has a stream of its own, so one range speaks for launches whose calls were not recorded.
    around = (
        pl.when(pl.Series(_launched_in(run, events, own))).then(pl.lit(name))
        for name, own in known.OPERATION_OF_RANGE.items()
    )
    events = events.with_columns(in_range=pl.coalesce(around))
    on_stream = (pl.col("in_range") == "all_to_all").any().over("gpu", "stream") & ~pl.col("on_host")
    of_range = pl.coalesce("in_range", pl.when(on_stream).then(pl.lit("all_to_all")), operation)
    in_ranges = [
        pl.when(pl.Series(_launched_in(run, events, own))).then(pl.lit(axis))
        for axis, own in known.AXIS_OF_RANGE.items()
    ]
    events = events.with_columns(
        operation=pl.when(operation == "send_receive").then(of_range).otherwise(operation),
        of_group=pl.col("group_axis").replace_strict(dict(enumerate(AXES)), default=None, return_dtype=pl.String),
        of_kernels=_by_name(names, known.AXIS_OF_KERNEL),
        of_ranges=pl.coalesce(in_ranges),
    )
    kinds = ("group", "kernels", "ranges")
    axis = pl.coalesce(f"of_{kind}" for kind in kinds)
    # A distributed optimizer gathers and scatters within the data-parallel group.
    is_sharding = (axis == "data") & pl.col("operation").is_in(["all_gather", "reduce_scatter"])
    return events.with_columns(
        axis=pl.when(is_sharding).then(pl.lit("sharded")).otherwise(axis),
        evidence=pl.coalesce(pl.when(pl.col(f"of_{kind}").is_not_null()).then(pl.lit(kind)) for kind in kinds),
    ).drop(f"of_{kind}" for kind in kinds)


@once
def exchanges(run: TraceNeeds) -> pl.DataFrame:
    """The window's collectives and MPI calls, with `on_host`, `operation`, `axis`, `evidence` and `ranks`."""
    if not run.window.gpus:
        return pl.DataFrame()
    name, calls = pl.col("name").cast(pl.String), run.collectives.mpi_calls
    kernels = run.collectives.ops.select(*_FIELDS, name, "thread", "launch_ns", "stream", *_GROUP, on_host=False)
    calls = calls.select(*_FIELDS, name, "thread", "group", "group_size", launch_ns="start_ns", on_host=True)
    if (events := pl.concat([kernels, calls], how="diagonal_relaxed")).is_empty():
        return events
    events, keys = _named(run, events), ["operation", "group", "on_host"]
    # The ranks of a job do alike, so the first that has such exchanges speaks for all.
    unnamed = events.filter(pl.col("axis").is_null())
    first = unnamed.filter(pl.col("gpu") == pl.col("gpu").min().over(keys))
    guesses = [
        own.head(1).select(*keys, guess=pl.lit(_by_pattern(run, own["operation"][0], own)))
        for own in first.partition_by(keys)
    ]
    if guesses:
        guessed = unnamed.join(pl.concat(guesses), on=keys, how="left", nulls_equal=True, maintain_order="left")[
            "guess"
        ]
        events = events.with_columns(events["axis"].clone().scatter(events["axis"].is_null().arg_true(), guessed))
    # Without a record of the group, its size is known where the ranks that met are traced, or where there is one axis.
    events = events.with_columns(met=pl.when(pl.col("meeting").is_not_null()).then(pl.len().over("meeting")))
    is_whole = (run.capture.world_size or len(run.timeline.gpus)) == len(run.timeline.gpus) > 1
    met = pl.when(pl.col("meeting").is_not_null() & is_whole).then(
        pl.col("met").max().over("gpu", "group", "stream", "operation")
    )
    has_one_axis = events.filter(pl.col("axis") != "unknown")["axis"].n_unique() <= 1
    world = run.capture.world_size or (len(run.timeline.gpus) if is_whole else None)
    spans_all = has_one_axis | pl.col("axis").is_in(["embedding", "halo"])
    ranks = pl.coalesce(
        "group_size",
        pl.when(spans_all & (pl.col("operation") == "send_receive")).then(world),
        met,
        pl.when(spans_all).then(world),
    )
    return events.with_columns(pl.col("evidence").fill_null("pattern"), ranks=ranks.cast(pl.Int64))


def _axis(run: TraceNeeds, kind: AxisKind, events: pl.DataFrame) -> Axis:
    window, own = run.window, by_gpu(events)
    total_ns = waiting_ns = transfer_ns = exposed_ns = 0
    for gpu in (gpu for gpu in window.gpus if gpu.index in own):
        running, waiting = gpu.parts.clip(Spans.cover(own[gpu.index])), gpu.parts.clip(waiting_spans(own[gpu.index]))
        total_ns += running.total_ns
        waiting_ns += waiting.total_ns
        transfer_ns += (gpu.parts.clip(Spans.cover(own[gpu.index].drop_nulls("last_arrival_ns"))) - waiting).total_ns
        exposed_ns += (running - gpu.pieces(Reason.COMPUTE)).total_ns

    def by_time(name: str) -> list[tuple[object, int]]:
        times_ns = events.drop_nulls(name).group_by(name).agg(time_ns=DURATION_NS.sum())
        return list(times_ns.sort("time_ns", name, descending=True).iter_rows())

    count, each_ns = len(window.gpus), window.per_step(total_ns)
    is_split = events["last_arrival_ns"].count() > 0 and not run.lost.too_many
    return Axis(
        kind=kind,
        size=cast(int, by_time("ranks")[0][0]) if by_time("ranks") else None,
        evidence=cast(AxisEvidence, by_time("evidence")[0][0]),
        operations=tuple(cast(Operation, name) for name, _ in by_time("operation")),
        count=round(events.height / count, 2),
        total_ns=total_ns // count,
        waiting_ns=waiting_ns // count if is_split else None,
        transfer_ns=transfer_ns // count if is_split else None,
        exposed_ns=exposed_ns // count,
        per_step_ns=None if each_ns is None else round(each_ns),
    )


@once
def axes(run: TraceNeeds) -> tuple[Axis, ...]:
    """The most exposed first."""
    if (events := exchanges(run)).is_empty():
        return ()
    found = (_axis(run, own["axis"][0], own) for own in events.partition_by("axis"))
    return tuple(sorted(found, key=lambda axis: (-axis.exposed_ns, -axis.total_ns, axis.kind)))


def main_axis(run: TraceNeeds) -> Axis | None:
    """The one that has most of the exposed time, if one does."""
    found = axes(run)
    return found[0] if found and found[0].exposed_ns > MAJORITY_SHARE * sum(own.exposed_ns for own in found) else None
