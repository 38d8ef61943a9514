"""Time and memory against the ranks of one job. Rank 1's loader is late; the other ranks are copies of rank 0.

python -m benchmarks.ranks [--kernels N] [--keep FOLDER] [--scheduler ADDRESS] RANKS...
"""

import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import click

from benchmarks.measure import OURS, measure
from sample_traces.simulator.program import simulate
from sample_traces.simulator.recording import Recording
from sample_traces.simulator.workload import MS, Workload

LAYERS = 48


def write_ranks(folder: Path, ranks: int, kernels: int) -> list[Path]:
    def recordings(steps: int) -> list[Recording]:
        workload = Workload(
            ranks=2, steps=steps, layers=LAYERS, overlap_comm=True, straggler=1, straggler_load_ns=200 * MS
        )
        return simulate(workload, file_per_rank=True).recordings

    per_step = len(recordings(4)[0].rows["CUPTI_ACTIVITY_KIND_KERNEL"]) / 4
    paths = [folder / f"rank{rank}.sqlite" for rank in range(ranks)]
    for recording, path in zip(recordings(round(kernels / per_step)), paths, strict=False):
        recording.write(path)
    for rank, path in list(enumerate(paths))[2:]:
        with closing(sqlite3.connect(shutil.copyfile(paths[0], path))) as database, database:
            database.execute("UPDATE MPI_RANKS SET rank = ?", [rank])
    return paths


@click.command(help=__doc__)
@click.argument("counts", nargs=-1, required=True, type=click.IntRange(2))
@click.option("--kernels", default=100_000, show_default=True, help="Of each rank.")
@click.option("--keep", type=click.Path(exists=True, path_type=Path), help="Leave the traces and pages here.")
@click.option("--scheduler", help="Run each job once more through this Dask cluster, and compare the results.")
def main(counts: tuple[int, ...], kernels: int, keep: Path | None, scheduler: str | None) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = keep or Path(name)
        paths = write_ranks(folder, max(counts), kernels)
        for count in counts:
            page, result = folder / f"{count}.html", folder / f"{count}.json"
            cost = measure([*OURS, *paths[:count], "-o", page, "--json", result])
            late = json.loads(result.read_bytes())["ranks"]["straggler"]
            click.echo(f"{count} ranks: {cost}; page {page.stat().st_size / 1e6:.1f} MB; straggler {late}")
            if scheduler:
                far = folder / "far.json"
                cost = measure([*OURS, *paths[:count], "-o", page, "--json", far, "--scheduler", scheduler])
                click.echo(f"  through Dask: {cost}; the same result: {far.read_bytes() == result.read_bytes()}")


if __name__ == "__main__":
    main()
