"""The gate's options."""

import re
from typing import Any

import click

from nsys_diagnose.cli.common import PATH
from nsys_diagnose.cli.options import option_group
from nsys_diagnose.model.errors import OptionError
from nsys_diagnose.model.gate import Gate
from nsys_diagnose.model.selection import UNITS_NS

gate_options = option_group(
    click.option("--max-idle", metavar="SHARE", help="Fail if the GPU is idle for more, as in 20% or 0.2."),
    click.option("--max-share", multiple=True, metavar="CAUSE=SHARE", help="Fail if a cause takes more."),
    click.option("--max-step", metavar="TIME", help="Fail if the mean step takes longer, as in 120ms."),
    click.option("--baseline", type=PATH, help="A trace or JSON result to hold this run against."),
    click.option("--max-regression", metavar="SHARE", help="Fail if slower than the baseline by more."),
)


def _share(flag: str, text: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)
    # A bare 5 is more likely 5% than 500%, but that is for the user to say.
    if not match or (not match[2] and float(match[1]) > 1):
        raise OptionError(f"cannot read {text!r} as a share for {flag}; write it as in 20% or 0.2")
    return float(match[1]) / (100 if match[2] else 1)


def _time_ns(text: str) -> int:
    if not (match := re.fullmatch(r"\s*(\d{1,12}\.?\d*|\.\d+)\s*(ns|us|µs|ms|s)\s*", text)):
        raise OptionError(f"cannot read {text!r} as a time for --max-step; give a unit, as in 120ms")
    return round(float(match[1]) * UNITS_NS[match[2]])


def gate_of(options: dict[str, Any]) -> Gate:
    shares = (limit.partition("=") for limit in options["max_share"])
    idle, step, regression = options["max_idle"], options["max_step"], options["max_regression"]
    return Gate(
        max_idle=None if idle is None else _share("--max-idle", idle),
        max_share={
            cause.strip().replace("-", "_"): _share("--max-share CAUSE=SHARE", text) for cause, _, text in shares
        },
        max_step_ns=None if step is None else _time_ns(step),
        baseline=options["baseline"],
        max_regression=None if regression is None else _share("--max-regression", regression),
    )
