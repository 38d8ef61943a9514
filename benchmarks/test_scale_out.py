"""`--what-if gpus=N` against the simulator's rerun."""

from pathlib import Path

from nsys_diagnose import Job, diagnose
from sample_traces.simulator.program import simulate
from sample_traces.simulator.scale_out import scale_out


def holds(seed: int, folder: Path) -> bool:
    job = scale_out(seed)
    alone, together = simulate(job.alone), simulate(job.together)
    path, ranks = alone.recording.write(folder / f"{seed}.sqlite"), job.together.ranks
    answer = diagnose(path, what_if=f"gpus={ranks}", job=Job(parameters=job.parameters)).what_if
    assert answer
    gain = ranks * alone.step_ns / together.step_ns
    print(f"{seed}: {answer.speedup}, true {gain:.2f}")
    return answer.speedup.low <= gain <= answer.speedup.high


def test_nine_ranges_in_ten_hold_the_rerun(tmp_path: Path) -> None:
    assert sum(holds(seed, tmp_path) for seed in range(10)) >= 9
