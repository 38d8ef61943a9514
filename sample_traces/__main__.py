"""Write the samples again: python -m sample_traces"""

from pathlib import Path

from sample_traces.simulator.counters import write_counters
from sample_traces.simulator.exchange_faults import halo_exchange
from sample_traces.simulator.program import simulate
from sample_traces.simulator.scenarios import SAMPLES
from sample_traces.simulator.server import Server, simulate_server
from sample_traces.simulator.workload import MS, US, Workload


def write_samples(folder: Path) -> None:
    for name, workload in SAMPLES.items():
        simulate(workload).recording.write(folder / f"simulated-{name}.sqlite")
    server = Server(requests=16, output_tokens=12, layers=4, graph_tokens=1, dispatch_ns=200 * US, prompt_tokens=120)
    late_rank = Workload(ranks=4, layers=2, steps=12, overlap_comm=True, straggler=2, straggler_load_ns=12 * MS)
    simulate_server(server).recording.write(folder / "simulated-server.sqlite")
    simulate(late_rank).recording.write(folder / "simulated-late-rank.sqlite")
    halo_exchange(0).out.write(folder / "simulated-halo-exchange.sqlite")
    write_counters(SAMPLES["data-stall"], folder / "simulated-data-stall.ncu.csv")


if __name__ == "__main__":
    write_samples(Path(__file__).parent)
