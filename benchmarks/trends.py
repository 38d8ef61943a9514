"""How often a lasting change of 10% is found in runs with 3% noise, and how often one is reported where none is.

python -m benchmarks.trends
"""

import click
import numpy as np

from nsys_diagnose.archive.changes import lasting_changes

NOISE, CHANGE, BAD_NIGHT_SHARE = 0.03, 1.1, 0.03
LEAST_RUNS = 5  # on each side of a planted change


def rates(length: int, series: int) -> tuple[float, float]:
    """The share of changes that are found to within two runs, and the false alarms in 100 runs."""
    draw, hits, alarms = np.random.default_rng(length), 0, 0
    for _ in range(series):
        times = 1 + NOISE * draw.standard_normal((2, length))
        times *= np.where(draw.random((2, length)) < BAD_NIGHT_SHARE, 1.3, 1)
        first = draw.integers(LEAST_RUNS, length - LEAST_RUNS + 1)
        times[1, first:] *= CHANGE if draw.random() < 0.5 else 1 / CHANGE
        alarms += len(lasting_changes(list(times[0])))
        hits += any(abs(shift.after.start - first) <= 2 for shift in lasting_changes(list(times[1])))
    return hits / series, 100 * alarms / (series * length)


@click.command(help=__doc__)
def main() -> None:
    click.echo("| Runs | Changes found | False alarms in 100 runs |\n|--:|--:|--:|")
    for length in (12, 20, 30, 100):
        found, alarms = rates(length, 1000)
        click.echo(f"| {length} | {found:.0%} | {alarms:.2f} |")


if __name__ == "__main__":
    main()
