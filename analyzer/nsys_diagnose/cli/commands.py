"""The three commands, and the choice among them."""

import os
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from nsys_diagnose._version import __version__
from nsys_diagnose.cli import interrupts, options
from nsys_diagnose.cli.common import (
    EXIT_FAILED,
    EXIT_UNUSABLE,
    HELP_FLAGS,
    PATH,
    abandon,
    complain,
    plain_errors,
    progress,
    summary,
)
from nsys_diagnose.cli.config import config_option
from nsys_diagnose.cli.run_command import run_command
from nsys_diagnose.cli.tuning import prepare_process
from nsys_diagnose.core import units
from nsys_diagnose.model.errors import DiagnoseError
from nsys_diagnose.model.options import Gate, Job

_DIAGNOSE_EXAMPLES = """\b
Examples:
  nsys-diagnose report.sqlite -o report.html
  nsys-diagnose report.sqlite prof.csv --parameters 7e9 --tokens-per-step 32768
  nsys-diagnose report.sqlite --window 12s:15s --device 0 --json result.json
  nsys-diagnose report.sqlite --what-if data --what-if kernels:gemm=2
  nsys-diagnose report.sqlite --max-idle 20% --baseline main.json --max-regression 5%

\b
Other commands, each with its own --help:
  nsys-diagnose run -- COMMAND...       capture a program, and diagnose it
  nsys-diagnose compare BEFORE AFTER    what changed between two runs
  nsys-diagnose batch PATH... -o DIR    a report for every profile in an archive

\b
Exit status: 0 a report was written, 1 a gate failed, 2 unusable input or usage.
"""

_COMPARE_EXAMPLES = """\b
Examples:
  nsys-diagnose compare before.sqlite after.sqlite -o comparison.html
  nsys-diagnose compare before.json after.sqlite --items-per-step 32 64
  nsys-diagnose compare main.json branch.json --max-regression 5%

\b
Exit status: 0 a comparison was written, 1 the gate failed, 2 unusable input or usage.
"""

_BATCH_EXAMPLES = """\b
Examples:
  nsys-diagnose batch /data/profiles -o audit --gpu-hour-price 3.99
  nsys-diagnose batch /data/profiles -o /data/audit --scheduler tcp://head-node:8786

\b
Exit status: 0 all profiles have a report, 1 some failed, 2 unusable input or usage.
"""


def _is_saved_result(inputs: tuple[Path, ...]) -> bool:
    prepare_process()
    from nsys_diagnose.readers.saved_result import is_saved_result

    try:
        return len(inputs) == 1 and is_saved_result(inputs[0])
    except DiagnoseError:
        return False  # the diagnosis will say what is wrong, and withhold names if it must


def _unasked_outputs() -> dict[str, Path]:
    """A saved result has no timeline, so its page must not replace, unasked, the one that its trace gave."""
    source_of = click.get_current_context().get_parameter_source
    return {name: Path(os.devnull) for name in options.OUTPUTS if source_of(name) != ParameterSource.COMMANDLINE}


@click.command(epilog=f"{options.CHANGES}\n\n{_DIAGNOSE_EXAMPLES}", no_args_is_help=True, context_settings=HELP_FLAGS)
@click.argument("inputs", nargs=-1, required=True, type=PATH, metavar="INPUT...")
@options.view_options("report.html")
@click.option("--perfetto", type=PATH, help="Also write every event for Perfetto, gzipped if the name ends in .gz.")
@options.window_options
@click.option("--what-if", multiple=True, metavar="CHANGE", help="Predict a change (see below); repeat to combine.")
@options.job_options
@options.gate_options
@options.memory_option
@click.option("--scheduler", metavar="ADDRESS", help="Read the files on this dask.distributed cluster.")
@config_option
@options.quiet_option
@click.version_option(__version__, message="nsys-diagnose %(version)s")
def diagnose_command(inputs: tuple[Path, ...], config: Path | None, quiet: bool, **given: Any) -> None:
    """Find out where a GPU's time went, what to fix first, and what that gains.

    Each INPUT is recognised by its content: an Nsight Systems export (SQLite or a Parquet folder) or report,
    a PyTorch profiler trace, or an Nsight Compute CSV or report. Files may be compressed with gzip, xz or zstd.
    Several traces are the ranks of one job. With a limit such as --max-idle, INPUT may be a saved JSON result.
    """
    with plain_errors(given["redact"]):
        limits, paths = options.taken(given, options.GATE_OPTIONS), options.taken(given, options.OUTPUTS)
        gate = options.gate_of(limits)
        if gate != Gate() and _is_saved_result(inputs):
            paths |= _unasked_outputs()
        views = options.Views(paths, (*inputs, config, limits["baseline"]))
        job = Job(**options.taken(given, (field.name for field in fields(Job))))
        with progress(quiet) as show:
            prepare_process()
            from nsys_diagnose.api import diagnose

            diagnosis = diagnose(*inputs, job=job, gate=gate, progress=show, **given)
            show("Writing the report")
            views.write(diagnosis)
        if not quiet:
            from nsys_diagnose.report.terminal import print_summary

            with summary("Report", views.page) as console:
                print_summary(console, diagnosis)
    options.exit_if_failed(diagnosis.gate)


@click.command(epilog=_COMPARE_EXAMPLES, no_args_is_help=True, context_settings=HELP_FLAGS)
@click.argument("before", type=PATH)
@click.argument("after", type=PATH)
@options.view_options("comparison.html")
@click.option("--items-per-step", type=float, nargs=2, metavar="BEFORE AFTER", help="Compare throughput instead.")
@click.option("--max-regression", metavar="SHARE", help="Fail if AFTER is slower by more, as in 5% or 0.05.")
@options.window_options
@options.price_options
@options.gpu_price_option
@options.memory_option
@config_option
@options.quiet_option
def compare_command(before: Path, after: Path, config: Path | None, quiet: bool, **given: Any) -> None:
    """Say what changed between two runs, and why. Each is a trace or a saved JSON result."""
    with plain_errors(given["redact"]):
        views = options.Views(options.taken(given, options.OUTPUTS), (before, after, config))
        given["max_regression"] = options.share_of("--max-regression", given["max_regression"])
        with progress(quiet) as show:
            with interrupts.deferred():
                from nsys_diagnose.api import compare

            comparison = compare(before, after, progress=show, **given)
            views.write(comparison)
        if not quiet:
            from nsys_diagnose.report.terminal import print_comparison

            with summary("Report", views.page) as console:
                print_comparison(console, comparison)
    options.exit_if_failed(comparison.gate)


@click.command(epilog=_BATCH_EXAMPLES, no_args_is_help=True, context_settings=HELP_FLAGS)
@click.argument("paths", nargs=-1, required=True, type=PATH, metavar="PATH...")
@click.option("-o", "--output", "folder", type=PATH, required=True, help="The folder for reports, index and catalogue.")
@click.option("--title", metavar="TEXT", help="A title for the index page.")
@options.redact_option
@click.option("-j", "--jobs", type=int, metavar="N", help="Profiles at a time. By default, one for each usable CPU.")
@options.number_option("--memory-gb", "The memory budget. By default, 75% of what is free where profiles run.")
@click.option("--timeout-s", type=float, default=1800, show_default=True, metavar="N", help="For each profile.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this dask.distributed cluster, not locally.")
@options.window_options
@options.price_options
@options.gpu_price_option
@options.pairs_option(
    "--gpu-hours", "gpu_hours", "nightly=720", float, "A job's GPU-hours in a month, to rank by money."
)
@click.option("--job", "job_name", metavar="NAME", help="The job of the new runs. By default, by what they launch.")
@options.pairs_option("--label", "labels", "commit=4f2a9c1", str, "A label for the new runs, such as their commit.")
@config_option
@options.quiet_option
def batch_command(paths: tuple[Path, ...], folder: Path, config: Path | None, quiet: bool, **given: Any) -> None:
    """Diagnose every profile under each PATH, and rank them by the GPU time that they could recover.

    Runs of one job are set in order of time, with each lasting change. Saved JSON results count as profiles.
    A rerun skips what has not changed, so an interrupted run can simply be started again.
    """
    with plain_errors(given["redact"]):
        with progress(quiet) as show:
            with interrupts.deferred():
                from nsys_diagnose.archive.batch import batch

            result = batch(*paths, output=folder, progress=show, **given)
        for name, reason in result.failures.items():
            complain(f"Failed: {name}: {reason}")
        if not quiet:
            total = units.count(result.analysed + result.skipped, "profile")
            with summary("Index", result.index) as console:
                console.print(f"{total}, of which {len(result.failures):,} failed; {result.skipped:,} had not changed.")
    if result.failures:
        sys.exit(EXIT_FAILED)


COMMANDS: dict[str, click.Command] = {"run": run_command, "compare": compare_command, "batch": batch_command}


def run() -> None:
    """Diagnosis is the command itself; a subcommand's name in first place selects that instead."""
    arguments, command, name = sys.argv[1:], diagnose_command, "nsys-diagnose"
    if arguments and arguments[0] in COMMANDS:
        command, name = COMMANDS[arguments[0]], f"{name} {arguments.pop(0)}"
    try:
        command.main(arguments, prog_name=name, obj=[diagnose_command, *COMMANDS.values()])
    except OSError as error:  # click could not print the help, the version or a mistake in the usage
        abandon(sys.stdout)
        complain(f"Error: cannot print: {error.strerror}")
        sys.exit(EXIT_UNUSABLE)
