"""The whole command on simulated inputs with very many threads, Nsight Compute launches or range names.

python -m benchmarks.extremes
"""

import tempfile
from pathlib import Path

import click

from benchmarks.measure import OURS, Cost, measure
from sample_traces.simulator.extremes import many_ranges, server, words, write_details
from sample_traces.simulator.recording import Recording

KERNELS, THREADS, LAUNCHES, RANGES = 100_000, 2_000, 20_000, 1_000_000


@click.command(help=__doc__)
@click.option("--repeats", default=3, show_default=True)
def main(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def cost_of(source: Recording | Path) -> Cost:
            path = source if isinstance(source, Path) else source.write(folder / "trace.sqlite")
            return measure([*OURS, path, "-o", folder / "report.html"], repeats)

        def against(title: str, cost: Cost, few: str, base: Cost) -> None:
            click.echo(f"{title}: {cost}; {cost.wall_s / base.wall_s:.2f} times {few} ({base})")

        for annotated in (False, True):
            one = cost_of(server(KERNELS, 1, annotated))
            for at_once in (1, 8):
                title = f"{THREADS:,} threads, {at_once} at once{', with ranges and OS calls' * annotated}"
                against(title, cost_of(server(KERNELS, THREADS, annotated, at_once)), "one thread", one)

        details = write_details(LAUNCHES, folder / "details.csv")
        click.echo(f"{LAUNCHES:,} ncu launches, {details.stat().st_size / 1e6:.0f} MB: {cost_of(details)}")

        ten = cost_of(many_ranges(RANGES, words(10)))
        for kind, names in (("a counter", [f"item {number}" for number in range(RANGES)]), ("a word", words(RANGES))):
            against(f"{RANGES:,} range names that differ in {kind}", cost_of(many_ranges(RANGES, names)), "ten", ten)


if __name__ == "__main__":
    main()
