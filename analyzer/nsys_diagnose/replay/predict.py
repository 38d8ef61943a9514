"""Replay the window with and without a change, and turn the difference into a speed-up with a range."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Literal

import polars as pl

from nsys_diagnose.core.mappings import grouped
from nsys_diagnose.core.parts import Parts
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.sync_sites import SyncSite
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import Fix
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.model.result import Speedup
from nsys_diagnose.program.pacing import Pace
from nsys_diagnose.program.window import Stretch, Window
from nsys_diagnose.replay.critical_path import CriticalPath
from nsys_diagnose.replay.scenarios import EXPECTED, OPTIMISTIC, PESSIMISTIC, THOROUGH, Scenario
from nsys_diagnose.replay.stretch import MIN_TIME_LEFT, StretchReplay

MODEL_MARGIN = 0.05  # of the saving or of the time left, whichever is less: for effects that no edge captures
RUN_NOISE = 0.01  # two runs of one program differ by about this much, so no range is narrower
MAX_TRUSTED_ERROR = 0.1  # a replay that misses the trace by more has the wrong dependencies
MAX_CARRIED_SHARE = 0.3  # with more of the critical path copied from the record, the model is not doing the work
# Whoever makes a fix goes on with it until what is left of the problem is small beside the rest of the step.
MAX_LEFT_OVER_RATIO = 1.35
MAX_RANGE_RATIO = 2  # a range whose top is further from its bottom says no more than a ceiling does
DIGITS = 4  # decimals kept; finer than any prediction is good to
MAX_STRETCHES = 6  # the longest are replayed, and stand for the rest


def _whole_loops(window: Window) -> Iterator[Window]:
    """The stretches, but a loop and its pauses as one: work that is moved out of a pause can run beside the steps."""
    runs: list[list[Stretch]] = []
    for stretch in window.stretches:
        last, segment = runs[-1][-1].segment if runs else None, stretch.segment
        if last and last.number and (last.number, last.span.end_ns) == (segment.number, segment.span.start_ns):
            runs[-1].append(stretch)
        else:
            runs.append([stretch])
    for run in runs:
        by_gpu = grouped((gpu.index, gpu) for stretch in run for gpu in stretch.window.gpus).values()
        busiest = [max(parts, key=lambda gpu: gpu.step_count) for parts in by_gpu]
        hulls = (Parts.of(*(gpu.span for gpu in parts)).hull for parts in by_gpu)
        yield Window([replace(gpu, parts=Parts.of(hull)) for gpu, hull in zip(busiest, hulls, strict=True)])


class Replay:
    """The window's loops, passes and pauses, ready to be run under any set of fixes. Each counts by its time."""

    def __init__(
        self, timeline: Timeline, ledgers: list[Ledger], activity: HostActivity, window: Window, pace: Pace | None
    ) -> None:
        windows = sorted(_whole_loops(window), key=lambda own: -own.working_ns)[:MAX_STRETCHES]
        main_loop = window.leader and window.leader.loop
        self.stretches = [
            StretchReplay(
                timeline, ledgers, activity, own, pace if own.leader and own.leader.loop is main_loop else None
            )
            for own in windows or [window]
        ]
        self._total_ns = sum(max(own.window.working_ns, 1) for own in self.stretches)
        self.error = self._mean(lambda own: own.error)
        """The unchanged replay's time over the measured time, less one."""
        self.carried_share = self._mean(lambda own: own.carried_share)
        """The share of the critical path that is delay copied from the trace, because no dependency explains it."""

    def _share_of(self, stretch: StretchReplay) -> float:
        return max(stretch.window.working_ns, 1) / self._total_ns

    def _mean(self, value: Callable[[StretchReplay], float]) -> float:
        return sum(value(own) * self._share_of(own) for own in self.stretches)

    @property
    def trusted(self) -> bool:
        return self._mean(lambda own: abs(own.error)) <= MAX_TRUSTED_ERROR and self.carried_share <= MAX_CARRIED_SHARE

    @property
    def ops(self) -> pl.DataFrame:
        """Those that are replayed."""
        return pl.concat(own.sample.ops for own in self.stretches)

    @property
    def sampled_ns(self) -> int:
        return sum(max(span.length_ns, 0) for own in self.stretches for span in own.sample.spans.values())

    def sampled_share(self, cause: Cause) -> float:
        """The share of the window that this cause would have, if the window were like the replayed steps."""
        return self._mean(lambda own: own.sampled_share(cause))

    def time_left(self, fixes: tuple[Fix, ...], scenario: Scenario = EXPECTED) -> float:
        """The time after the fixes, as a share of the unchanged replay's, so that the model's bias cancels."""
        return self._mean(lambda own: own.time_left(fixes, scenario))

    def predict(self, fixes: tuple[Fix, ...]) -> tuple[float, float, float]:
        """The expected speed-up, and the bottom and the top of its range."""
        views = [self.time_left(fixes, scenario) for scenario in (EXPECTED, PESSIMISTIC, OPTIMISTIC)]
        if views[1] > MAX_LEFT_OVER_RATIO * views[0]:
            views[1] = min(views[1], max(self.time_left(fixes, THOROUGH), MAX_LEFT_OVER_RATIO * views[0]))
        if all(fix.factor >= 1 for fix in fixes):  # taking work away cannot slow a run down
            views = [min(view, 1) for view in views]
        expected = views[0]
        doubt = MODEL_MARGIN + abs(self.error) + self.carried_share / 2
        margin = doubt * min(abs(1 - expected), expected) + RUN_NOISE * expected
        longest, shortest = max(views) + margin, max(min(views) - margin, min(views) / 2)
        if expected < 1 - MODEL_MARGIN / 2:
            longest = min(longest, 1)  # at worst, a fix with a clear gain gains nothing
        shortest *= 1 - min(max(self.carried_share, 0), 1) / 2  # an unexplained delay may go away with the fix
        least = self._mean(lambda own: own.least_left(fixes, OPTIMISTIC)) * (1 - RUN_NOISE)
        shortest = max(shortest, min(least, expected))
        return 1 / expected, 1 / longest, 1 / shortest

    def affects(self, fix: Fix) -> bool:
        return any(own.affects(fix) for own in self.stretches)

    def compute_left(self, fixes: tuple[Fix, ...]) -> float:
        """Kernel time after the fixes, as a share of that before."""
        before = self._mean(lambda own: own.window.share(Cause.COMPUTE))
        return self._mean(lambda own: own.window.share(Cause.COMPUTE) * own.compute_left(fixes)) / (before or 1)

    def bottleneck_after(self, fixes: tuple[Fix, ...], estimated: Iterable[tuple[Cause, float]] = ()) -> Cause:
        """What most of the critical path consists of once the fixes are made.

        `estimated` are further changes that are not replayed, each with its speed-up and the cause that it shortens.
        """
        times, estimated = Counter[Cause](), list(estimated)
        for own in self.stretches:
            left = own.time_left(fixes) * self._share_of(own)
            times.update({cause: share * left for cause, share in own.limits_after(fixes, estimated).items()})
        # No fix shortens the profiler's time or a sync's return.
        return max((cause for cause in Cause if cause not in (Cause.SYNC, Cause.PROFILER)), key=times.__getitem__)

    def critical_path(self) -> CriticalPath:
        """Of the run as it is."""
        paths = [(own.critical_path(), self._share_of(own)) for own in self.stretches] if self.trusted else []
        return CriticalPath.mean(paths)

    def matches_nothing(self, fix: Fix) -> bool:
        """Whether a fix names a kernel or a sync that the replayed steps do not have."""
        return all(own.matches_nothing(fix) for own in self.stretches)

    def sync_sites(self) -> set[SyncSite]:
        return {site for own in self.stretches for site in own.sync_sites()}


def rounded(expected: float, low: float, high: float, method: Literal["replay", "estimate", "ceiling"]) -> Speedup:
    return Speedup(expected=round(expected, DIGITS), low=round(low, DIGITS), high=round(high, DIGITS), method=method)


def ceiling(most: float) -> Speedup:
    return rounded(most, 1.0, most, "ceiling")


def narrow_or_ceiling(speedup: Speedup, most: float) -> Speedup:
    return ceiling(most) if speedup.high > MAX_RANGE_RATIO * speedup.low else speedup


def replayed_speedup(replay: Replay, fixes: tuple[Fix, ...]) -> Speedup:
    return rounded(*replay.predict(fixes), "replay")


def estimated_speedup(window: Window, savings_ns: tuple[float, float, float], same_compute: bool = True) -> Speedup:
    """For a change that the replay cannot make: from its pessimistic, expected and optimistic saving, summed over GPUs.

    With the `same_compute`, the busiest GPU's kernels still take their time.
    """
    least = max(window.busiest_share if same_compute else 0, MIN_TIME_LEFT)
    low, expected, high = (
        1 / min(max(1 - float(time_ns) / max(window.working_ns, 1), least), 1) for time_ns in savings_ns
    )
    return narrow_or_ceiling(rounded(expected, max(low * (1 - RUN_NOISE), 1), high * (1 + RUN_NOISE), "estimate"), high)


def step_after_ns(window: Window, speedup: Speedup) -> int | None:
    return round(window.step_ns * window.working_ns / window.total_ns / speedup.expected) if window.step_ns else None
