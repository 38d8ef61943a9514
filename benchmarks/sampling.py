"""How near a sample's diagnosis comes to the full one, on traces that fit in this machine's memory.

python -m benchmarks.sampling --memory-gb N TRACE...
"""

from pathlib import Path

import click

from nsys_diagnose import Diagnosis, diagnose


def ledger_shares(diagnosis: Diagnosis) -> dict[str, float]:
    devices = diagnosis.devices
    total_ns = sum(device.window_ns for device in devices)
    return {cause: sum(device.ledger_ns[cause] for device in devices) / total_ns for cause in devices[0].ledger_ns}


def _row(trace: Path, memory_gb: float) -> str:
    part, whole = diagnose(trace, memory_gb=memory_gb), diagnose(trace)
    if part.sampling is None or whole.sampling is not None:
        return f"{'it fits' if part.sampling is None else 'no full analysis fits'} | | | |"
    ours, theirs = ledger_shares(part), ledger_shares(whole)
    cause = max(theirs, key=lambda cause: abs(ours[cause] - theirs[cause]))
    verdicts = " / ".join(dict.fromkeys(run.verdict.bottleneck for run in (whole, part)))
    step = f"{part.steps.mean_ns / whole.steps.mean_ns - 1:+.1%}" if part.steps and whole.steps else ""
    points = 100 * abs(ours[cause] - theirs[cause])
    return f"{part.sampling.operation_share:.0%} | {verdicts} | {points:.1f} ({cause}) | {step} |"


@click.command(help=__doc__)
@click.argument("traces", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--memory-gb", type=float, required=True, help="Low enough that the traces do not fit.")
def main(traces: tuple[Path, ...], memory_gb: float) -> None:
    click.echo("| Trace | Sampled | Verdict, full / sample | Largest difference of a share, in points | Mean step |")
    click.echo("|---|--:|---|---|--:|")
    for trace in traces:
        click.echo(f"| {trace.stem} | {_row(trace, memory_gb)}")


if __name__ == "__main__":
    main()
