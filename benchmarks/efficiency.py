"""Fit what libraries reach on a GPU to published timings, and check projections with each GPU left out of the fit.

python -m benchmarks.efficiency MEASUREMENTS CORPUS [--write]
"""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import click
import msgspec
import numpy as np
import polars as pl
from scipy.optimize import least_squares

from nsys_diagnose import diagnose
from nsys_diagnose.core.arrays import Floats
from nsys_diagnose.core.units import US
from nsys_diagnose.hardware import efficiency
from nsys_diagnose.hardware.efficiency import Curve, Kind, Roofs
from nsys_diagnose.model.trace import Gpu
from nsys_diagnose.topics.projections.move import usable

RUN_TO_RUN = 1.03  # two real runs of one program differ by about this much
MIN_WIDTH, MIN_HEADS, MIN_KEYS = 1024, 16, 256  # smaller problems are no model's main work
TYPICAL_ERROR = 0.1  # residuals beyond this are outliers, and count for less
# There are only a few GPUs, so a slope has to earn its size: one of 1 costs as much as this error on one GPU.
SLOPE_COST = 0.03
SHORT_NS = 10 * US  # timings with no launch this short say nothing of the latency
STREAMED = ("add", "mul", "div", "gelu", "tanh", "pow", "maximum", "_softmax")
TABLE = Path(efficiency.__file__).with_suffix(".toml")
HEADER = """\
# What libraries reach on a GPU, by the kind of work. `python -m benchmarks.efficiency --write` fits it to timings from
# ai-dynamo/aiconfigurator (Apache-2.0) and sitar-lab/NeuSight (MIT). A launch takes
#
#   latency_us + (arithmetic ^ sharpness + traffic ^ sharpness) ^ (1 / sharpness)
#
# where arithmetic is its FLOPs at the share `compute` of the peak, and traffic its bytes at the share `memory` of the
# bandwidth. Those shares hold for a GPU with `balance` FLOPs for each byte and 2 TB/s. For another, `compute` goes
# with the power `by_balance` of its balance over that, and `by_size` of its bandwidth over that; `memory` with
# `by_bandwidth`. `carried` is the part of a shape's distance from the curve that it has on every GPU.
"""


class Timings(NamedTuple):
    """Of one GPU."""

    roofs: Roofs
    flops: Floats
    size_bytes: Floats
    time_ns: Floats


def _layers(folder: Path) -> pl.DataFrame:
    def work(operator: str, inputs: list[list[int]], output: list[int]) -> dict[str, float]:
        flops = 2 * math.prod(output) * inputs[-1][-2] if operator in ("addmm", "bmm") else 0
        return {"flops": float(flops), "size_bytes": 4.0 * sum(map(math.prod, [*inputs, output]))}

    rows = pl.read_parquet(folder / "fp32-layers.parquet").filter(~pl.col("gpu").str.contains("AMD"))
    shapes = rows.select("operator", "inputs", "output").iter_rows()
    return rows.hstack(pl.DataFrame([work(name, json.loads(ins), json.loads(out)) for name, ins, out in shapes]))


def _tables(folder: Path) -> Iterator[tuple[Kind, str, pl.DataFrame]]:
    m, n, k = pl.col("m"), pl.col("n"), pl.col("k")
    products = pl.read_parquet(folder / "matmul.parquet").filter(n >= MIN_WIDTH, k >= MIN_WIDTH)
    for kind, name, precision, size in (
        (Kind.TENSOR_PRODUCT, "bfloat16", "bf16", 2),
        (Kind.FP8_PRODUCT, "fp8", "fp8", 1),
    ):
        work = {"flops": 2.0 * m * n * k, "size_bytes": size * (m + n) * k + 2.0 * m * n}
        yield kind, precision, products.filter(precision=name).with_columns(**work)
    queries, keys, each = pl.col("query_len"), pl.col("kv_len"), 4.0 * pl.col("batch") * pl.col("head_dim")
    attention = pl.read_parquet(folder / "attention.parquet").filter(pl.col("heads") >= MIN_HEADS, keys >= MIN_KEYS)
    flops = each * pl.col("heads") * queries * keys / (1 + (queries > 1))  # a causal mask halves them
    size_bytes = each * (pl.col("heads") * queries + pl.col("kv_heads") * keys)
    yield Kind.ATTENTION, "bf16", attention.with_columns(flops=flops, size_bytes=size_bytes)
    layers = _layers(folder)
    yield Kind.PLAIN_PRODUCT, "fp32", layers.filter(pl.col("flops") > 0)
    yield Kind.STREAMING, "fp32", layers.filter(pl.col("operator").is_in(STREAMED))


def read_timings(folder: Path) -> dict[Kind, dict[str, Timings]]:
    timings: dict[Kind, dict[str, Timings]] = {kind: {} for kind in Kind}
    for kind, precision, table in _tables(folder):
        for rows in table.sort("gpu", "flops", "size_bytes", "time_us").partition_by("gpu"):
            name = rows["gpu"][0]
            found = usable(Gpu("", 0, name=name), precision)
            assert found, f"{name} is not in the table"
            flops, size_bytes, time_us = (rows[key].to_numpy() for key in ("flops", "size_bytes", "time_us"))
            timings[kind][name] = Timings(found[1], flops, size_bytes, time_us * US)
    return timings


def _carried(curve: Curve, by_gpu: list[Timings]) -> float:
    """The slope of one GPU's errors on another's, over the problems that both ran."""
    errors = [
        pl.DataFrame({"flops": own.flops, "size_bytes": own.size_bytes, "gpu": number, "error": _errors(curve, own)})
        for number, own in enumerate(by_gpu)
    ]
    every = pl.concat(errors).group_by("flops", "size_bytes", "gpu").agg(pl.col("error").mean())
    pairs = every.join(every, on=["flops", "size_bytes"]).filter(pl.col("gpu") != pl.col("gpu_right"))
    slope = pairs.select((pl.col("error") * pl.col("error_right")).sum() / (pl.col("error") ** 2).sum()).item()
    return round(min(max(float(slope), 0), 1), 2)


def _errors(curve: Curve, own: Timings) -> Floats:
    return np.log(curve.time_ns(own.roofs, own.flops, own.size_bytes) / own.time_ns)


def fit(kind: Kind, by_gpu: list[Timings]) -> Curve:
    """Every GPU counts the same. What the timings do not tell stays at a guess, which is near the 16-bit products'."""
    balance = math.exp(np.mean([math.log(own.roofs.flops_per_s / own.roofs.bytes_per_s) for own in by_gpu]))
    has_short = any(own.time_ns.min() < SHORT_NS for own in by_gpu)
    has_streaming = any((own.flops / own.size_bytes).min() < balance / 10 for own in by_gpu)
    # Quantising the input, which FP8's timings include, weighs more on a large GPU. Other kinds show no such slope.
    size_cost = SLOPE_COST if kind == Kind.FP8_PRODUCT else 10
    guess = np.array([3, 2, 0.75, 0, 0, 0.8, 0])
    weights = np.array([0.001 if has_short else 1, 0.001, 0.01, SLOPE_COST, size_cost, 0.01, SLOPE_COST])
    weights[5:] = weights[5:] if has_streaming else 10

    def curve(values: Floats) -> Curve:
        latency_us, sharpness, compute, *rest = values.tolist()
        return Curve(latency_us, sharpness, compute, float(f"{balance:.3g}"), *rest)

    def errors(values: Floats) -> Floats:
        parts = [(values - guess) * weights]
        for own in by_gpu:
            error = _errors(curve(values), own)
            parts.append(error / (1 + (error / TYPICAL_ERROR) ** 2) ** 0.25 / math.sqrt(len(error)))
        return np.concatenate(parts)

    best = least_squares(errors, guess, bounds=([1, 1, 0.1, -2, -1, 0.1, -1], [30, 6, 1, 2, 1, 1, 1])).x
    fitted = curve(best.round(3) + 0.0)
    return msgspec.structs.replace(fitted, carried=_carried(fitted, by_gpu))


def fit_all(timings: dict[Kind, dict[str, Timings]], left_out: str = "") -> Mapping[Kind, Curve]:
    return {
        kind: fit(kind, [own for name, own in by_gpu.items() if name != left_out]) for kind, by_gpu in timings.items()
    }


def as_toml(curves: Mapping[Kind, Curve]) -> str:
    tables = (
        f"\n[{kind}]\n" + "".join(f"{key} = {value}\n" for key, value in msgspec.structs.asdict(curve).items())
        for kind, curve in curves.items()
    )
    return HEADER + "".join(tables)


class Outcome(NamedTuple):
    case: str
    change: str
    error: float
    """The prediction over the measurement, less one."""
    holds: bool


def left_out_outcomes(timings: dict[Kind, dict[str, Timings]], corpus: Path) -> Iterator[Outcome]:
    """The GPU that a projection is for is left out: the target or, for another batch, the trace's own."""
    fits = {name: fit_all(timings, name) for name in {name for by_gpu in timings.values() for name in by_gpu}}
    for case in json.loads((corpus / "cases.json").read_text()):
        if not case["name"].startswith("measured-"):
            continue
        trace = corpus / case["inputs"][0]
        traced = diagnose(trace).devices[0].name or ""
        for change, measured in case["expect"]["projects"].items():
            curves = fits[change.removeprefix("gpu=") if change.startswith("gpu=") else traced]
            with patch.object(efficiency, "curves", return_value=curves):
                answer = diagnose(trace, what_if=change).what_if
            assert answer
            holds = answer.speedup.low / RUN_TO_RUN <= measured <= answer.speedup.high * RUN_TO_RUN
            yield Outcome(case["name"], change, answer.speedup.expected / measured - 1, holds)


def _summary(label: str, outcomes: list[Outcome]) -> str:
    mean, held = np.mean([abs(own.error) for own in outcomes]), sum(own.holds for own in outcomes)
    width = np.quantile([abs(math.log(1 + own.error)) for own in outcomes], 0.9)
    return f"| {label} | {len(outcomes)} | {mean:.1%} | {held} | {width:.2f} |"


@click.command()
@click.argument("measurements", type=click.Path(exists=True, path_type=Path))
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--write", is_flag=True, help="Replace the package's curves with the new fit.")
@click.option("--each", is_flag=True, help="Also print each projection.")
def main(measurements: Path, corpus: Path, write: bool, each: bool) -> None:
    timings = read_timings(measurements)
    if write:
        TABLE.write_text(as_toml(fit_all(timings)), encoding="utf-8")
    outcomes = list(left_out_outcomes(timings, corpus))
    for own in outcomes if each else ():
        click.echo(f"{own.case} {own.change}: {own.error:+.1%}{'' if own.holds else ', out of range'}")
    click.echo(
        "| Projection | Count | Mean error | Ranges that hold | Log error of nine in ten |\n|---|--:|--:|--:|--:|"
    )
    for label, start in (("Another GPU", "gpu="), ("Another batch", "batch="), ("All", "")):
        click.echo(_summary(label, [own for own in outcomes if own.change.startswith(start)]))


if __name__ == "__main__":
    main()
