"""What the user asks to have analysed, parsed before any file is read."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from nsys_diagnose.core.units import MS, SECOND, US
from nsys_diagnose.model.errors import OptionError

UNITS_NS = {"ns": 1, "us": US, "µs": US, "ms": MS, "s": SECOND, "": SECOND}
_TIME = r"\s*(?:(-?\d+\.?\d*|\.\d+)\s*(ns|us|µs|ms|s|))?\s*"

WindowKind = Literal["auto", "full", "time", "nvtx"]


@dataclass(frozen=True)
class Selection:
    kind: WindowKind = "auto"
    start_ns: int | None = None
    end_ns: int | None = None
    range_name: str | None = None
    step_marker: str | None = None
    devices: tuple[str, ...] = ()


def texts(values: str | int | Iterable[str | int]) -> tuple[str, ...]:
    return (str(values),) if isinstance(values, str | int) else tuple(map(str, values))


def parse_selection(window: str, step_marker: str | None, devices: tuple[str, ...]) -> Selection:
    if step_marker is not None and not step_marker.strip():
        raise OptionError("the step marker is empty; give the name of an NVTX range")
    if window in ("auto", "full"):
        return Selection("auto" if window == "auto" else "full", step_marker=step_marker, devices=devices)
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
