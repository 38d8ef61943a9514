"""Find out why a GPU sat idle. The names in `__all__` are the public API; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nsys_diagnose._version import __version__
from nsys_diagnose.model.errors import DiagnoseError, InputError, OptionError, OutputError

if TYPE_CHECKING:
    from nsys_diagnose.api import compare, diagnose
    from nsys_diagnose.archive.batch import BatchResult, batch
    from nsys_diagnose.model.options import Gate, Job
    from nsys_diagnose.model.result import Finding
    from nsys_diagnose.model.speedup import Speedup
    from nsys_diagnose.results import Comparison, Diagnosis

__all__ = [
    "BatchResult",
    "Comparison",
    "DiagnoseError",
    "Diagnosis",
    "Finding",
    "Gate",
    "InputError",
    "Job",
    "OptionError",
    "OutputError",
    "Speedup",
    "__version__",
    "batch",
    "compare",
    "diagnose",
]

# Imported on first use, so that `--help` does not wait for polars.
_HOMES = {
    **dict.fromkeys(("diagnose", "compare"), "api"),
    **dict.fromkeys(("batch", "BatchResult"), "archive.batch"),
    **dict.fromkeys(("Diagnosis", "Comparison"), "results"),
    **dict.fromkeys(("Gate", "Job"), "model.options"),
    "Finding": "model.result",
    "Speedup": "model.speedup",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
