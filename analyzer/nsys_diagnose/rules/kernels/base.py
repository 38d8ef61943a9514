"""What a kernel rule is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from nsys_diagnose.kernels.groups import Group
from nsys_diagnose.rules.base import Advice
from nsys_diagnose.study import Study


class Loss(NamedTuple):
    share: float
    """Of the launches' time, what the fix could save at best."""
    note: str = ""
    """The figures that show it."""


FINE = Loss(0)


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
    judge: Callable[[Study, Group], Loss | None]
    """None if nothing that is known about these launches can tell."""
