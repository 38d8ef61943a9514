"""A GPU of the table, by the name that a user gives it."""

import re
from functools import cache

from nsys_diagnose.hardware.gpus import model, table
from nsys_diagnose.hardware.peaks import gpu_peaks
from nsys_diagnose.model.errors import OptionError
from nsys_diagnose.model.options import Job
from nsys_diagnose.model.trace import Gpu

GIB = 2**30  # what a GPU's "GB" is
MAX_NAME_CHARS = 80
_MAKER = r"(?i)\b(NVIDIA|Tesla|GeForce)\b[ _-]*"


def without_maker(name: str) -> str:
    return re.sub(_MAKER, "", name).strip()


def short_name(name: str) -> str:
    """As people say it."""
    usual = next((short for short, full in table("gpus")["short_names"].items() if full == name), None)
    return usual if usual and len(usual) <= len("H100") else without_maker(name)


def _spellings(text: str) -> list[str]:
    plain = without_maker(text).upper()
    spaced = re.sub(r"(?<=[RG]TX)(?=\w)|(?<=\d)(?=TI\b|SUPER)", " ", re.sub(r"[\s_-]+", " ", plain))
    usual = table("gpus")["short_names"].get(re.sub(r"[\W_]", "", plain))
    return [usual] if usual else [text.strip(), spaced, spaced.replace(" ", "-"), f"RTX {spaced}"]


@cache
def gpu_named(text: str) -> Gpu:
    """Raises `OptionError` unless the table has its peaks. Where its name gives no size, it has the largest memory."""
    is_name = len(text) <= MAX_NAME_CHARS and re.fullmatch(r"[\w ().-]+", text, re.ASCII)
    for name in _spellings(text) if is_name else ():
        if gpu_peaks(Gpu("", 0, name=name)):
            stated, sold = re.search(r"(?i)(\d+) ?GB\b", name), model(name).memory_gb
            size_gb = int(stated[1]) if stated else max(sold, default=0)
            return Gpu("", 0, name=name, memory_bytes=size_gb * GIB or None)
    raise OptionError(
        f"there is no GPU called {text[:MAX_NAME_CHARS]!r} in the table; give CUDA's device name, or a short form such "
        "as T4, L40S, A100, H100, H200, B200 or RTX 4090"
    )


def is_same_model(one: Gpu, other: Gpu) -> bool:
    return bool(one.name and other.name) and model(one.name) == model(other.name) and bool(model(one.name).capability)


def model_price(gpu: Gpu, job: Job) -> float | None:
    """The user's price for this model. Of several, the last holds."""
    prices = [price for name, price in job.gpu_prices.items() if is_same_model(gpu_named(name), gpu)]
    return prices[-1] if prices else None
