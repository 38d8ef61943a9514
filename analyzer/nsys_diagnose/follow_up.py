"""What a notebook asks of a finished run."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from nsys_diagnose.catalogue.families import family
from nsys_diagnose.core.arrays import categories
from nsys_diagnose.findings.names import ShownNames
from nsys_diagnose.model.breakdown import Pass
from nsys_diagnose.model.errors import InputError
from nsys_diagnose.model.fixes import Fix
from nsys_diagnose.model.result import WhatIf
from nsys_diagnose.model.trace import KERNEL_KINDS, OpKind, Profiler
from nsys_diagnose.topics.kernels.breakdown import Breakdown, passes_of_launches
from nsys_diagnose.topics.lines.locating import Places, locate
from nsys_diagnose.topics.verdict.what_if import WhatIfNeeds, answer_what_if, refuse_unanswerable

_PLACE = pl.Schema({"file": pl.String, "line": pl.Int64, "function": pl.String})


def stamps_of(paths: Iterable[Path]) -> dict[Path, tuple[int, int] | None]:
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None for path in paths}


@dataclass(frozen=True)
class RunFollowUp:
    run: WhatIfNeeds
    breakdown: Breakdown | None
    names: ShownNames
    stamps: dict[Path, tuple[int, int] | None]
    """Of the inputs, when they were read."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """A run holds locks and open files, so a pickled diagnosis goes without."""
        return type(None), ()

    def _places(self, ops: pl.DataFrame) -> pl.DataFrame:
        moments = ops.select("thread", "call", host_ns="launch_ns", kernel=pl.col("name").cast(pl.String), lasts=False)
        found = Places(ops.height)
        # An export's stacks are read on demand, which takes the same file, and not one that was unpacked for the run.
        if self.run.capture.profiler == Profiler.PYTORCH or self.stamps == stamps_of(self.stamps):
            with suppress(InputError):
                found = locate(self.run.timeline, moments, self.run.program.framework.is_python)
        shown = {own: self.names.apply(own) for own in found.distinct if own.origin != "range"}
        rows = [
            (place.file, place.line, place.function) if own and (place := shown.get(own)) else (None,) * 3
            for own in found
        ]
        return pl.DataFrame(rows, _PLACE, orient="row")

    def launch_traits(self, gpu: int) -> pl.DataFrame:
        window = self.run.window.gpus[gpu]
        ops, keys = window.timeline.ops, ["start_ns", "launch_ns", "name"]
        assert self.breakdown, "a run with a GPU has one"
        told = passes_of_launches(self.run.timeline, window, self.breakdown).unique(keys)
        passes = {int(own): own.name.lower() for own in Pass if own != Pass.UNKNOWN}
        families = pl.Series([family(name).value for name in categories(ops["name"])]).gather(ops["name"].to_physical())
        traits = ops.join(told, on=keys, how="left", maintain_order="left").select(
            pl.col("pass").replace_strict(passes, default=None, return_dtype=pl.String),
            family=pl.when(pl.col("kind").is_in([*KERNEL_KINDS, OpKind.GRAPH])).then(families),
        )
        return traits.hstack(self._places(ops))

    def what_if(self, fixes: tuple[Fix, ...]) -> WhatIf:
        refuse_unanswerable(self.run, fixes)
        answer: WhatIf = self.names.apply(answer_what_if(self.run, fixes))
        return answer
