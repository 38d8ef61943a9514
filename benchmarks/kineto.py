"""The whole command on a large PyTorch profiler trace, made by repeating a real one end to end.

python -m benchmarks.kineto TRACE.json.gz [--gb N]
"""

import gzip
import tempfile
from pathlib import Path
from typing import Any

import click
import msgspec

from benchmarks.measure import OURS, measure


def tile(source: Path, target: Path, size_bytes: float) -> int:
    """Returns the number of events written."""
    document = msgspec.json.decode(gzip.decompress(source.read_bytes()))
    events: list[dict[str, Any]] = document.pop("traceEvents")
    timed = [event for event in events if event["ph"] == "X"]
    length_us = max(event["ts"] + event["dur"] for event in timed) - min(event["ts"] for event in timed)
    linked = [event["args"] for event in events if "correlation" in event.get("args", ())]
    id_step, count = max(args["correlation"] for args in linked) - min(args["correlation"] for args in linked) + 1, 0
    with target.open("wb") as file:
        file.write(msgspec.json.encode(document)[:-1] + b', "traceEvents": [')
        while file.tell() < size_bytes:
            file.write(b"," * bool(count) + msgspec.json.format(msgspec.json.encode(events), indent=0)[1:-1])
            count += len(events)
            for event in timed:
                event["ts"] = round(event["ts"] + length_us, 3)
            for args in linked:
                args["correlation"] += id_step
        file.write(b"]}")
    return count


@click.command(help=__doc__)
@click.argument("trace", type=click.Path(exists=True, path_type=Path))
@click.option("--gb", default=1.0, show_default=True)
def main(trace: Path, gb: float) -> None:
    with tempfile.TemporaryDirectory() as name:
        large = Path(name) / "large.pt.trace.json"
        count = tile(trace, large, gb * 1e9)
        cost = measure([*OURS, large, "-o", Path(name) / "report.html"])
        click.echo(f"{large.stat().st_size / 1e9:.2f} GB, {count:,} events: {cost}")


if __name__ == "__main__":
    main()
