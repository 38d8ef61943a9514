"""What kind of program the trace shows. Every rule reads it from here, and None stands for unknown."""

from collections.abc import Mapping
from dataclasses import dataclass

from nsys_diagnose.catalogue import engines
from nsys_diagnose.model.program import Trait

PLAIN_CUDA, VLLM = "CUDA", "vLLM"
PYTORCH_ON_WINDOWS = "PyTorch on Windows"  # whose wheels bring no Triton, which torch.compile needs

Advice = Mapping[str, tuple[str, ...]]
"""Actions by framework. Plain CUDA's serve for a framework that has none of its own."""


@dataclass(frozen=True)
class Framework:
    """Advice is given in its terms."""

    trait: Trait | None
    engine_trait: Trait | None = None
    """A server that runs the model, and whose settings take the place of changes to the code."""
    lacks_triton: bool = False
    optimizers: frozenset[str] = frozenset()
    """The classes of PyTorch's optimizers that ranges name."""

    @property
    def name(self) -> str:
        return self.trait.value if self.trait else PLAIN_CUDA

    @property
    def engine(self) -> str | None:
        return self.engine_trait.value if self.engine_trait else None

    @property
    def runs_models(self) -> bool:
        return self.name in ("PyTorch", "TensorFlow", "JAX")

    @property
    def is_python(self) -> bool:
        return self.runs_models or self.name in ("CuPy", "Numba")

    @property
    def uses_directives(self) -> bool:
        return self.name in ("OpenACC", "OpenMP")

    @property
    def serves_tokens(self) -> bool:
        return self.engine in engines.LANGUAGE_ENGINES

    def setting(self, name: engines.Setting) -> str:
        """A change to token generation, in the engine's options if there is one."""
        return engines.advice(name, self.engine)

    def actions(self, advice: Advice) -> tuple[str, ...]:
        keys = (self.engine, PYTORCH_ON_WINDOWS if self.lacks_triton else None, self.name, PLAIN_CUDA)
        return next(advice[key] for key in keys if key and key in advice)


@dataclass(frozen=True)
class Program:
    """The traits are as in `ProgramDescription`."""

    framework: Framework
    mode: Trait | None
    precision: Trait | None
    passes: Trait | None
    optimizer: Trait | None
    batch: Trait | None
    platform: Trait

    @property
    def trains(self) -> bool:
        return self.mode is not None and self.mode.value == "training"

    @property
    def infers(self) -> bool:
        return self.mode is not None and self.mode.value == "inference"
