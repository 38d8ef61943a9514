"""The part of the run that a diagnosis analyses, and its totals."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import blocks, frames
from nsys_diagnose.core.arrays import Flags, Ints, columns
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.core.parts import Parts
from nsys_diagnose.events.build import GpuTimeline
from nsys_diagnose.events.launches import NO_CALL, NO_THREAD, at_calls
from nsys_diagnose.model.causes import BUSY_REASONS, Cause, Reason
from nsys_diagnose.model.ledger import Ledger, reasons_of
from nsys_diagnose.model.trace import Gpu, OpKind
from nsys_diagnose.program.generation import TokenSteps
from nsys_diagnose.program.loops import Loop
from nsys_diagnose.program.phases import PhaseSpans
from nsys_diagnose.program.segments import RunSegment

WHOLE_STEPS_SHARE = 0.8  # with less of the window inside steps, a cost "a step" would mostly be start-up


@dataclass(frozen=True)
class GpuWindow:
    """One GPU, and the part of its time that is analysed."""

    timeline: GpuTimeline
    ledger: Ledger
    """It covers all the GPU's time, as do `segments`."""
    parts: Parts
    """The time that is analysed, in order. What lies between two parts is the set-up or warm-up of a later loop."""
    loop: Loop | None
    """The main one."""
    segments: list[RunSegment]
    phases: list[PhaseSpans]
    tokens: TokenSteps | None
    chosen: bool
    """Whether the user gave the window, by time or by range."""
    _pieces: dict[Reason, Spans] = field(default_factory=dict, init=False)

    @property
    def device(self) -> Gpu:
        return self.timeline.device

    @property
    def index(self) -> int:
        return self.timeline.index

    @property
    def span(self) -> Span:
        """From the first part to the last."""
        return self.parts.hull

    @property
    def by_part(self) -> list["GpuWindow"]:
        """A window for each part, the main loop's first."""
        parts = sorted(self.parts, key=lambda part: not (self.loop and (part & self.loop.timed).length_ns))
        return [replace(self, parts=Parts.of(part)) for part in parts] if len(parts) > 1 else [self]

    @cached_property
    def ops(self) -> pl.DataFrame:
        return frames.stacked([self.timeline.ops_in(part) for part in self.parts])

    def ops_of(self, *kinds: OpKind) -> pl.DataFrame:
        return frames.stacked([self.timeline.ops_of(kinds, part) for part in self.parts])

    @cached_property
    def edges_ns(self) -> Ints:
        """The start of each steady step, and the end of the last. Empty without a loop."""
        return self.loop.edges_ns if self.loop else np.empty(0, dtype=np.int64)

    @property
    def main_runs(self) -> list[RunSegment]:
        """The main loop's segments. Empty where the user's window has given it other steps."""
        number = next((own.number for own in self.segments if self.loop and own.timed == self.loop.timed), None)
        return [own for own in self.segments if own.loop and number and own.number == number]

    @property
    def first_step(self) -> int:
        """The number of the first steady step. The loop's own first step is number 0."""
        return self.loop.first_timed if self.loop else 0

    @property
    def step_count(self) -> int:
        return max(len(self.edges_ns) - 1, 0)

    @property
    def step_ns(self) -> float:
        """The mean step. Only for a GPU with a loop."""
        return float(self.edges_ns[-1] - self.edges_ns[0]) / self.step_count

    @cached_property
    def by_reason(self) -> dict[Reason, int]:
        return {
            reason: sum(self.ledger.by_reason(part)[reason] for part in self.parts) for reason in self.ledger.pieces
        }

    @property
    def by_cause(self) -> dict[Cause, int]:
        return {cause: sum(self.by_reason.get(reason, 0) for reason in cause.reasons) for cause in Cause}

    def pieces(self, reason: Reason) -> Spans:
        if reason not in self._pieces:
            self._pieces[reason] = self.parts.clip(self.ledger.pieces[reason])
        return self._pieces[reason]

    def faulting_ns(self, within: Spans) -> int:
        """Time that the ledger gives to compute, during which the GPU was serving page faults."""
        return (self.timeline.faults & within & self.ledger.pieces[Reason.COMPUTE]).total_ns

    def threads_behind(self, reason: Reason, pieces: Spans, calls: pl.DataFrame) -> Ints:
        """The thread of each call that `Ledger.calls_behind` gives, or NO_THREAD."""
        return at_calls(calls, "thread", self.ledger.calls_behind(reason, pieces, self.timeline.ops), NO_THREAD)


class Window:
    """Every GPU's window. Times are summed over GPUs."""

    def __init__(self, gpus: list[GpuWindow], stretches: Sequence["Stretch"] = ()) -> None:
        self.gpus = gpus
        self.stretches = stretches
        """Its loops, passes and pauses in order, if it has more than one."""
        self.leader = max((gpu for gpu in gpus if gpu.loop), key=lambda gpu: gpu.by_cause[Cause.COMPUTE], default=None)
        """The GPU whose steps stand for the job's: of those with a loop, the one that computes most."""
        self.generator = next((gpu for gpu in (self.leader, *gpus) if gpu and gpu.tokens), None)
        """The GPU whose token steps stand for the job's."""
        self.total_ns = sum(gpu.parts.total_ns for gpu in gpus)
        self._by_reason: Counter[Reason] = Counter()
        for gpu in gpus:
            self._by_reason.update(gpu.by_reason)

    def time_ns(self, *entries: Cause | Reason) -> int:
        return sum(self._by_reason[reason] for reason in reasons_of(entries))

    def share(self, *entries: Cause | Reason) -> float:
        return self.time_ns(*entries) / max(self.total_ns, 1)

    @property
    def working_ns(self) -> int:
        """All but a server's waits for requests, which no change to the program would shorten."""
        return self.total_ns - self.time_ns(Cause.WAITING_FOR_REQUESTS)

    @property
    def elapsed_ns(self) -> float:
        """The working time on the clock: a loop on two GPUs lasts no longer than the same on one."""
        return self.working_ns / max(len(self.gpus), 1)

    @property
    def busiest_share(self) -> float:
        """The share of the working time in which the busiest GPU computes. Only faster kernels can go below it."""
        compute_ns = max((gpu.by_cause[Cause.COMPUTE] for gpu in self.gpus), default=0)
        working_ns = (gpu.parts.total_ns - gpu.by_cause[Cause.WAITING_FOR_REQUESTS] for gpu in self.gpus)
        return compute_ns / max([1, *working_ns])

    @property
    def is_cold(self) -> bool:
        """Whether the capture holds only set-up and a pass that nothing warmed up. Such a pass allocates or loads.

        An engine warms up before it serves, so its steps are never that, even if some of their kernels are new.
        """
        return not any(gpu.tokens and gpu.tokens.is_marked for gpu in self.gpus) and any(
            segment.cold
            and segment.span == gpu.span
            and gpu.ledger.by_cause(gpu.timeline.extent)[Cause.ALLOCATION] + gpu.by_cause[Cause.INITIALIZATION] > 0
            for gpu in self.gpus
            for segment in gpu.segments
        )

    def recurs(self, cause: Cause) -> bool:
        """Whether most of a cause's time lies in steady steps. Start-up is paid once, however long the program runs."""
        loops = [(gpu, segment.span) for gpu in self.gpus for segment in gpu.segments if segment.loop]
        in_loops_ns = sum(gpu.ledger.by_cause(span & part)[cause] for gpu, span in loops for part in gpu.parts)
        return 2 * in_loops_ns >= self.time_ns(cause)

    @property
    def idle_share(self) -> float:
        return (self.total_ns - self.time_ns(*BUSY_REASONS)) / max(self.total_ns, 1)

    @property
    def step_ns(self) -> float | None:
        """The mean step, if the window is made of one loop's steps. Any pause in it is spread over them."""
        if self.leader is None:
            return None
        gpu, segments = self.leader, [own.segment for own in self.stretches]
        if not segments:
            return gpu.step_ns if gpu.edges_ns[-1] - gpu.edges_ns[0] >= WHOLE_STEPS_SHARE * gpu.parts.total_ns else None
        if len({own.number for own in segments}) > 1:
            return None  # a figure for a step would hold other work
        return gpu.parts.total_ns / sum(len(own.loop.edges_ns) - 1 for own in segments if own.loop)

    def per_step(self, total: float) -> float | None:
        """A total over all GPUs, for one step of one GPU."""
        if not self.step_ns:
            return None
        # Ranks with the same steps can take a little more or less time over them.
        counts = {gpu.step_count if gpu.loop and gpu.loop.timed == gpu.span else 0 for gpu in self.gpus}
        if not self.stretches and len(counts) == 1 and (count := counts.pop()):
            return total / count / len(self.gpus)
        return total * self.step_ns / self.total_ns

    def count_per_step(self, count: int) -> float | None:
        """The same for events that every step has. Those come as often in a rank whose steps are longer."""
        if self.step_ns and not self.stretches and all(gpu.step_count for gpu in self.gpus):
            return count / sum(gpu.step_count for gpu in self.gpus)
        return self.per_step(count)

    def ops(self, *kinds: OpKind) -> pl.DataFrame:
        """The operations of these kinds in every GPU's window."""
        return frames.stacked([gpu.ops_of(*kinds) for gpu in self.gpus])

    @cached_property
    def unlaunched_share(self) -> float:
        """Of the operations, those with no launch record."""

        def lacking(call: Ints, kind: Ints) -> Flags:
            flags: Flags = (call == NO_CALL) & (kind != OpKind.MIGRATION)  # which never has one
            return flags

        count = sum(blocks.summed(lacking, *columns(gpu.ops, "call", "kind")) for gpu in self.gpus)
        return count / max(sum(gpu.ops.height for gpu in self.gpus), 1)

    @cached_property
    def mostly_starts_up(self) -> bool:
        """Whether most of it is loading and set-up that does not recur."""
        return 2 * self.time_ns(Cause.INITIALIZATION) > self.total_ns and not self.recurs(Cause.INITIALIZATION)

    def faulting_ns(self, within: Spans | None = None) -> int:
        return sum(
            gpu.faulting_ns(gpu.parts.clip(gpu.timeline.faults if within is None else within)) for gpu in self.gpus
        )


class Stretch(NamedTuple):
    """One loop, pass or pause of a window."""

    segment: RunSegment
    """On the GPU that works most."""
    window: Window
