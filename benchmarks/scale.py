"""A large batch and a large job, both of simulated traces. The pages stay in FOLDER, to be looked at.

python -m benchmarks.scale FOLDER
"""

import shutil
from pathlib import Path

import click

from benchmarks.measure import OURS, measure
from sample_traces.simulator.program import simulate
from sample_traces.simulator.scenarios import PLANTERS, planted
from sample_traces.simulator.workload import MS, Workload

DISTINCT_PROFILES = 60  # the rest are copies, which take as long to analyse


def _archive(folder: Path, count: int) -> None:
    causes, paths = list(PLANTERS), [folder / f"team{number % 20}" / f"run{number}.sqlite" for number in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < DISTINCT_PROFILES:
            simulate(planted(number, causes[number % len(causes)])).recording.write(path)
        else:
            shutil.copyfile(paths[number % DISTINCT_PROFILES], path)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--profiles", default=1000, show_default=True)
@click.option("--ranks", default=64, show_default=True)
def main(folder: Path, profiles: int, ranks: int) -> None:
    folder.mkdir(parents=True)
    workload = Workload(
        ranks=ranks, steps=40, layers=8, overlap_comm=True, straggler=ranks // 3, straggler_load_ns=40 * MS
    )
    recordings = simulate(workload, file_per_rank=True).recordings
    files = [out.write(folder / f"rank{rank}.sqlite") for rank, out in enumerate(recordings)]
    cost = measure([*OURS, *files, "-o", folder / "job.html"])
    click.echo(f"{ranks} ranks: {cost}; page {(folder / 'job.html').stat().st_size / 1e6:.1f} MB")

    _archive(folder / "archive", profiles)
    command: list[str | Path] = [*OURS, "batch", folder / "archive", "-o", folder / "audit"]
    first, again = measure(command), measure(command)
    index_mb = (folder / "audit" / "index.html").stat().st_size / 1e6
    click.echo(
        f"{profiles} profiles: {first} ({profiles / first.wall_s:.1f} a second); again {again}; index {index_mb:.1f} MB"
    )


if __name__ == "__main__":
    main()
