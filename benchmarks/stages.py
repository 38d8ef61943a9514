"""Where one run's time goes, with the interpreter set up as the command sets it up.

python -m benchmarks.stages TRACE...
"""

import time
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import click

from nsys_diagnose.cli.tuning import prepare_process


@click.command(help=__doc__)
@click.argument("traces", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(traces: tuple[Path, ...]) -> None:
    marks: list[tuple[str, float, float]] = []

    def begin(stage: str) -> None:
        marks.append((stage, time.perf_counter(), time.process_time()))

    begin("Importing")
    prepare_process()
    diagnosis = import_module("nsys_diagnose.api").diagnose(*traces, progress=begin)
    begin("Writing the report")
    diagnosis.to_html()
    begin("All")
    click.echo("| Stage | Time | CPU time |\n|---|--:|--:|")
    for first, last in (*pairwise(marks), (("All", *marks[0][1:]), marks[-1])):
        click.echo(f"| {first[0]} | {last[1] - first[1]:.2f} s | {last[2] - first[2]:.2f} s |")


if __name__ == "__main__":
    main()
