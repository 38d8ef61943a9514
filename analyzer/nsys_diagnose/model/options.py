"""What the user gives: the part of a trace to analyse, facts of the job that no trace records, and a gate's limits."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Literal

from nsys_diagnose.core.units import MS, SECOND, US
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.errors import OptionError

if TYPE_CHECKING:
    from nsys_diagnose.model.result import DiagnosisFields

UNITS_NS = {"ns": 1, "us": US, "µs": US, "ms": MS, "s": SECOND, "": SECOND}
_TIME = r"\s*(?:(-?\d+\.?\d*|\.\d+)\s*(ns|us|µs|ms|s|))?\s*"

WindowKind = Literal["auto", "full", "time", "nvtx"]

PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4")
_SHARE_OPTIONS = ("allocated_share", "restart_loss")
VALUE_RANGE = (1e-6, 1e30)  # wide enough for any job, narrow enough that results stay finite
DEFAULT_CURRENCY = "USD"  # in which clouds list GPU prices
MAX_CURRENCY_CHARS = 12  # a code, a sign, or a word such as "credits"


@dataclass(frozen=True)
class Selection:
    """What to analyse, parsed before any file is read."""

    kind: WindowKind = "auto"
    start_ns: int | None = None
    end_ns: int | None = None
    range_name: str | None = None
    step_marker: str | None = None
    devices: tuple[str, ...] = ()


def texts(values: str | int | Iterable[str | int]) -> tuple[str, ...]:
    return (str(values),) if isinstance(values, str | int) else tuple(map(str, values))


def texts_by_name(**options: str | int | Iterable[str | int]) -> dict[str, tuple[str, ...]]:
    """For options that are passed on to several diagnoses, which an iterator would not last for."""
    return {name: texts(values) for name, values in options.items()}


def parse_selection(window: str, step_marker: str | None, devices: tuple[str, ...]) -> Selection:
    if step_marker is not None and not step_marker.strip():
        raise OptionError("the step marker is empty; give the name of an NVTX range")
    if window.lower() in ("auto", "full"):
        return Selection("auto" if window.lower() == "auto" else "full", step_marker=step_marker, devices=devices)
    if window.startswith("nvtx:") and (name := window.removeprefix("nvtx:")):
        return Selection("nvtx", range_name=name, step_marker=step_marker, devices=devices)
    if not (match := re.fullmatch(f"{_TIME}:{_TIME}", window)):
        raise OptionError(f"cannot read the window {window!r}; use auto, full, START:END (as in 1.5s:3s) or nvtx:NAME")
    start_ns, end_ns = (
        int(Decimal(match[group]) * UNITS_NS[match[group + 1]]) if match[group] else None for group in (1, 3)
    )
    if start_ns is not None and end_ns is not None and end_ns <= start_ns:
        raise OptionError(f"the window {window!r} does not end after it starts; write START:END")
    return Selection("time", start_ns, end_ns, step_marker=step_marker, devices=devices)


def _is_currency(text: object) -> bool:
    return (
        isinstance(text, str)
        and 0 < len(text) <= MAX_CURRENCY_CHARS
        and all(char.isalpha() or unicodedata.category(char) == "Sc" for char in text)
    )


@dataclass(frozen=True, kw_only=True)
class Job:
    """Amounts are for one step, summed over the GPUs that are analysed. Each field is the option of that name."""

    flops_per_step: float | None = None
    parameters: float | None = None
    tokens_per_step: float | None = None
    samples_per_step: float | None = None
    total_steps: float | None = None
    total_tokens: float | None = None
    """These two are of the whole run."""
    inference: bool = False
    recompute: bool = False
    weight_bytes: float | None = None
    kv_cache_bytes: float | None = None
    precision: str | None = None
    peak_tflops: float | None = None
    peak_gb_per_s: float | None = None
    gpu_hour_price: float | None = None
    gpu_prices: Mapping[str, float] = field(default_factory=dict, hash=False)
    """For an hour, by the name of a GPU model. The option is --gpu-price."""
    currency: str | None = None
    """Of the price: a code such as EUR, or a sign. USD if not given. Nothing is converted."""
    allocated_share: float | None = None
    restart_loss: float | None = None

    def __post_init__(self) -> None:
        prices = (("gpu_price", price) for price in self.gpu_prices.values())
        for name, value in (*self._given().items(), *prices):
            flag = f"--{name.replace('_', '-')}"
            if name == "precision" and value not in PRECISIONS:
                raise OptionError(f"{flag} is {value!r}; use one of {', '.join(PRECISIONS)}")
            if name == "currency" and not _is_currency(value):
                raise OptionError(f"{flag} is {value!r}; give a code such as EUR, or a sign such as $")
            may_be_zero = name in ("restart_loss", "kv_cache_bytes")
            if name in ("precision", "currency", "inference", "recompute") or (may_be_zero and value == 0):
                continue
            if not isinstance(value, int | float) or not VALUE_RANGE[0] <= value <= VALUE_RANGE[1]:
                raise OptionError(f"{flag} is {value!r}; give a positive number")
            if name in _SHARE_OPTIONS and value > (1 if name == "allocated_share" else 1 - VALUE_RANGE[0]):
                raise OptionError(f"{flag} is {value:g}; give a share between 0 and 1")
        if self.total_steps and self.total_tokens:
            raise OptionError("--total-steps and --total-tokens both give the run's length; use one")
        if self.parameters and self.flops_per_step:
            raise OptionError("--flops-per-step and --parameters both give the FLOPs; use one")
        if self.kv_cache_bytes and not self.weight_bytes:
            raise OptionError("--kv-cache-bytes needs --weight-bytes; give both")
        if self.inference and self.recompute:
            raise OptionError("--recompute is for training; leave it out with --inference")

    def _given(self) -> dict[str, object]:
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        return {name: value for name, value in given.items() if name != "gpu_prices"}

    def _options(self) -> dict[str, str]:
        def text(value: object) -> str:
            return "true" if value is True else f"{value:g}" if isinstance(value, float) else str(value)

        prices = " ".join(f"{name}={text(price)}" for name, price in self.gpu_prices.items())
        given = self._given() | ({"gpu_price": prices} if prices else {})
        return {name.replace("_", "-"): text(value) for name, value in given.items()}


@dataclass(frozen=True, kw_only=True)
class Gate:
    """Shares run from 0 to 1. A limit is for the whole workload, and fails if the trace cannot vouch for it."""

    max_idle: float | None = None
    max_share: Mapping[str, float] = field(default_factory=dict)
    max_step_ns: int | None = None
    baseline: "str | os.PathLike[str] | DiagnosisFields | None" = None
    max_regression: float | None = None

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.max_share) - set(Cause)):
            raise OptionError(f"there is no cause called {unknown[0]!r}; the causes are {', '.join(Cause)}")
        if not all(0 <= share <= 1 for share in (self.max_idle or 0, *self.max_share.values())):
            raise OptionError("a limit on a share must lie between 0 and 1; write 0.2 or 20%")
        if not ((self.max_regression or 0) >= 0 and (self.max_step_ns is None or self.max_step_ns > 0)):
            raise OptionError("a limit on time must be positive")
        if (self.baseline is None) != (self.max_regression is None):
            raise OptionError("--baseline and --max-regression go together; give both")
