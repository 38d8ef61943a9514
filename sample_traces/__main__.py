"""Write the samples again: python -m sample_traces"""

from pathlib import Path

from sample_traces.simulator.counters import write_counters
from sample_traces.simulator.program import simulate
from sample_traces.simulator.scenarios import SAMPLES


def write_samples(folder: Path) -> None:
    for name, workload in SAMPLES.items():
        simulate(workload).recording.write(folder / f"simulated-{name}.sqlite")
    write_counters(SAMPLES["data-stall"], folder / "simulated-data-stall.ncu.csv")


if __name__ == "__main__":
    write_samples(Path(__file__).parent)
