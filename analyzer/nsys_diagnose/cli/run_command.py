"""`nsys-diagnose run`: from a program to its report."""

import os
import sys
import time
from contextlib import redirect_stdout
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nsys_diagnose.capture import launchers
from nsys_diagnose.cli import interrupts, options
from nsys_diagnose.cli.common import EXIT_UNUSABLE, HELP_FLAGS, PATH, complain, plain_errors, summary
from nsys_diagnose.cli.config import config_option
from nsys_diagnose.core.units import SECOND
from nsys_diagnose.model.errors import CaptureError, DiagnoseError, OptionError
from nsys_diagnose.model.options import Job, parse_selection

if TYPE_CHECKING:
    from nsys_diagnose.capture.recording import Plan
    from nsys_diagnose.results import Diagnosis

_EXAMPLES = """\b
Examples:
  nsys-diagnose run -- python train.py
  nsys-diagnose run --delay 90s --duration 15s -- torchrun --nproc-per-node 8 train.py
  nsys-diagnose run --keep-running -- vllm serve MODEL
  nsys-diagnose run -- srun -n 16 ./solver

\b
Exit status: the program's if it ended by itself and failed; else 0 a report was written, 2 none was.
"""


def _seconds(flag: str, text: str | None) -> float | None:
    return None if text is None else options.time_ns(flag, text) / SECOND


def _on_each_rank(launcher: list[str], command: list[str], given_count: int, folder: Path) -> None:
    """Becomes the launcher, with this command in front of its program."""
    ours = [own for own in sys.argv[1:-given_count] if own != "--"]
    os.execvp(
        launcher[0],
        [*launcher, sys.executable, "-m", "nsys_diagnose", *ours, f"--capture-dir={folder}", "--", *command],
    )


def _counters(plan: "Plan", diagnosis: "Diagnosis", ncu: str, reached_s: float) -> list[Path]:
    from nsys_diagnose.capture.counters import collect

    if not diagnosis.counter_coverage.profile_command:
        complain("No kernel is worth profiling with ncu.")
        return []
    complain("Running the program again, under ncu.")
    return [collect(ncu, diagnosis.counter_coverage, plan.command, plan.folder, reached_s)]


def _capture_and_report(plan: "Plan", views: options.Views, ncu: str | None, quiet: bool, given: dict[str, Any]) -> int:
    from nsys_diagnose.api import diagnose
    from nsys_diagnose.capture.recording import record
    from nsys_diagnose.report.terminal import print_summary

    reports, began_s, diagnosis, status = not (plan.rank and plan.rank.number), time.monotonic(), None, 0
    with record(plan, complain if reports and not quiet else lambda _: None) as (traces, program):
        reached_s = time.monotonic() - began_s
        try:
            if reports and not traces:
                raise CaptureError("nothing was recorded; without nsys, the program has to use CUDA through PyTorch")
            if reports:
                views.write(diagnosis := diagnose(*traces, **given))
        except DiagnoseError as error:  # a failure of the program's own may be the cause, and is said too
            complain(f"Error: {error}")
            status = EXIT_UNUSABLE
        if diagnosis and plan.keep_running and program.runs_after(0):
            complain("The report is written, and the program runs on.")
    ended = 0 if program.was_interrupted else program.wait()
    if diagnosis and ncu and not ended and not program.got_signal:
        named: dict[str, Any] = given | {"redact": False}
        plain = diagnose(*traces, **named) if given["redact"] else diagnosis
        views.write(diagnosis := diagnose(*traces, *_counters(plan, plain, ncu, reached_s), **given))
    if diagnosis and not quiet:
        with redirect_stdout(sys.stderr), summary("Report", views.page) as console:  # standard output is the program's
            print_summary(console, diagnosis)
    if reports and traces and not quiet:
        complain(f"Capture: {plan.folder}")
    if ended:
        complain(
            f"The program {'was interrupted, and ended' if program.got_signal else 'failed'} with exit status {ended}."
        )
    return ended or status


@click.command(epilog=_EXAMPLES, no_args_is_help=True, context_settings=HELP_FLAGS | {"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@options.view_options("report.html")
@click.option("--delay", metavar="TIME", help="Record from then on, as in 30s. By default, once the loop is steady.")
@click.option("--duration", metavar="TIME", help="Record for so long. By default 10s, or longer for slow steps.")
@click.option("--keep-running", is_flag=True, help="Do not interrupt the program when the capture ends.")
@click.option("--counters", is_flag=True, help="Then run the program again under ncu, on its main kernels.")
@click.option("--capture-dir", type=PATH, help="Keep the capture here. By default, a new folder beside the report.")
@click.option("--nsys-option", "nsys_options", multiple=True, metavar="OPTION", help="One more, as in --gpuctxsw=true.")
@options.window_options
@options.job_options
@options.memory_option
@config_option
@options.quiet_option
def run_command(command: tuple[str, ...], config: Path | None, quiet: bool, **given: Any) -> None:
    """Run COMMAND under a profiler, record a stretch of its steady state, and diagnose that.

    The program needs no change. When the capture ends, it is interrupted as by Ctrl-C, and has time to finish.
    """
    with plain_errors(given["redact"]):
        if sys.platform != "linux":
            raise CaptureError("run needs Linux or WSL; capture with nsys profile, and give its export")
        views = options.Views(options.taken(given, options.OUTPUTS), (config,))
        own = options.taken(given, ("delay", "duration", "keep_running", "counters", "capture_dir", "nsys_options"))
        delay_s, duration_s = _seconds("--delay", own["delay"]), _seconds("--duration", own["duration"])
        if duration_s == 0:
            raise OptionError("--duration must be more than zero")
        given["job"] = Job(**options.taken(given, (field.name for field in fields(Job))))
        parse_selection(given["window"], given["step_marker"], ())  # a mistake must not cost the run
        rank, launched = launchers.own_rank(), launchers.split_launcher(command)
        if own["counters"] and (rank or launched or Path(command[0]).name == "torchrun"):
            raise OptionError("--counters is for one process, since ranks that wait for a profiled one time out")
        if rank and not launched and not own["capture_dir"]:
            raise OptionError("under a launcher, all ranks need one new --capture-dir; or put the launcher after --")
        beside = views.page or Path("report")
        folder = (own["capture_dir"] or beside.with_name(f"{beside.stem}-{time.strftime('%Y%m%d-%H%M%S')}")).absolute()
        if launched:
            _on_each_rank(*launched, len(command), folder)
        with interrupts.deferred():
            from nsys_diagnose.capture.nsys import find_tool
            from nsys_diagnose.capture.recording import Plan

        if own["counters"] and not find_tool("ncu"):
            raise CaptureError("--counters needs Nsight Compute; put ncu on PATH, or set NCU to it")
        if own["counters"]:
            complain("For --counters, the program will be run a second time.")
        plan = Plan(command, folder, delay_s, duration_s, own["keep_running"], own["nsys_options"], rank)
        status = _capture_and_report(plan, views, find_tool("ncu") if own["counters"] else None, quiet, given)
    sys.exit(status)
