"""How often the segments and steps of composed runs are recovered: python -m benchmarks.segments --first 200"""

import argparse
import tempfile
from pathlib import Path

from nsys_diagnose import Diagnosis, diagnose
from sample_traces.simulator.composed import compose
from sample_traces.simulator.truth import TrueSegment

TOLERANCE = 0.05  # of a step or a token
# Where one segment gives way to the next can be argued to within a step, or a share of a short neighbour.
EDGE_SHARE = 0.05


def miss(diagnosis: Diagnosis, truth: list[TrueSegment]) -> str | None:
    """The first thing that differs from the truth."""
    kinds = [segment.kind for segment in diagnosis.segments]
    if kinds != [true.kind for true in truth]:
        return f"segments are {' '.join(kinds)}, not {' '.join(true.kind for true in truth)}"
    for segment, true in zip(diagnosis.segments, truth, strict=True):
        if true.kind != "loop":
            continue
        slack_ns = max(true.step_ns or 0, EDGE_SHARE * (true.end_ns - true.start_ns))
        if max(abs(segment.start_ns - true.start_ns), abs(segment.end_ns - true.end_ns)) > slack_ns:
            return f"the loop at {true.start_ns:,.0f} ns has the wrong ends"
        if true.step_ns and abs((segment.step_ns or 0) / true.step_ns - 1) > TOLERANCE:
            return f"a step is {segment.step_ns:,} ns, not {true.step_ns:,.0f}"
        is_main = diagnosis.steps and segment.start_ns <= diagnosis.steps.series[0].start_ns < segment.end_ns
        # Beside a main loop of other work, the figures are those of a loop that generates tokens.
        if is_main and (true.request_count or not any(own.request_count for own in truth)):
            tokens = diagnosis.generation
            if (tokens and tokens.request_count) != (true.request_count or None):
                return f"requests are {tokens and tokens.request_count}, not {true.request_count}"
            if tokens and true.token_ns and abs(tokens.token_ns / true.token_ns - 1) > TOLERANCE:
                return f"a token is {tokens.token_ns:,} ns, not {true.token_ns:,.0f}"
    return None


def misses(seeds: range, nvtx: bool, folder: Path) -> dict[int, str]:
    reasons = {}
    for seed in seeds:
        run, path = compose(seed, nvtx), folder / f"composed-{seed}.sqlite"
        if reason := miss(diagnose(run.recording.write(path)), run.truth):
            reasons[seed] = reason
        path.unlink()
    return reasons


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for nvtx in (False, True):
            reasons = misses(range(arguments.first, arguments.first + arguments.count), nvtx, Path(folder))
            print(*(f"  seed {seed}: {reason}" for seed, reason in reasons.items()), sep="\n")
            print(f"{'With' if nvtx else 'Without'} NVTX: {arguments.count - len(reasons)} of {arguments.count}")


if __name__ == "__main__":
    main()
