"""What libraries reach on a GPU, by the kind and the size of the work, as a function of the GPU's specification."""

from collections.abc import Mapping
from enum import StrEnum
from functools import cache
from typing import NamedTuple, TypeVar

import msgspec

from nsys_diagnose.core.arrays import Floats
from nsys_diagnose.core.units import SECOND, US
from nsys_diagnose.hardware.gpus import table
from nsys_diagnose.hardware.peaks import gpu_peaks, has_tensor_cores
from nsys_diagnose.model.trace import Gpu

Amount = TypeVar("Amount", float, Floats)

REFERENCE_BYTES_PER_S = 2e12
# A curve is fitted to a few GPUs. Far from them, it stays within this factor of its middle, and under the peak.
MAX_SPREAD, MAX_REACHED = 1.4, 0.97


class Kind(StrEnum):
    """The keys of efficiency.toml."""

    TENSOR_PRODUCT = "tensor_product"
    FP8_PRODUCT = "fp8_product"
    PLAIN_PRODUCT = "plain_product"
    ATTENTION = "attention"
    STREAMING = "streaming"


class Roofs(NamedTuple):
    """A GPU's peaks for one precision."""

    flops_per_s: float
    bytes_per_s: float


def roofs_of(gpu: Gpu, precision: str) -> Roofs | None:
    """None if the GPU lacks the precision, or a peak is not known."""
    peaks = gpu_peaks(gpu)
    if not (peaks and peaks.gb_per_s and (flops_per_s := peaks.flops_per_s(precision))):
        return None
    return Roofs(flops_per_s, peaks.gb_per_s * 1e9)


class Curve(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The header of efficiency.toml explains the fields."""

    latency_us: float
    sharpness: float
    compute: float
    balance: float
    by_balance: float
    by_size: float
    memory: float
    by_bandwidth: float
    carried: float = 1

    def reached(self, roofs: Roofs) -> Roofs:
        """The rates of a very large problem."""

        def share(middle: float, factor: float) -> float:
            return min(middle * min(max(factor, 1 / MAX_SPREAD), MAX_SPREAD), MAX_REACHED)

        by_balance = (roofs.flops_per_s / roofs.bytes_per_s / self.balance) ** self.by_balance
        size = roofs.bytes_per_s / REFERENCE_BYTES_PER_S
        return Roofs(
            roofs.flops_per_s * share(self.compute, by_balance * size**self.by_size),
            roofs.bytes_per_s * share(self.memory, size**self.by_bandwidth),
        )

    def compute_share(self, roofs: Roofs, flops: float, size_bytes: float) -> float:
        """How much of a launch's time, beyond its latency, follows its FLOPs."""
        rates = self.reached(roofs)
        ratio = (flops / rates.flops_per_s * rates.bytes_per_s / size_bytes) ** self.sharpness
        return float(ratio / (1 + ratio))

    def time_ns(self, roofs: Roofs, flops: Amount, size_bytes: Amount) -> Amount:
        """Of one launch. Arithmetic and traffic hide each other, but not wholly where they take about as long."""
        rates, power = self.reached(roofs), self.sharpness
        both = (flops / rates.flops_per_s) ** power + (size_bytes / rates.bytes_per_s) ** power
        time_ns: Amount = self.latency_us * US + both ** (1 / power) * SECOND
        return time_ns


@cache
def curves() -> Mapping[Kind, Curve]:
    return msgspec.convert(table("efficiency"), dict[Kind, Curve])


def product_kind(precision: str) -> Kind:
    if precision in ("fp32", "fp64"):
        return Kind.PLAIN_PRODUCT
    return Kind.FP8_PRODUCT if precision in ("fp8", "fp4") else Kind.TENSOR_PRODUCT


def has_tensor_peak(gpu: Gpu, precision: str) -> bool:
    """Whether work in a precision that the GPU has runs on its tensor cores."""
    return precision not in ("fp32", "fp64") and has_tensor_cores(gpu.capability, gpu.name) is not False
