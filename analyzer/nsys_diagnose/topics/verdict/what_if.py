"""The answer to --what-if, and how well the replay reproduces the trace."""

from dataclasses import replace
from typing import Protocol

import polars as pl

from nsys_diagnose.catalogue.kernel_names import short_names
from nsys_diagnose.core import units
from nsys_diagnose.core.arrays import categories
from nsys_diagnose.findings import names
from nsys_diagnose.findings.names import sync_site_text
from nsys_diagnose.hardware.lookup import gpu_named
from nsys_diagnose.model.errors import OptionError, listed
from nsys_diagnose.model.fixes import PROJECTIONS, Change, Fix, FixKind, work_of
from nsys_diagnose.model.redaction import clipped
from nsys_diagnose.model.result import ReplayCheck, WhatIf
from nsys_diagnose.model.speedup import Speedup
from nsys_diagnose.model.trace import COMPUTE_KINDS
from nsys_diagnose.program.copies import DURATION_NS
from nsys_diagnose.program.window import Window
from nsys_diagnose.replay.gains import DIGITS, speedup_range, step_after_ns
from nsys_diagnose.replay.predict import Replay
from nsys_diagnose.topics.projections.move import Declined, Target
from nsys_diagnose.topics.projections.projector import Projection, Projector
from nsys_diagnose.topics.verdict.verdict import VerdictNeeds


class WhatIfNeeds(VerdictNeeds, Protocol):
    projector: Projector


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


def _target(fixes: tuple[Fix, ...]) -> Target | None:
    asked = {fix.kind: fix for fix in fixes if fix.kind in PROJECTIONS}
    if len(asked) < sum(fix.kind in PROJECTIONS for fix in fixes):
        raise OptionError("a what-if can have only one each of gpu, batch and gpus; run it once for each value")
    gpu, batch, gpus = map(asked.get, PROJECTIONS)
    target = Target(
        gpu_named(gpu.target) if gpu else None, batch.factor if batch else 1, int(gpus.factor) if gpus else None
    )
    return target if asked else None


def refuse_unanswerable(run: WhatIfNeeds, fixes: tuple[Fix, ...]) -> None:
    """Called before the rules, so that a mistyped name does not cost a whole diagnosis."""
    if not fixes:
        return
    if run.replay is None:
        raise OptionError("a what-if needs a trace with GPU work; run without it to see how to capture again")
    if run.lost.lacks_graph_nodes:
        raise OptionError("a what-if cannot be predicted: kernels of CUDA graphs are probably missing; capture again")
    if run.lost.too_many:
        share = units.percent(run.lost.share)
        raise OptionError(f"a what-if cannot be predicted: {share} of the records are lost; capture again")
    for fix in filter(run.replay.matches_nothing, fixes):
        raise _refusal(fix, run.replay)
    _target(fixes)
    if not run.replay.trusted:
        missed, carried = units.percent(abs(run.replay.error)), units.percent(max(run.replay.carried_share, 0))
        how = (
            f"no dependency explains {carried} of its critical path"
            if run.replay.reproduces
            else f"it misses the trace by {missed}"
        )
        raise OptionError(
            f"a what-if cannot be predicted: the replay is not trusted, since {how}; try another --window"
        )


def _projected(run: WhatIfNeeds, target: Target, fixes: tuple[Change, ...]) -> tuple[Projection, Speedup, float | None]:
    """Also gives the scaling efficiency."""
    assert run.replay
    projector = run.projector
    try:
        projection = projector.project(target)
        speedup = projector.speedup(projection, fixes)
    except Declined as why:
        raise OptionError(f"this what-if cannot be predicted, because {why}") from None
    if not target.gpus:
        return projection, speedup, None
    alone = projector.project(replace(target, gpus=None)).change
    efficiency = speedup.expected * run.replay.time_left((*fixes, alone)) * projector.base.ranks / target.gpus
    return projection, speedup, round(efficiency, DIGITS)


def answer_what_if(run: WhatIfNeeds, fixes: tuple[Fix, ...]) -> WhatIf | None:
    if not fixes or (replay := run.replay) is None:
        return None
    plain, target = tuple(fix for fix in fixes if fix.kind not in PROJECTIONS), _target(fixes)
    projection, speedup, efficiency = (
        _projected(run, target, plain) if target else (None, speedup_range(replay, plain), None)
    )
    changes: tuple[Change, ...] = (*plain, projection.change) if projection else plain
    step_ns = step_after_ns(run.window, speedup)
    return WhatIf(
        changes=tuple(map(_shown, fixes)),
        without_effect=tuple(_shown(fix) for fix in plain if fix.factor != 1 and not replay.affects(fix)),
        speedup=speedup,
        step_ns=step_ns and round(step_ns * work_of(changes)),
        next_bottleneck=replay.bottleneck_after(changes).value,
        next_path=replay.path_after(changes),
        known_share=projection.known_share if projection else None,
        fits=projection.fits if projection else None,
        scaling_efficiency=efficiency,
        notes=projection.notes if projection else (),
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
