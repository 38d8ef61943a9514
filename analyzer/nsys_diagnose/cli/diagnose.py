"""The main command."""

from pathlib import Path
from typing import Any

import click

from nsys_diagnose._version import __version__
from nsys_diagnose.cli.common import PATH, console, plain_errors, printable, progress
from nsys_diagnose.cli.options import CHANGES, analysis_arguments, job_options, quiet_option, window_options
from nsys_diagnose.outputs import check_outputs, write_outputs

EXAMPLES = """\b
Examples:
  nsys-diagnose report.sqlite -o report.html
  nsys-diagnose report.sqlite prof.csv --parameters 7e9 --tokens-per-step 32768
  nsys-diagnose report.sqlite --window 12s:15s --device 0 --json result.json
  nsys-diagnose report.sqlite --what-if data --what-if kernels:gemm=2

\b
Exit status: 0 a report was written, 2 unusable input or usage.
"""


@click.command(
    epilog=f"{CHANGES}\n\n{EXAMPLES}", no_args_is_help=True, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.argument("inputs", nargs=-1, required=True, type=PATH, metavar="INPUT...")
@click.option("-o", "--output", type=PATH, default="report.html", show_default=True, help="The HTML report.")
@click.option("--json", "json_path", type=PATH, help="Also write the result as JSON.")
@window_options
@click.option("--what-if", multiple=True, metavar="CHANGE", help="Predict a change (see below); repeat to combine.")
@job_options
@quiet_option
@click.version_option(__version__, message="nsys-diagnose %(version)s")
def diagnose_command(
    inputs: tuple[Path, ...], output: Path, json_path: Path | None, quiet: bool, **options: Any
) -> None:
    """Find out where a GPU's time went, what to fix first, and what that gains.

    Each INPUT is an Nsight Systems export or an Nsight Compute file, and is recognised by its content.
    """
    with plain_errors():
        check_outputs(filter(None, (output, json_path)), inputs)
        with progress(quiet) as stage:
            from nsys_diagnose.api import diagnose

            diagnosis = diagnose(*inputs, **analysis_arguments(options), what_if=options["what_if"], progress=stage)
            stage("Writing the report")
            write_outputs({output: diagnosis.to_html()} | ({json_path: diagnosis.to_json()} if json_path else {}))
        if not quiet:
            from nsys_diagnose.report.terminal import print_summary

            terminal = console()
            print_summary(terminal, diagnosis)
            terminal.print(f"Report: {printable(str(output))}", markup=False, soft_wrap=True)
