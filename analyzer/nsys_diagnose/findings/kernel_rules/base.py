"""What a kernel rule is."""

from collections.abc import Callable
from dataclasses import dataclass, field

from nsys_diagnose.findings.framework import Advice


@dataclass(frozen=True)
class Headroom:
    share: float
    """Of the launches' time, what the fix could save at best."""
    note: str = ""
    """The figures that show it, in words."""
    numbers: dict[str, float] = field(default_factory=dict)
    """Those figures."""


NO_HEADROOM = Headroom(0)


@dataclass(frozen=True, kw_only=True)
class KernelRule:
    id: str
    name: str
    title: str
    seen: str
    """Completes "3 kernels ..." """
    why: str
    advice: Advice
    confirm: str
    judge: Callable[..., Headroom | None]
    """Takes a `KernelGroup`, then any stage results. None if nothing that is known about the launches can tell."""
