"""The labelled facts of a finding. Each has its figures as numbers too, beside the words made from them."""

from collections.abc import Mapping

from nsys_diagnose.core import units
from nsys_diagnose.core.mappings import largest
from nsys_diagnose.model.result import Fact
from nsys_diagnose.program.window import Window

LISTED = 3  # names in one line of a breakdown
MIN_LISTED_SHARE = 0.02  # of a breakdown's total
SIGNIFICANT_DIGITS = 6  # more than any figure from a trace is good to


def _rounded(number: float) -> float:
    return int(number) if number == int(number) else float(f"{number:.{SIGNIFICANT_DIGITS}g}")


def fact(label: str, value: str | None, **numbers: float | None) -> Fact | None:
    """A fact, or None where the trace gives no value. Each number has its unit in its name."""
    known = {name: _rounded(number) for name, number in numbers.items() if number is not None}
    return Fact(label=label, value=value, numbers=known) if value else None


def for_one_gpu(window: Window, time_ns: int) -> str:
    each_ns = window.per_step(time_ns)
    return units.duration(time_ns / len(window.gpus)) if each_ns is None else f"{units.duration(each_ns)} a step"


def amount(window: Window, time_ns: int) -> str:
    """A time in words, as in "135 ms a step (94% of the window)"."""
    where = " on the average GPU" if len(window.gpus) > 1 else ""
    return f"{for_one_gpu(window, time_ns)}{where} ({units.percent(time_ns / window.total_ns)} of the window)"


def a_step(window: Window) -> str:
    return "a step" + " on the average GPU" * (len(window.gpus) > 1)


def how_many(window: Window, count: int) -> str:
    """For one step, if the window is made of steps."""
    if (each := window.per_step(count)) is None:
        return f"{count:,}"
    if each < 1:
        return f"{count:,} in the window"
    varies = len(window.gpus) == 1 and abs(each - round(each)) > MIN_LISTED_SHARE
    return f"{each:,.0f} {a_step(window)}" + " on average" * varies


def time_fact(label: str, window: Window, time_ns: int, remark: str = "") -> Fact | None:
    """A time as a part of the window, or None if it is zero."""
    value = amount(window, time_ns) + remark if time_ns else None
    return fact(label, value, time_ns=time_ns, per_step_ns=window.per_step(time_ns), share=time_ns / window.total_ns)


def breakdown(
    label: str, times_ns: Mapping[str, int], total_ns: int, whole: str = "this wait", quote: bool = False
) -> Fact | None:
    """The largest parts of a time, as in "read 61% of this wait; open 20%". `whole` names what `total_ns` is."""
    ranked = largest(times_ns, LISTED)
    shares = [
        (name, min(time_ns / total_ns, 1)) for name, time_ns in ranked if time_ns >= MIN_LISTED_SHARE * total_ns > 0
    ]
    marks = "\u201c\u201d" if quote else ("", "")
    if not shares:
        return None
    first, *others = (f"{marks[0]}{name}{marks[1]} {units.percent(share)}" for name, share in shares)
    value = "; ".join([f"{first} of {whole}", *others])
    return Fact(label=label, value=value, shares={name: _rounded(share) for name, share in shares})


def leading(parts: Fact | None, least_share: float = 0.5) -> str | None:
    """The name that makes up most of a `breakdown`, if one does."""
    return next((name for name, share in parts.shares.items() if share > least_share), None) if parts else None


def significant(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")
