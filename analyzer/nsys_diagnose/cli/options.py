"""The commands' options, and what is made of them: a gate, and the files that a result is written to."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from nsys_diagnose.cli.common import EXIT_FAILED, PATH, complain
from nsys_diagnose.model.errors import OptionError, OutputError
from nsys_diagnose.model.options import DEFAULT_CURRENCY, PRECISIONS, UNITS_NS, Gate
from nsys_diagnose.report.files import check_outputs, write_outputs

if TYPE_CHECKING:
    from nsys_diagnose.model.result import GateResult
    from nsys_diagnose.results import Comparison, Diagnosis

Function = TypeVar("Function", bound=Callable[..., Any])

CHANGES = """\b
Changes for --what-if (N is how many times faster):
  kernels[:NAME]=N         all compute kernels, or those whose name holds NAME
  data[=N]                 batches are ready in time, or the loader is faster
  graph                    runs of launches are captured in CUDA graphs
  sync[:SITE]              blocking calls go, or those of one call, NVTX range or site as reported
  pin[:h2d|d2h]            pageable copies use pinned memory
  overlap[:h2d|d2h|comm]   copies or collectives run beside compute
  h2d=N d2h=N d2d=N comm=N copies or communication take less time
  alloc, init              allocations are cached; set-up is done beforehand
  host[=N]                 long host work goes, or the CPU is faster

\b
Projections, which combine with each other and with those. The gain is in throughput:
  gpu=NAME                 another GPU, by CUDA's name or a short one such as H100
  batch=N                  N times the batch
  gpus=N                   N GPUs in all, data-parallel, each with today's batch"""

GATE_OPTIONS = ("max_idle", "max_share", "max_step", "baseline", "max_regression")

_VIEWS = {"output": "to_html", "json": "to_json", "markdown": "to_markdown"}
OUTPUTS = (*_VIEWS, "perfetto")


def option_group(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    def apply(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def number_option(flag: str, text: str) -> Callable[[Any], Any]:
    return click.option(flag, type=float, metavar="N", help=text)


def _patterns(kind: str, text: str) -> Callable[[Any], Any]:
    return click.option(f"--{kind}-pattern", f"{kind}_patterns", multiple=True, metavar="REGEX", help=text)


def _split(_context: click.Context, _option: click.Parameter, lists: tuple[str, ...]) -> list[str]:
    return [name.strip() for names in lists for name in names.split(",")]


def pairs_option(flag: str, name: str, example: str, kind: Callable[[str], object], text: str) -> Callable[[Any], Any]:
    """One that takes NAME=VALUE several times. The command line overrides the settings file one name at a time."""

    def parsed(context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, object]:
        values = {}
        for pair in (*(context.default_map or {}).get(name, ()), *given):
            key, equals, value = pair.rpartition("=") if kind is float else pair.partition("=")
            with suppress(ValueError):
                if equals and key.strip():
                    values[key.strip()] = kind(value)
                    continue
            wanted = "plain number" if kind is float else "value"
            raise click.BadParameter(f"cannot read {pair!r}; give a name and a {wanted}, as in {example}")
        return values

    metavar = "NAME=N" if kind is float else "NAME=TEXT"
    return click.option(flag, name, multiple=True, metavar=metavar, callback=parsed, help=text)


window_options = option_group(
    click.option(
        "--window",
        default="auto",
        show_default=True,
        metavar="WINDOW",
        help="auto (the workload), full, START:END (as in 1.5s:3s), or nvtx:NAME (first such range to last).",
    ),
    click.option("--step-marker", metavar="NAME", help="The NVTX range that opens each step."),
    click.option("--device", "devices", multiple=True, metavar="ID[,ID]", callback=_split, help="Only these GPUs."),
    _patterns("data", "More NVTX names that mean data loading."),
    _patterns("collective", "More kernel or NVTX names of collectives."),
)
price_options = option_group(
    number_option("--gpu-hour-price", "The price of one GPU for an hour, to give costs in money."),
    click.option(
        "--currency", metavar="CODE", help=f"Of that price, as a code or a sign. By default, {DEFAULT_CURRENCY}."
    ),
)
gpu_price_option = pairs_option(
    "--gpu-price", "gpu_prices", "H100=2.5", float, "The price of one GPU model for an hour."
)
job_options = option_group(
    number_option("--flops-per-step", "The model's FLOPs in one step of the analysed GPUs, for MFU."),
    number_option("--parameters", "The parameters that a token uses: with a step's tokens, gives the FLOPs."),
    number_option("--tokens-per-step", "Tokens in one step of the analysed GPUs."),
    number_option("--samples-per-step", "Samples in one step of the analysed GPUs, for their cost."),
    number_option("--total-steps", "Steps in the whole run, for its duration and cost."),
    number_option("--total-tokens", "Or its tokens."),
    click.option(
        "--inference", is_flag=True, help="Count 2 FLOPs a parameter and token, not 6, whatever the trace shows."
    ),
    click.option("--recompute", is_flag=True, help="Activations are recomputed: also give HFU."),
    number_option("--weight-bytes", "Bytes of weights read in one step, for MBU."),
    number_option("--kv-cache-bytes", "Bytes of KV cache read in one step."),
    click.option("--precision", type=click.Choice(PRECISIONS), help="For MFU's peak. By default, from kernel names."),
    number_option("--peak-tflops", "One GPU's dense peak, for a model that is not known."),
    number_option("--peak-gb-per-s", "One GPU's memory bandwidth, for such a model."),
    price_options,
    gpu_price_option,
    number_option("--allocated-share", "The share of paid hours in which a job holds the GPU."),
    number_option("--restart-loss", "The share of work lost to restarts."),
)
gate_options = option_group(
    click.option("--max-idle", metavar="SHARE", help="Fail if the GPU is idle for more, as in 20% or 0.2."),
    click.option("--max-share", multiple=True, metavar="CAUSE=SHARE", help="Fail if a cause takes more."),
    click.option("--max-step", metavar="TIME", help="Fail if the mean step takes longer, as in 120ms."),
    click.option("--baseline", type=PATH, help="A trace or JSON result to hold this run against."),
    click.option("--max-regression", metavar="SHARE", help="Fail if slower than the baseline by more."),
)
memory_option = number_option("--memory-gb", "Events that do not fit in this go to scratch files. The default is 2.")
redact_option = click.option(
    "--redact", is_flag=True, help="Replace kernel, NVTX, function and file names in every output."
)
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Print only errors.")


def taken(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Remove some options, and return them. What a command leaves are keyword arguments of the library's function."""
    return {name: options.pop(name) for name in names if name in options}


def share_of(flag: str, text: str | None) -> float | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)):
        raise OptionError(f"cannot read {text!r} as a share for {flag}; write it as in 20% or 0.2")
    number = float(match[1])
    if not match[2] and number >= 1:
        either = f"{number:g}% or {number * 100:g}%"
        raise OptionError(f"{text!r} for {flag} could mean {either}; write a share as in 20% or 0.2")
    return number / (100 if match[2] else 1)


def time_ns(flag: str, text: str) -> int:
    if not (match := re.fullmatch(r"\s*(\d{1,12}\.?\d*|\.\d+)\s*(ns|us|µs|ms|s|min)\s*", text.lower())):
        raise OptionError(f"cannot read {text!r} as a time for {flag}; give a unit, as in 120ms")
    return round(float(match[1]) * (UNITS_NS | {"min": 60 * UNITS_NS["s"]})[match[2]])


def gate_of(options: dict[str, Any]) -> Gate:
    # Each cause is a limit of its own, so the command line overrides the settings file one cause at a time.
    from_file = (click.get_current_context().default_map or {}).get("max_share", ())
    shares = (limit.partition("=") for limit in (*from_file, *options["max_share"]))
    return Gate(
        max_idle=share_of("--max-idle", options["max_idle"]),
        max_share={cause.strip(): share_of("--max-share CAUSE=SHARE", text) or 0 for cause, _, text in shares},
        max_step_ns=None if options["max_step"] is None else time_ns("--max-step", options["max_step"]),
        baseline=options["baseline"],
        max_regression=share_of("--max-regression", options["max_regression"]),
    )


def exit_if_failed(gate: "GateResult | None") -> None:
    """The reasons are errors, so they are printed under --quiet too."""
    if gate and not gate.passed:
        for failure in gate.failures:
            complain(f"Gate failed: {failure}")
        sys.exit(EXIT_FAILED)


def view_options(default_name: str) -> Callable[[Function], Function]:
    return option_group(
        click.option("-o", "--output", type=PATH, default=default_name, show_default=True, help="The HTML report."),
        click.option("--json", type=PATH, help="Also write the result as JSON."),
        click.option("--markdown", type=PATH, help="Also write a summary to paste into a ticket."),
        click.option("--title", metavar="TEXT", help="A title for the report."),
        click.option("--ticket", metavar="TEXT", help="A ticket reference to show in it."),
        redact_option,
    )


class Views:
    def __init__(self, paths: dict[str, Path | None], inputs: Iterable[Path | None]) -> None:
        """`paths` is by the names in `OUTPUTS`. Raises `OutputError` now, so that a typo does not cost the wait."""
        if Path("-") in paths.values():
            raise OutputError("results cannot go to standard output; give a file name")
        self._paths = {name: path for name, path in paths.items() if path and path != Path(os.devnull)}
        self.page = self._paths.get("output")
        check_outputs(self._paths.values(), filter(None, inputs))

    def write(self, result: "Diagnosis | Comparison") -> None:
        def content(name: str, path: Path) -> Any:
            view = getattr(result, _VIEWS.get(name, "_perfetto"))
            return view() if name in _VIEWS else view(path)

        write_outputs({path: content(name, path) for name, path in self._paths.items()})
