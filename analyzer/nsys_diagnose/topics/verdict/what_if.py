"""The answer to --what-if, and how well the replay reproduces the trace."""

import polars as pl

from nsys_diagnose.catalogue.kernel_names import short_names
from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import categories
from nsys_diagnose.findings import names
from nsys_diagnose.findings.names import sync_site_text
from nsys_diagnose.model.errors import OptionError, listed
from nsys_diagnose.model.fixes import Fix, FixKind
from nsys_diagnose.model.redaction import clipped
from nsys_diagnose.model.result import ReplayCheck, WhatIf
from nsys_diagnose.model.trace import COMPUTE_KINDS
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import DIGITS, speedup_range, step_after_ns
from nsys_diagnose.replay.predict import Replay
from nsys_diagnose.topics.verdict.verdict import VerdictNeeds


def _refusal(fix: Fix, replay: Replay) -> OptionError:
    if fix.kind == FixKind.SYNC:
        sites = sorted({sync_site_text(site, clipped) for site in replay.sync_sites()})
        return OptionError(f"no sync matches the what-if {str(fix)!r}; the window has {listed(sites) or 'none'}")
    kernels = replay.ops.filter(pl.col("kind").is_in(COMPUTE_KINDS))
    shorts = short_names(categories(kernels["name"]))
    totals = kernels.group_by("name").agg(time_ns=DURATION_NS.sum()).sort("time_ns", "name", descending=True)
    present = listed([shorts[name] for name in totals["name"]]) or "none"
    return OptionError(f"no kernel matches the what-if {str(fix)!r}; the window has {present}")


def _shown(fix: Fix) -> str:
    return names.private(fix.shown(False), fix.shown(True))


def refuse_unanswerable(run: VerdictNeeds) -> None:
    """Called before the rules, so that a mistyped name does not cost a whole diagnosis."""
    if not run.fixes:
        return
    if run.replay is None:
        raise OptionError("a what-if needs a trace with GPU work; run without it to see how to capture again")
    if run.lost.lacks_graph_nodes:
        raise OptionError("a what-if cannot be predicted: kernels of CUDA graphs are probably missing; capture again")
    if run.lost.too_many:
        share = units.percent(run.lost.share)
        raise OptionError(f"a what-if cannot be predicted: {share} of the records are lost; capture again")
    for fix in filter(run.replay.matches_nothing, run.fixes):
        raise _refusal(fix, run.replay)


def answer_what_if(window: Window, replay: Replay | None, fixes: tuple[Fix, ...]) -> WhatIf | None:
    if not fixes or replay is None:
        return None
    speedup = speedup_range(replay, fixes)
    return WhatIf(
        changes=tuple(map(_shown, fixes)),
        without_effect=tuple(_shown(fix) for fix in fixes if fix.factor != 1 and not replay.affects(fix)),
        speedup=speedup,
        step_ns=step_after_ns(window, speedup),
        next_bottleneck=replay.bottleneck_after(fixes).value,
    )


def replay_check(window: Window, replay: Replay | None) -> ReplayCheck | None:
    if replay is None:
        return None
    return ReplayCheck(
        error=round(replay.error, DIGITS) + 0.0,  # adding zero turns -0.0 into 0.0
        carried_share=round(max(replay.carried_share, 0.0), DIGITS),
        operation_count=replay.ops.height,
        window_share=round(replay.sampled_ns / window.total_ns, DIGITS),
        trusted=replay.trusted,
    )
