"""Which rule answers for which of the window's time, so that no nanosecond is in two findings.

A root cause is a column beside the ledger: for each GPU and cause, the intervals that have one, tagged with its number.
The ledger itself is never changed or copied. A rule's pieces are cut from it when the rule asks for them.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nsys_diagnose.core.intervals import NO_TAG, Spans
from nsys_diagnose.findings.facts import amount
from nsys_diagnose.model.causes import Cause, Reason
from nsys_diagnose.model.figures import SHARED_BELOW
from nsys_diagnose.model.ledger import reasons_of
from nsys_diagnose.program.window import GpuWindow, Window


@dataclass(frozen=True)
class TimeCost:
    """The time that has one root cause or, for a general rule, none."""

    window: Window
    causes: tuple[Cause, ...]
    """Those that `total_ns` sums. The methods answer for the other causes too."""
    _times_ns: Counter[tuple[int, Reason]]
    _root_causes: dict[tuple[int, Cause], Spans]
    _tag: int = NO_TAG

    @staticmethod
    def whole(window: Window) -> "TimeCost":
        """All the window's time, before any has a root cause."""
        by_gpu = ((gpu.index, gpu.by_reason) for gpu in window.gpus)
        times_ns = {(index, reason): time_ns for index, own in by_gpu for reason, time_ns in own.items()}
        return TimeCost(window, (), Counter(times_ns), {})

    def split(self, tag: int, causes: tuple[Cause, ...], spans: Mapping[int, Spans]) -> tuple["TimeCost", "TimeCost"]:
        """Tags the time of `causes` in each GPU's `spans` that has no root cause yet. Gives that time, and the rest."""
        column, own_ns = dict(self._root_causes), Counter[tuple[int, Reason]]()
        for gpu in (gpu for gpu in self.window.gpus if spans.get(gpu.index)):
            tagged = Spans.of(spans[gpu.index].start_ns, spans[gpu.index].end_ns, tag)
            for cause in causes:
                new = self.part(gpu, cause, tagged)
                column[gpu.index, cause] = Spans.merge([column.get((gpu.index, cause), Spans.of()), new])
                for reason in cause.reasons:
                    own_ns[gpu.index, reason] = (gpu.pieces(reason) & new).total_ns
        rest = replace(self, _times_ns=self._times_ns - own_ns, _root_causes=column)
        return TimeCost(self.window, causes, own_ns, column, tag), rest

    def part(self, gpu: GpuWindow, cause: Cause, spans: Spans) -> Spans:
        """The part of `spans` in which the time of `cause` is this rule's. Their tags stay."""
        tagged = self._root_causes.get((gpu.index, cause), Spans.of())
        return spans - tagged if self._tag == NO_TAG else spans & tagged[tagged.tag == self._tag]

    def pieces(self, gpu: GpuWindow, reason: Reason) -> Spans:
        return self.part(gpu, reason.cause, gpu.pieces(reason))

    def spans(self, *entries: Cause | Reason) -> dict[int, Spans]:
        """By GPU index, when this cost arises, or the part of it that is in these entries of the ledger."""
        reasons = list(reasons_of(entries or self.causes))
        return {gpu.index: Spans.merge(self.pieces(gpu, reason) for reason in reasons) for gpu in self.window.gpus}

    def worst_pieces(self, reason: Reason) -> Spans:
        """The pieces on the GPU that has most of this time."""
        return self.pieces(max(self.window.gpus, key=lambda gpu: self.on_gpu_ns(gpu, reason)), reason)

    def within_ns(self, gpu: GpuWindow, spans: Spans) -> int:
        """How much of this cost lies in `spans`."""
        inside = gpu.parts.clip(spans)
        return sum(gpu.ledger.within_cause(cause, self.part(gpu, cause, inside)).total_ns for cause in self.causes)

    def in_stretch_ns(self, stretch: Window) -> int:
        return sum(self.within_ns(gpu, Spans.of(*np.array(gpu.parts).T)) for gpu in stretch.gpus)

    @property
    def home(self) -> Window:
        """The loop or pass that has most of this cost, which is where to look for what causes it."""
        return max((own.window for own in self.window.stretches), key=self.in_stretch_ns, default=self.window)

    def on_gpu_ns(self, gpu: GpuWindow, *entries: Cause | Reason) -> int:
        return sum(self._times_ns[gpu.index, reason] for reason in reasons_of(entries))

    def time_ns(self, *entries: Cause | Reason) -> int:
        return sum(self.on_gpu_ns(gpu, *entries) for gpu in self.window.gpus)

    def share(self, *entries: Cause | Reason) -> float:
        return self.time_ns(*entries) / max(self.window.total_ns, 1)

    def gpu_share(self, gpu: GpuWindow, *entries: Cause | Reason) -> float:
        """The share of that GPU's own window."""
        return self.on_gpu_ns(gpu, *entries) / max(gpu.parts.total_ns, 1)

    def is_mostly(self, reason: Reason) -> bool:
        return 2 * self.time_ns(reason) >= self.total_ns

    @property
    def total_ns(self) -> int:
        return self.time_ns(*self.causes)

    @property
    def in_words(self) -> str:
        """A reader sees the ledger's entry beside it, so a cost that is far less says why."""
        is_rest = self._tag == NO_TAG and self.total_ns < SHARED_BELOW * self.window.time_ns(*self.causes)
        return amount(self.window, self.total_ns) + ", besides what other findings cover" * is_rest
