"""What speaks for one level of the loop tree as the step, against the next level in. Evidence adds up as log-odds."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nsys_diagnose.core import blocks
from nsys_diagnose.core.arrays import Flags, groups
from nsys_diagnose.model.trace import OpKind
from nsys_diagnose.program.repeats import MAX_CHANCE_ITERATIONS, MAX_TRIES, MIN_REPEATS, TOLERANCE, Repeat
from nsys_diagnose.program.sequence import LaunchSequence, Role, fingerprints, similarity, sums_between

MIN_LAYERS_SHARE = 0.25  # of a model's launches
MIN_UPDATE_LAUNCHES = 16  # an unfused optimizer launches several kernels for each tensor; preparing a batch takes fewer
MAX_COUNTED_ITERATIONS = 256  # no model has more layers, so a higher count says no more
MAX_RESULT_BYTES = 2**16  # a larger download is a solver's state, not its residual

# The log-odds that each kind of evidence, at full strength, gives the outer level. They are round numbers, set on
# real traces and on paper programs of many shapes.
WEIGHTS = {
    "named_step": 20.0,
    "sort_passes": 20.0,
    "inside_one_step": 2.5,
    "optimizer_outside": 8.0,
    "optimizer_inside": -4.0,
    "sync_outside": 2.5,
    "sync_inside": -5.0,
    "input_outside": 3.5,
    "output_outside": -3.5,
    "layer": 8.0,
    "head": 6.0,
    "whole_model": -2.0,
    "other_launches": 11.0,
    "regular_outside": 6.0,
    "changing_shapes": 7.0,
    "outer_loop": 4.0,
    "few_outside": -2.0,
    "many_inside": -0.5,
}


def is_whole_model(launches: LaunchSequence) -> bool:
    """A graph; convolutions of several sizes; or several kernels around a matrix kernel that repeat back to back."""
    shapes, matrix = launches.shapes, launches.positions(Role.MATRIX)
    if launches.count(Role.GRAPH) or len(np.unique(shapes[launches.are(Role.CONVOLUTION)])) >= MIN_REPEATS:
        return True
    lags = Counter(lag for _, rows in groups(shapes[matrix]) for lag in np.diff(matrix[rows]).tolist())
    for lag, _ in lags.most_common(MAX_TRIES):
        edges = np.flatnonzero(np.diff(np.concatenate([[False], shapes[lag:] == shapes[:-lag], [False]])))
        first, end = edges.reshape(-1, 2)[np.argmax(np.diff(edges)[::2])]
        layers = launches[first : end + lag]
        repeats = end - first >= lag and len(layers) >= MIN_LAYERS_SHARE * len(launches)
        if repeats and layers.count(Role.MATRIX) and len(np.unique(layers.shapes[layers.are(Role.KERNEL)])) > 1:
            return True
    return False


def _update_launches(launches: LaunchSequence) -> int:
    """Those of an optimizer. One with no kernel of its own is a long run of pointwise kernels by a backward pass."""
    if launches.count(Role.OPTIMIZER) or not launches.count(Role.BACKWARD):
        return launches.count(Role.OPTIMIZER)
    work = launches.positions(Role.SUBSTANTIAL | Role.BACKWARD)
    runs = np.diff(work, append=work[:1] + len(launches)) - 1
    return int(runs[runs >= MIN_UPDATE_LAUNCHES].sum())


@dataclass(frozen=True)
class Nesting:
    """Two levels, one in the other."""

    sequence: LaunchSequence
    inner: Repeat
    outer: Repeat

    def odds(self) -> dict[str, float]:
        in_sync = self._share_with(self.sequence.at_copy_or_sync, self.inner)
        parts_of_a_model = {
            "optimizer_outside": self._updates_outside,
            "layer": self._layer,
            "head": self._head * (1 - in_sync / 2),
            "other_launches": 1 - self.inner.overlap(self.outer) / self.outer.covered,
        }
        strengths = {
            "named_step": self.outer.named_step - self.inner.named_step + self.inner.is_layer,
            "sort_passes": self._part.count(Role.SORT_PASS) == len(self._part),
            "inside_one_step": self.inner.in_one_step,
            "optimizer_inside": self._part.updates_weights and not self._updates_outside,
            "sync_inside": in_sync**2,
            "whole_model": self._is_model,
            "changing_shapes": self._changing_shapes**2 * (1 - in_sync / 2),
            "many_inside": math.log2(min(self.count, MAX_COUNTED_ITERATIONS)),
        }
        if len(self.outer.firsts) == 1:
            # What happens once around a loop is its pass only if it is a model's, and no sync point parts the two.
            share = (1 - in_sync) * (self._whole.count(Role.MATRIX | Role.GRAPH) > 0)
            strengths |= {name: share * strength for name, strength in parts_of_a_model.items()}
        else:
            syncs = [self._share_with(self.sequence.at_sync_point, level) for level in (self.inner, self.outer)]
            strengths |= parts_of_a_model | {
                "outer_loop": 1,
                "few_outside": max(math.log2(MAX_CHANCE_ITERATIONS / len(self.outer.firsts)), 0),
                "sync_outside": max(syncs[1] - syncs[0], 0),
                "input_outside": self._multiplies and self._whole.uploaded_bytes > 0 == self._part.uploaded_bytes,
                "output_outside": self._writes_output,
                "regular_outside": self._sameness(self.outer) - self._sameness(self.inner),
            }
        return {name: WEIGHTS[name] * float(strength) for name, strength in strengths.items()}

    @cached_property
    def count(self) -> int:
        """Inner iterations in an outer one. An anchor can miss the first of them, so their launches are counted too."""
        shapes, wanted = np.unique(self._part.shapes, return_counts=True)
        held, typical = np.sort(self._whole.shapes), self.outer.typical
        times = ((np.searchsorted(held, shapes, "right") - np.searchsorted(held, shapes)) // wanted).min()
        return max(int(times), int(np.diff(np.searchsorted(self.inner.firsts, [typical.start, typical.stop]))[0]), 1)

    @property
    def is_chance(self) -> bool:
        """Whether the outer level is only a few uneven runs of inner iterations, between like launches."""
        outer = self.outer
        if outer.label or len(outer.firsts) >= MAX_CHANCE_ITERATIONS:
            return False
        is_irregular = self._sameness(outer) < self._sameness(self.inner) or not self._sameness(outer)
        return is_irregular and self.inner.overlap(outer) >= (1 - TOLERANCE) * outer.covered

    @cached_property
    def _part(self) -> LaunchSequence:
        return self.sequence[self.inner.typical]

    @cached_property
    def _whole(self) -> LaunchSequence:
        return self.sequence[self.outer.typical]

    @cached_property
    def _multiplies(self) -> bool:
        return self._part.count(Role.MATRIX | Role.GRAPH) > 0

    @cached_property
    def _is_model(self) -> bool:
        return is_whole_model(self._part)

    def _besides(self, role: Role) -> int:
        """The launches with this role that an outer iteration has, and its inner ones have not."""
        return max(self._whole.count(role) - self.count * self._part.count(role), 0)

    def _share_with(self, flags: Flags, level: Repeat) -> float:
        """The share of a level's iterations that have a launch with this flag."""
        return float((sums_between(flags, level.firsts, level.ends) > 0).mean())

    def _sameness(self, level: Repeat) -> float:
        """The share of a level's iterations that launch just what the one before did."""
        prints = fingerprints(self.sequence.names, level.firsts, np.append(level.firsts[1:], level.ends[-1]))
        return float((prints[1:] == prints[:-1]).mean())

    @cached_property
    def _has_other_work(self) -> bool:
        """Whether an outer iteration does real work in a signature that the inner ones lack. The last may hold it."""
        inner, whole = self.inner, self._whole
        rows = np.unique(np.linspace(0, len(inner.firsts) - 2, MAX_TRIES).astype(int))
        known = np.concatenate([self.sequence.shapes[inner.firsts[row] : inner.ends[row]] for row in rows])
        unknown = blocks.rows_where(
            lambda work, shapes: work & ~np.isin(shapes, known), whole.are(Role.SUBSTANTIAL), whole.shapes
        )
        outside = ~inner.spans[:-1].contains(unknown + self.outer.typical.start)
        return bool(outside.any() or (len(unknown) and self._besides(Role.SUBSTANTIAL)))

    @cached_property
    def _updates_outside(self) -> bool:
        """With gradient accumulation, the step is the optimizer's."""
        updates = _update_launches(self._whole) if self._whole.count(Role.MATRIX | Role.GRAPH) else 0
        return updates > 0 and not (self._multiplies and 2 * self.count * _update_launches(self._part) >= updates)

    @property
    def _layer(self) -> float:
        """Matrix work that is no whole model, beside other parts of one."""
        if not self._multiplies or self._is_model:
            return 0
        return 1 if self._has_other_work else (self._besides(Role.KERNEL) > 0) / 2

    @property
    def _head(self) -> float:
        """A model's embedding and head are shorter than its layers. A prefill, or another model, is not."""
        if not (self._is_model and self._has_other_work and self._besides(Role.MATRIX)):
            return 0
        shortness = max(1 - self._besides(Role.KERNEL) / self._part.count(Role.KERNEL), 0)
        return math.sqrt(shortness)

    @property
    def _changing_shapes(self) -> float:
        """Steps keep most of their shapes, and a network's stages change theirs."""
        firsts, ends = self.inner.firsts, self.inner.ends
        early, late = (self.sequence.shapes[firsts[row] : ends[row]] for row in (len(firsts) // 4, -2))
        return 1 - similarity(early, late) if self._multiplies else 0

    @property
    def _writes_output(self) -> bool:
        """A solver downloads its state once in many steps."""
        part, whole = (int(own.size_bytes[own.kinds == OpKind.D2H].sum()) for own in (self._part, self._whole))
        return not self._whole.count(Role.MATRIX | Role.GRAPH) and whole > MAX_RESULT_BYTES + self.count * part
