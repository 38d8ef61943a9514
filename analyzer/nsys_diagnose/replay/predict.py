"""Replay the window with and without a change."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import polars as pl

from nsys_diagnose.core.intervals import Spans
from nsys_diagnose.core.mappings import grouped, largest
from nsys_diagnose.core.parts import Parts
from nsys_diagnose.events.build import Timeline
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.sync_sites import SyncSite
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.fixes import Change, Fix, FixKind
from nsys_diagnose.model.ledger import Ledger
from nsys_diagnose.program.pacing import Pace
from nsys_diagnose.program.slow_steps import step_ledgers
from nsys_diagnose.program.window import Stretch, Window
from nsys_diagnose.replay.critical_path import CriticalPath
from nsys_diagnose.replay.scenarios import EXPECTED, Scenario
from nsys_diagnose.replay.stretch import StretchReplay

MAX_TRUSTED_ERROR = 0.1  # a replay that misses the trace by more has the wrong dependencies
MAX_CARRIED_SHARE = 0.3  # with more of the critical path copied from the record, the model is not doing the work
MIN_LIMITING_GAIN = 1.05  # of kernels that are twice as fast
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
        windows = sorted(_whole_loops(window), key=lambda own: -own.elapsed_ns)[:MAX_STRETCHES]
        main_loop = window.leader and window.leader.loop
        self.stretches = [
            StretchReplay(
                timeline, ledgers, activity, own, pace if own.leader and own.leader.loop is main_loop else None
            )
            for own in windows or [window]
        ]
        self._total_ns = sum(max(own.window.elapsed_ns, 1) for own in self.stretches)
        self.error = self._mean(lambda own: own.error)
        """The unchanged replay's time over the measured time, less one."""
        self.carried_share = self._mean(lambda own: own.carried_share)
        """The share of the critical path that is delay copied from the trace, because no dependency explains it."""
        self.window, self._is_thinned = window, timeline.is_thinned

    def _share_of(self, stretch: StretchReplay) -> float:
        return max(stretch.window.elapsed_ns, 1) / self._total_ns

    def _mean(self, value: Callable[[StretchReplay], float]) -> float:
        return sum(value(own) * self._share_of(own) for own in self.stretches)

    @property
    def reproduces(self) -> bool:
        return not self._is_thinned and self._mean(lambda own: abs(own.error)) <= MAX_TRUSTED_ERROR

    @property
    def trusted(self) -> bool:
        return self.reproduces and self.carried_share <= MAX_CARRIED_SHARE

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

    def sampled_share_of(self, spans: Mapping[int, Spans]) -> float:
        """The same for any time, by GPU index."""
        return self._mean(lambda own: own.sampled_share_of(spans))

    def time_left(self, fixes: tuple[Change, ...], scenario: Scenario = EXPECTED) -> float:
        """The time after the fixes, as a share of the unchanged replay's, so that the model's bias cancels."""
        return self._mean(lambda own: own.time_left(fixes, scenario))

    def least_left(self, fixes: tuple[Change, ...]) -> float:
        """A bound on `time_left` that no error of the model moves: the kernels and collectives still have to run."""
        return self._mean(lambda own: own.least_left(fixes))

    def affects(self, fix: Fix) -> bool:
        return any(own.affects(fix) for own in self.stretches)

    def compute_left(self, fixes: tuple[Change, ...]) -> float:
        """Kernel time after the fixes, as a share of that before."""
        before = self._mean(lambda own: own.window.share(Cause.COMPUTE))
        return self._mean(lambda own: own.window.share(Cause.COMPUTE) * own.compute_left(fixes)) / (before or 1)

    def _limits(self, fixes: tuple[Change, ...]) -> dict[Cause, float]:
        """The critical path after the fixes, in shares of the time before them."""
        times = dict.fromkeys(Cause, 0.0)
        for own in self.stretches:
            left = own.time_left(fixes) * self._share_of(own)
            for cause, share in own.limits_after(fixes).items():
                times[cause] += share * left
        return times

    def path_after(self, fixes: tuple[Change, ...]) -> dict[str, float]:
        """The shares of the causes in the critical path once the fixes are made, the largest first."""
        times = {cause.value: float(time) for cause, time in self._limits(fixes).items()}
        shares = ((cause, round(time / (sum(times.values()) or 1), 3)) for cause, time in largest(times, len(times)))
        return {cause: share for cause, share in shares if share > 0}

    def bottleneck_after(self, fixes: tuple[Change, ...]) -> Cause:
        """What most of the critical path consists of once the fixes are made.

        Kernels can fill it with another limit so close behind that faster ones gain next to nothing. That one counts.
        """
        times, halved = self._limits(fixes), (*fixes, Fix(FixKind.KERNELS, factor=2))
        if max(times, key=times.__getitem__) == Cause.COMPUTE and (
            self.time_left(fixes) < MIN_LIMITING_GAIN * self.time_left(halved)
        ):
            times = self._limits(halved)
        # An allocator that settles after a few steps does not stay the limit.
        steps = step_ledgers(self.window)
        settles = steps is not None and not steps.times_ns[Cause.ALLOCATION][len(steps.start_ns) // 2 :].any()
        passing = (Cause.PROFILER, *[Cause.ALLOCATION] * settles)
        return max((cause for cause in Cause if cause not in passing), key=times.__getitem__)

    def critical_path(self) -> CriticalPath:
        """Of the run as it is."""
        paths = [(own.critical_path(), self._share_of(own)) for own in self.stretches] if self.trusted else []
        return CriticalPath.mean(paths)

    def matches_nothing(self, fix: Fix) -> bool:
        """Whether a fix names a kernel or a sync that the replayed steps do not have."""
        return all(own.matches_nothing(fix) for own in self.stretches)

    def sync_sites(self) -> set[SyncSite]:
        return {site for own in self.stretches for site in own.sync_sites()}
