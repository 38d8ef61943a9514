"""The main command."""

from pathlib import Path

import click

from nsys_diagnose._version import __version__
from nsys_diagnose.cli.common import PATH, console, plain_errors, printable, progress
from nsys_diagnose.outputs import check_outputs, write_outputs

EXAMPLES = """\b
Examples:
  nsys-diagnose report.sqlite -o report.html
  nsys-diagnose report.sqlite --window 12s:15s --device 0 --json result.json
  nsys-diagnose report.sqlite --what-if data --what-if kernels:gemm=2

\b
Exit status: 0 a report was written, 2 unusable input or usage.
"""


@click.command(epilog=EXAMPLES, no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("inputs", nargs=-1, required=True, type=PATH, metavar="INPUT...")
@click.option("-o", "--output", type=PATH, default="report.html", show_default=True, help="The HTML report.")
@click.option("--json", "json_path", type=PATH, help="Also write the result as JSON.")
@click.option(
    "--window",
    default="auto",
    show_default=True,
    metavar="WINDOW",
    help="auto (the steady steps), full, START:END (as in 1.5s:3s), or nvtx:NAME.",
)
@click.option("--step-marker", metavar="NAME", help="The NVTX range that opens each step.")
@click.option("--device", "devices", multiple=True, metavar="ID[,ID]", help="Only these GPUs.")
@click.option(
    "--what-if",
    multiple=True,
    metavar="CHANGE",
    help="Predict a change; repeat to combine. kernels[:NAME]=N, data[=N], graph, sync[:SITE], pin[:h2d|d2h], "
    "overlap[:h2d|d2h|comm], h2d=N, d2h=N, d2d=N, comm=N, alloc, init, host[=N]. N is how many times faster.",
)
@click.option("-q", "--quiet", is_flag=True, help="Print only errors.")
@click.version_option(__version__, message="nsys-diagnose %(version)s")
def diagnose_command(
    inputs: tuple[Path, ...],
    output: Path,
    json_path: Path | None,
    window: str,
    step_marker: str | None,
    devices: tuple[str, ...],
    what_if: tuple[str, ...],
    quiet: bool,
) -> None:
    """Find out where a GPU's time went, what to fix first, and what that gains.

    INPUT is an Nsight Systems SQLite export (nsys export --type sqlite).
    """
    with plain_errors():
        check_outputs(filter(None, (output, json_path)), inputs)
        with progress(quiet) as stage:
            from nsys_diagnose.api import diagnose

            chosen = [name.strip() for listed in devices for name in listed.split(",")]
            diagnosis = diagnose(
                *inputs, window=window, step_marker=step_marker, devices=chosen, what_if=what_if, progress=stage
            )
            stage("Writing the report")
            write_outputs({output: diagnosis.to_html()} | ({json_path: diagnosis.to_json()} if json_path else {}))
        if not quiet:
            from nsys_diagnose.report.terminal import print_summary

            terminal = console()
            print_summary(terminal, diagnosis)
            terminal.print(f"Report: {printable(str(output))}", markup=False, soft_wrap=True)
