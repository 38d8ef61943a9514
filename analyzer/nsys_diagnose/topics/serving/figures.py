"""The figures of token generation: rates, step times and ledgers for prefill and decode."""

from typing import get_args

import numpy as np
import polars as pl

from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import Ints, column, columns, count_between, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.events.launches import NO_THREAD
from nsys_diagnose.findings.ledger_rule import Needs
from nsys_diagnose.model.ledger import bottleneck_of
from nsys_diagnose.model.serving import BatchPoint, Generation, Serving, StepKind, StepsOfKind
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.generation import TokenSteps
from nsys_diagnose.program.graphs import graph_starts_ns
from nsys_diagnose.program.window import GpuWindow
from nsys_diagnose.topics.serving.host_time import HOST_REASONS, host_time
from nsys_diagnose.topics.serving.prefill_interference import stolen_by_prefills
from nsys_diagnose.topics.serving.step_work import decode_bytes, prefill_mfu

MAX_POINTS = 300  # of each kind; the chart shows no more
DIGITS = 4
_DECODING = pl.col("decode_requests").fill_null(pl.when(pl.col("kind") == "mixed").then(0))
_TOKENS = (pl.col("prefill_tokens") + _DECODING).alias("tokens")
_REQUESTS = (pl.col("prefill_requests") + _DECODING).alias("requests")


def _p99_ns(times_ns: Ints) -> int:
    return int(np.quantile(times_ns, 0.99, method="higher"))


def generation(gpu: GpuWindow, tokens: TokenSteps) -> Generation | None:
    if not len(tokens.token_ns):
        return None
    mean_ns, decodes = float(tokens.token_ns.mean()), pl.col("kind") == "decode"
    count, prefill_ns = tokens.steps.filter(decodes).height, (tokens.prefill - tokens.waits).total_ns
    prefills = tokens.steps.with_columns(run=decodes.cum_sum()).filter(~decodes)
    first_ns = column(prefills, "done_ns") - column(prefills, "launch_ns")
    runs = prefills.group_by("run").agg(pl.col("launch_ns").min(), pl.col("done_ns").max())
    from_ns, to_ns = columns(runs, "launch_ns", "done_ns")
    has_any = prefills.height > 0
    return Generation(
        evidence=tokens.evidence,
        token_ns=round(mean_ns),
        token_p50_ns=round(float(np.median(tokens.token_ns))),
        token_p99_ns=_p99_ns(tokens.token_ns),
        tokens_per_s=round(units.SECOND / max(mean_ns, 1), 2),
        decode_steps=count,
        decode_bottleneck=bottleneck_of(gpu.ledger.within(tokens.decode)),
        request_count=int(prefills["prefill_requests"].fill_null(1).sum()) or None,
        first_token_ns=round(float(first_ns.mean())) if has_any else None,
        first_token_max_ns=int((to_ns - from_ns - tokens.waits.covered_between(from_ns, to_ns)).max())
        if has_any
        else None,
        prefill_share=round(prefill_ns / (prefill_ns + int(tokens.steps.filter(decodes)["time_ns"].sum())), DIGITS)
        if has_any
        else None,
        prefill_bottleneck=bottleneck_of(
            gpu.ledger.within(tokens.spans("prefill" if tokens.of("prefill").height else "mixed"))
        )
        if has_any
        else None,
    )


def _gpu_count(run: Needs, gpu: GpuWindow, tokens: TokenSteps) -> int | None:
    """The GPUs that work on the same tokens: its process's own, or all ranks if they exchange data in each step."""
    if gpu.ops_of(OpKind.COLLECTIVE).is_empty():
        return sum(not set(other.timeline.pids).isdisjoint(gpu.timeline.pids) for other in run.window.gpus)
    counts = tokens.steps.select("prefill_tokens", "decode_requests")
    others = [own.tokens.steps.select(counts.columns) for own in run.window.gpus if own.tokens and own is not gpu]
    if any(own.height == counts.height and not own.equals(counts) for own in others):
        return 1 + sum(own.equals(counts) for own in others)  # ranks with requests of their own, as for DP attention
    return run.capture.world_size or (len(run.timeline.gpus) if len(run.timeline.gpus) > 1 else None)


def _mean(steps: pl.DataFrame, amount: pl.Expr) -> float | None:
    values = steps.select(amount).to_series()
    return None if values.null_count() else float(values.sum() / len(values))


def _row(run: Needs, gpu: GpuWindow, tokens: TokenSteps, kind: StepKind, gpu_count: int | None) -> StepsOfKind:
    steps, ledger_ns = tokens.of(kind), gpu.ledger.within(tokens.spans(kind))
    times_ns, each, requests = column(steps, "time_ns"), _mean(steps, _TOKENS), _mean(steps, _REQUESTS)
    graphs = count_between(
        graph_starts_ns(gpu.timeline, run.timeline.host.calls), *columns(steps, "start_ns", "end_ns")
    )
    rate = each / max(times_ns.mean(), 1) * units.SECOND / gpu_count if each and gpu_count else None
    return StepsOfKind(
        kind=kind,
        count=steps.height,
        step_ns=round(float(times_ns.mean())),
        p50_ns=round(float(np.median(times_ns))),
        p99_ns=_p99_ns(times_ns),
        requests=requests and round(requests, 2),
        tokens=each and round(each, 2),
        tokens_per_s_per_gpu=rate and round(float(rate), 2),
        ledger_ns={cause.value: time_ns for cause, time_ns in ledger_ns.items()},
        bottleneck=bottleneck_of(ledger_ns),
        graph_launches=round(float(graphs.mean()), 2),
    )


def _points(tokens: TokenSteps, kind: StepKind) -> list[BatchPoint]:
    sizes = tokens.of(kind).group_by(_TOKENS).agg(pl.len(), pl.col("time_ns").mean()).drop_nulls()
    rows = sizes.sort("len", "tokens", descending=True).head(MAX_POINTS).sort("tokens").iter_rows()
    return [BatchPoint(kind=kind, tokens=size, count=count, step_ns=round(mean_ns)) for size, count, mean_ns in rows]


def _host_ns(run: Needs, gpu: GpuWindow, timed: Spans) -> dict[str, int]:
    idle = []
    for reason in HOST_REASONS:
        if len(spans := gpu.ledger.pieces[reason] & timed):
            late = groups(gpu.threads_behind(reason, spans, run.timeline.host.calls))
            idle += [(thread, spans[rows]) for thread, rows in late if thread != NO_THREAD]
    return host_time(run.timeline, idle)


def serving(run: Needs, gpu: GpuWindow, tokens: TokenSteps) -> Serving:
    kinds = [kind for kind in get_args(StepKind) if tokens.of(kind).height]
    gpu_count, timed = _gpu_count(run, gpu, tokens), tokens.steps.filter("timed")
    decoded = _mean(timed, pl.col("decode_requests")) if timed.height else None
    rate = (
        decoded * timed.height / max(int(timed["time_ns"].sum()), 1) * units.SECOND / gpu_count
        if decoded and gpu_count
        else None
    )
    stolen, size, mfu = stolen_by_prefills(tokens), decode_bytes(run), prefill_mfu(run, gpu_count)
    mbu = size and size.roof_share(float(tokens.token_ns.mean()))
    return Serving(
        evidence=tokens.evidence,
        kinds=tuple(_row(run, gpu, tokens, kind, gpu_count) for kind in kinds),
        by_batch=tuple(point for kind in kinds for point in _points(tokens, kind)),
        gpu_count=gpu_count,
        output_tokens_per_s_per_gpu=rate and round(rate, 2),
        speculates=tokens.speculates,
        stolen_ns=stolen.time_ns if stolen else None,
        stolen_share=round(stolen.share, DIGITS) if stolen else None,
        weight_bytes=size.weight_bytes if size else None,
        kv_cache_bytes=size.kv_cache_bytes if size else None,
        bytes_source=size.source if size else None,
        decode_mbu=round(mbu, DIGITS) if mbu else None,
        prefill_mfu=round(mfu[0], DIGITS) if mfu else None,
        flops_source=mfu[1] if mfu else None,
        host_ns=_host_ns(run, gpu, Spans.merge(map(tokens.spans, kinds))) if tokens.is_marked else {},
    )
