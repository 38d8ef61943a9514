"""Dense peaks. Sparse figures, which datasheets quote first, are twice these."""

import re
from typing import NamedTuple

_KEYS = ("fp64", "fp32", "fp16", "tensor_fp64", "tensor_tf32", "tensor_fp16", "tensor_fp8")
# FLOPs a clock on one SM, by compute capability. GeForce cards reach half the tensor rate if they accumulate in FP32.
_PER_CLOCK: dict[tuple[int, int], tuple[int | None, ...]] = {
    (7, 0): (64, 128, 256, None, None, 1024, None),
    (7, 5): (4, 128, 256, None, None, 1024, None),
    (8, 0): (64, 128, 512, 128, 1024, 2048, None),
    (8, 6): (4, 256, 256, None, 512, 1024, None),
    (8, 9): (4, 256, 256, None, 512, 1024, 2048),
    (9, 0): (128, 256, 512, 256, 2048, 4096, 8192),
    (10, 0): (128, 256, 256, 128, 4096, 8192, 16384),
    (12, 0): (4, 256, 256, None, 512, 1024, 2048),
}


def flops_per_clock(capability: tuple[int, int] | None) -> dict[str, int]:
    """Empty for an architecture that we do not know."""
    rates = {key: rate for key, rate in zip(_KEYS, _PER_CLOCK.get(capability or (0, 0), ()), strict=False) if rate}
    if capability and rates and capability >= (7, 5):
        rates["tensor_int8"] = 2 * rates["tensor_fp16"]
    if capability and rates and capability >= (8, 0):
        rates["tensor_bf16"] = rates["tensor_fp16"]
    return rates


class Datasheet(NamedTuple):
    """TFLOP/s at boost clock, with tensor cores where they apply and FP32 accumulation; and GB/s."""

    fp64: float
    fp32: float
    tf32: float | None
    fp16: float
    fp8: float | None
    gb_per_s: float | None
    """None where it depends on a variant that the name does not give."""

    def flops_per_s(self, precision: str) -> float | None:
        tflops: float | None = getattr(self, "fp16" if precision == "bf16" else precision)
        return tflops * 1e12 if tflops and (precision != "bf16" or self.tf32) else None


# The first match wins. Laptop, MIG and regional variants run at other rates, and match nothing.
_VARIANT = r"Laptop|Max-Q|MIG|Mobile|\d D\b|\dD\b| Ti\b"
_DATASHEETS = (
    (r"V100-SXM", Datasheet(7.8, 15.7, None, 125, None, 897)),
    (r"V100-PCIE", Datasheet(7.1, 14.1, None, 113, None, 897)),
    (r"\bT4\b", Datasheet(0.25, 8.1, None, 65, None, 320)),
    (r"\bA100.*40GB", Datasheet(19.5, 19.5, 156, 312, None, 1555)),
    (r"\bA100.*SXM.*80GB", Datasheet(19.5, 19.5, 156, 312, None, 2039)),
    (r"\bA100.*(80GB.*PCIe|PCIe.*80GB)", Datasheet(19.5, 19.5, 156, 312, None, 1935)),
    (r"\bA10\b", Datasheet(0.49, 31.2, 62.5, 125, None, 600)),
    (r"\bL4\b", Datasheet(0.49, 30.3, 60, 121, 242, 300)),
    (r"\bL40S\b", Datasheet(1.4, 91.6, 183, 362, 733, 864)),
    (r"\bH100 PCIe", Datasheet(51, 51, 378, 756, 1513, 2000)),
    (r"\bH100 NVL", Datasheet(60, 60, 418, 835, 1671, 3900)),
    (r"\bH100 (80GB HBM3|SXM)", Datasheet(67, 67, 495, 989, 1979, 3350)),
    (r"\bH200(?! NVL)", Datasheet(67, 67, 495, 989, 1979, 4800)),
    (r"\bGH200\b", Datasheet(67, 67, 495, 989, 1979, None)),
    (r"\bB200\b", Datasheet(37, 75, 1125, 2250, 4500, 7700)),
    (r"RTX 3090\b", Datasheet(0.56, 35.6, 35.6, 71, None, 936)),
    (r"RTX 4090\b", Datasheet(1.29, 82.6, 82.6, 165, 330, 1008)),
    (r"RTX 5090\b", Datasheet(1.64, 104.8, 104.8, 209.5, 419, 1792)),
)


def datasheet(gpu_name: str | None) -> Datasheet | None:
    if not gpu_name or re.search(_VARIANT, gpu_name):
        return None
    return next((sheet for pattern, sheet in _DATASHEETS if re.search(pattern, gpu_name, re.I)), None)
