"""What each place in the user's code costs, and which places lie behind a finding."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from nsys_diagnose.core.arrays import Flags, column, groups
from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.findings.rule import MAJORITY_SHARE, Detection, TraceNeeds
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import savings_of, work_of
from nsys_diagnose.model.lines import CodePlace, FindingPlace, Line
from nsys_diagnose.topics.lines.locating import NO_PLACE, Places, locate
from nsys_diagnose.topics.lines.moments import spread_moments

MAX_LINES = 20
MIN_LINE_SHARE = 0.005  # of the window; less is a handful of moments
MAX_PLACES, MIN_PLACE_SHARE = 3, 0.1  # of a finding
MIN_MOMENTS = 5  # fewer are anecdote


@dataclass(frozen=True)
class LineCosts:
    _moments: pl.DataFrame
    _places: Places

    def _times_ns(self, chosen: Flags) -> dict[CodePlace, float]:
        """A sample with no backtrace gives its weight to the others of its cause."""
        numbers, distinct = self._places.numbers, self._places.distinct
        moments = self._moments.with_columns(told=pl.Series(~self._places.lacks_backtrace)).filter(chosen)
        weight_ns = pl.col("weight_ns") * (pl.col("told") / pl.col("told").mean().over("cause", "lasts")).fill_nan(1)
        placed, weights_ns = numbers[chosen] != NO_PLACE, column(moments.select(weight_ns), "weight_ns")
        times_ns = np.bincount(numbers[chosen][placed], weights_ns[placed], len(distinct))
        return {place: float(time_ns) for place, time_ns in zip(distinct, times_ns, strict=True) if time_ns}

    @property
    def has_code(self) -> bool:
        """Whether the trace shows any code, beyond the names of ranges."""
        return any(place.origin != "range" for place in self._places.distinct)

    def table(self, window_ns: int) -> tuple[Line, ...]:
        busy = self._moments["busy"].to_numpy()
        gpu_ns, idle_ns = self._times_ns(busy), self._times_ns(~busy)
        lines = (
            Line(place=place, gpu_ns=round(gpu_ns.get(place, 0)), idle_ns=round(idle_ns.get(place, 0)))
            for place in gpu_ns | idle_ns
        )
        costly = [line for line in lines if line.gpu_ns + line.idle_ns >= MIN_LINE_SHARE * window_ns]
        return tuple(sorted(costly, key=lambda line: -line.gpu_ns - line.idle_ns)[:MAX_LINES])

    def _of(self, detection: Detection) -> Flags:
        """The moments in a finding's time or, for one on kernels, in those kernels."""
        moments, proposed = self._moments, detection.recommendation
        if (cost := detection.cost) is None:
            # One pointwise kernel serves all of a model, so only the grids that the fix changes count.
            grids = grouped((saving.name, saving.grid) for saving in savings_of(proposed.fixes))
            launches = zip(moments["kernel"], moments["grid"], strict=True)
            changed = pl.Series([grid in grids.get(name, ()) for name, grid in launches], dtype=pl.Boolean)
            listed = pl.col("kernel").is_in(proposed.kernels).fill_null(False) if proposed.kernels else pl.lit(True)
            named = pl.lit(changed) if grids else listed
            chosen = moments.select((pl.col("cause") == Cause.COMPUTE) & named).to_series().to_numpy().copy()
            for index, rows in groups(column(moments, "gpu")) if proposed.only_in is not None else ():
                chosen[rows] &= (
                    (proposed.only_in or {}).get(index, Spans.of()).contains(column(moments, "time_ns")[rows])
                )
            return chosen
        chosen = np.zeros(moments.height, dtype=np.bool_)
        for gpu in cost.window.gpus:
            for cause in cost.causes:
                own = moments.with_row_index().filter(gpu=gpu.index, cause=cause.value).sort("time_ns")
                times_ns = column(own, "time_ns")
                inside = cost.part(gpu, cause, Spans.union(times_ns, times_ns + 1)).contains(times_ns)
                chosen[column(own, "index")[inside]] = True
        return chosen

    def behind(self, detection: Detection) -> tuple[FindingPlace, ...]:
        if work_of(detection.recommendation.fixes) != 1:
            return ()  # another batch changes every line
        if (chosen := self._of(detection) & ~self._places.lacks_backtrace).sum() < MIN_MOMENTS:
            return ()
        total_ns = column(self._moments, "weight_ns")[chosen].sum()
        places = (
            FindingPlace(place=own, share=round(float(ns / total_ns), 2)) for own, ns in self._times_ns(chosen).items()
        )
        # Code says more than a range, whose share may be that of the moments with no sample.
        ranked = sorted(places, key=lambda own: (own.place.origin == "range", -own.share))
        if all(own.place.origin == "range" for own in ranked) and sum(own.share for own in ranked) < MAJORITY_SHARE:
            return ()  # ranges that hold a small part would point away from the rest
        return tuple(own for own in ranked if own.share >= MIN_PLACE_SHARE)[:MAX_PLACES]


def line_costs(run: TraceNeeds) -> LineCosts | None:
    if run.lost.too_many or (moments := spread_moments(run.window, run.timeline.host.calls)) is None:
        return None
    is_python = run.program.framework.is_python or not run.timeline.python_samples.is_empty()
    return LineCosts(moments, locate(run.timeline, moments, is_python, moments["dispatching"].to_numpy()))
