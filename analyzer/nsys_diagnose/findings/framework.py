"""The framework that the program uses, so that advice can be given in its terms."""

from collections.abc import Mapping
from dataclasses import dataclass

import polars as pl

from nsys_diagnose.analysis.timeline.build import Timeline
from nsys_diagnose.findings.names import ProgramNames
from nsys_diagnose.model import catalogue
from nsys_diagnose.model.catalogue.frameworks import VLLM_NAME
from nsys_diagnose.model.profiler import Profiler
from nsys_diagnose.model.trace import CaptureInfo

PLAIN_CUDA, VLLM = "CUDA", "vLLM"

Advice = Mapping[str, tuple[str, ...]]
"""Actions by framework. Plain CUDA's serve for a framework that has none of its own."""


@dataclass(frozen=True)
class Framework:
    name: str
    engine: str | None = None
    """A server that runs the model, and whose settings take the place of changes to the code."""

    @property
    def is_python(self) -> bool:
        return self.name in ("PyTorch", "TensorFlow", "JAX")

    def actions(self, advice: Advice) -> tuple[str, ...]:
        return next(advice[key] for key in (self.engine, self.name, PLAIN_CUDA) if key and key in advice)


def detect_framework(timeline: Timeline, names: ProgramNames, capture: CaptureInfo) -> Framework:
    seen = pl.DataFrame({"name": [*names.short_names, *timeline.host.ranges["label"].unique()]}, {"name": pl.String})
    engine = VLLM if catalogue.named(seen, "name", VLLM_NAME).height else None
    if capture.profiler == Profiler.PYTORCH:
        return Framework("PyTorch", engine)
    matching = (
        name for name, pattern in catalogue.FRAMEWORK_NAMES.items() if catalogue.named(seen, "name", pattern).height
    )
    return Framework(next(matching, PLAIN_CUDA), engine)
