"""Every launch, gap and step of a diagnosis as polars frames, with the thread and the ranges behind each."""

from typing import Any

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Ints, column
from nsys_diagnose.model.causes import IDLE_REASONS, Cause
from nsys_diagnose.model.detail import Detail, GpuDetail, range_name
from nsys_diagnose.model.ledger import PLACED_BY_CALL
from nsys_diagnose.model.nesting import NO_RANGE, ThreadRanges
from nsys_diagnose.model.trace import BLOCK_FACTORS, GRID_FACTORS, OpKind

_NOBODY = -1
_Schema = dict[str, Any]
_TIMES: _Schema = {"start_ns": pl.Int64, "duration_ns": pl.Int64}
_PATH = pl.List(pl.String)
_PLACE: _Schema = {"pid": pl.Int64, "tid": pl.Int64, "range": pl.String, "range_path": _PATH, "range_label": pl.String}
_GAPS: _Schema = {
    "device": pl.String,
    **_TIMES,
    **dict.fromkeys(("cause", "evidence"), pl.String),
    **dict.fromkeys(("step", "loop", "loop_step"), pl.Int64),
    "next_operation": pl.String,
    **_PLACE,
}
_TRAITS: _Schema = {"family": pl.String, "pass": pl.String, "file": pl.String, "line": pl.Int64, "function": pl.String}
_HOST: _Schema = {
    **_TIMES,
    **dict.fromkeys(("kind", "name", "label"), pl.String),
    **dict.fromkeys(("pid", "tid", "step", "loop", "loop_step"), pl.Int64),
}
_LAUNCHES: _Schema = {
    "device": pl.String,
    **_TIMES,
    **dict.fromkeys(("kind", "name", "short_name"), pl.String),
    "stream": pl.Int64,
    **dict.fromkeys(("grid", "block"), pl.List(pl.Int64)),
    **dict.fromkeys(("size_bytes", "step", "loop", "loop_step"), pl.Int64),
    "in_window": pl.Boolean,
    **_TRAITS,
    "launch_call": pl.String,
    **dict.fromkeys(("launch_start_ns", "launch_duration_ns"), pl.Int64),
    **_PLACE,
}


def _range_paths(detail: Detail, thread: Ints, times_ns: Ints) -> tuple[pl.Series, pl.Series]:
    """The paths, and the innermost labels. A thread that is in no range takes those of another in its stream group."""
    ranges = detail.ranges.select("start_ns", "end_ns", "thread", range_name())
    groups = detail.threads.drop_nulls("leader").group_by("leader", maintain_order=True).agg("thread")["thread"]
    tree = ThreadRanges(ranges, groups.to_list())
    rows = tree.rows_at(thread, times_ns)
    inside, paths = rows != NO_RANGE, pl.Series([[]], dtype=_PATH)
    paths = pl.concat([paths, tree.paths(rows[inside], ranges["name"])]) if inside.any() else paths
    labels = detail.ranges["label"].gather(pl.Series(rows).replace(NO_RANGE, None)).cast(pl.String)
    return paths.gather(np.cumsum(inside) * inside), labels


def _with_places(detail: Detail, events: pl.DataFrame) -> pl.DataFrame:
    """From `thread` and `at_ns`, which are null where there is no launch record."""
    known = events.select(pl.col("thread", "at_ns").fill_null(_NOBODY))
    paths, labels = _range_paths(detail, column(known, "thread"), column(known, "at_ns"))
    events = events.join(detail.threads.select("thread", "pid", "tid"), on="thread", how="left", maintain_order="left")
    return events.with_columns(range=paths.list.last(), range_path=paths, range_label=labels)


def _calls_at(detail: Detail, rows: Ints) -> pl.DataFrame:
    wanted = pl.Series(rows)
    return detail.calls.select(pl.col("start_ns", "end_ns", "thread", "name").gather(wanted.set(wanted < 0, None)))


def _step_at(gpu: GpuDetail, times_ns: Ints) -> pl.Series:
    after = pl.Series(np.searchsorted(gpu.step_edges_ns, times_ns, "right"))
    return after.set((after == 0) | (after == len(gpu.step_edges_ns)), None) - 1 + gpu.first_step


def _loop_steps_at(gpu: GpuDetail, times_ns: Ints) -> pl.DataFrame:
    """`loop` and `loop_step`, which every step of every loop has."""
    loop, step = np.zeros((2, len(times_ns)), dtype=np.int64)
    for own in gpu.loops:
        inside = (times_ns >= own.start_ns[0]) & (times_ns < own.end_ns)
        loop[inside], step[inside] = own.loop, own.first + np.searchsorted(own.start_ns, times_ns[inside], "right") - 1
    return pl.DataFrame({"loop": loop, "loop_step": step}).select(pl.when(pl.col("loop") > 0).then(pl.all()))


def _dimensions(name: str, factors: tuple[int, ...]) -> pl.Expr:
    packed, limits = pl.col(name), (*factors[1:], 2**63 - 1)
    sizes = [packed % above // factor for factor, above in zip(factors[:3], limits, strict=False)]
    return pl.when(sizes[0] > 0).then(pl.concat_list(sizes)).alias(name)


def _in_schema(detail: Detail, parts: list[pl.DataFrame], schema: _Schema) -> pl.DataFrame:
    if not parts:
        return pl.DataFrame(schema=schema)
    events = _with_places(detail, pl.concat(parts)).select(*schema).cast(pl.Schema(schema))
    return events.sort("device", "start_ns", maintain_order=True)


def launches_frame(detail: Detail) -> pl.DataFrame:
    parts, kinds = [], pl.Series([kind.name.lower() for kind in OpKind])
    for number, gpu in enumerate(detail.gpus):
        ops, calls = gpu.ops, _calls_at(detail, column(gpu.ops, "call"))
        traits = (
            detail.follow_up.launch_traits(number)
            if detail.follow_up
            else pl.DataFrame(schema=_TRAITS).clear(ops.height)
        )
        launches = ops.select(
            "start_ns",
            "stream",
            pl.col("size_bytes").replace(0, None),
            *traits,
            _dimensions("grid", GRID_FACTORS),
            _dimensions("block", BLOCK_FACTORS),
            *detail.op_names[ops["name"]],
            *_loop_steps_at(gpu, column(ops, "start_ns")),
            calls["thread"],
            device=pl.lit(gpu.key),
            duration_ns=pl.col("end_ns") - pl.col("start_ns"),
            kind=kinds.gather(ops["kind"]),
            step=_step_at(gpu, column(ops, "start_ns")),
            in_window=gpu.window.hold_start,
            launch_call=calls["name"],
            launch_start_ns=calls["start_ns"],
            launch_duration_ns=calls["end_ns"] - calls["start_ns"],
            at_ns=calls["start_ns"],
        )
        parts.append(launches)
    return _in_schema(detail, parts, _LAUNCHES)


def gaps_frame(detail: Detail) -> pl.DataFrame:
    parts = []
    for gpu in detail.gpus:
        for reason in IDLE_REASONS:
            if not len(gaps := gpu.window.clip(gpu.ledger.pieces[reason])):
                continue
            calls = _calls_at(detail, gpu.ledger.calls_behind(reason, gaps, gpu.ops))
            frame = pl.DataFrame({"start_ns": gaps.start_ns, "duration_ns": gaps.length_ns}).with_columns(
                calls["thread"],
                *_loop_steps_at(gpu, gaps.start_ns),
                device=pl.lit(gpu.key),
                cause=pl.lit(reason.cause.value),
                evidence=pl.lit(reason.text),
                step=_step_at(gpu, gaps.start_ns),
                next_operation=detail.op_names["short_name"].gather(column(gpu.ops, "name")[gaps.tag]),
                at_ns=calls["start_ns"] if reason in PLACED_BY_CALL else pl.Series(gaps.start_ns + gaps.length_ns // 2),
            )
            parts.append(frame)
    return _in_schema(detail, parts, _GAPS)


def host_frame(detail: Detail) -> pl.DataFrame:
    """Steps are those of the first GPU that has a loop, at the time that the event begins."""
    if not (gpu := next((own for own in detail.gpus if own.loops), detail.gpus[0] if detail.gpus else None)):
        return pl.DataFrame(schema=_HOST)
    kinds = {
        "cuda": detail.calls,
        "range": detail.ranges,
        "os": detail.os_calls,
        "mpi": detail.mpi_calls,
        "profiler": detail.overhead,
    }
    events = pl.concat(
        frame.select(
            "start_ns",
            "thread",
            pl.col("name").cast(pl.String),
            label=pl.col("label" if kind == "range" else "name").cast(pl.String),
            duration_ns=pl.col("end_ns") - pl.col("start_ns"),
            kind=pl.lit(kind),
        )
        for kind, frame in kinds.items()
    ).sort("start_ns", maintain_order=True)
    start_ns = column(events, "start_ns")
    events = events.with_columns(*_loop_steps_at(gpu, start_ns), step=_step_at(gpu, start_ns))
    events = events.join(detail.threads.select("thread", "pid", "tid"), on="thread", how="left", maintain_order="left")
    return events.select(*_HOST).cast(pl.Schema(_HOST))


def steps_frame(detail: Detail) -> pl.DataFrame:
    if (steps := detail.steps) is None:
        return pl.DataFrame(schema={"step": pl.Int64, **_TIMES, **{f"{cause}_ns": pl.Int64 for cause in Cause}})
    times_ns = {f"{cause}_ns": time_ns for cause, time_ns in steps.times_ns.items()}
    frame = pl.DataFrame({"start_ns": steps.start_ns, "duration_ns": steps.duration_ns, **times_ns})
    return frame.select((pl.int_range(pl.len()) + steps.first).alias("step"), pl.all())
