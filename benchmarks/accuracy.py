"""How well the replay predicts: against the simulator's reruns, and on real traces with nothing changed.

python -m benchmarks.accuracy [--workloads N] [REAL_TRACE...]
"""

import random
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import click

from benchmarks.pairs import gain_of
from nsys_diagnose import diagnose
from sample_traces.simulator.held_up import simulate_loop
from sample_traces.simulator.program import simulate
from sample_traces.simulator.root_causes import RECIPES, planted_pair
from sample_traces.simulator.scenarios import FIXES, PLANTERS, fix_for, planted

UNPLANTED_FIXES = ("kernels=2", "kernels:gemm=3", "h2d=2")
TOP_FIXES = 3
WORKLOADS_PER_RECIPE = 12  # so many workloads of the first kind are run for each one of a recipe
MAX_REPLAY_ERROR = 0.02


@dataclass(frozen=True)
class Trial:
    fixes: tuple[str, ...]
    mixed: bool
    error: float
    """Predicted step time over the rerun's, less one."""
    in_range: bool


def trial(seed: int, folder: Path) -> Trial:
    """Plant one to three causes, then fix some of them, or change something else."""
    draw = random.Random(seed)
    causes = draw.sample(list(PLANTERS), draw.choice([1, 1, 2, 2, 3]))
    workload = fixed = planted(seed, *causes)
    fixes = [fix_for(workload, cause) for cause in causes[: draw.randint(1, len(causes))]]
    if draw.random() < 0.2:
        fixes = [draw.choice(UNPLANTED_FIXES)]
    for fix in fixes:
        fixed = FIXES[fix](fixed)
    before = simulate(workload)
    what_if = diagnose(before.recording.write(folder / "trial.sqlite"), what_if=fixes).what_if
    assert what_if is not None
    after_ns = simulate(fixed).step_ns
    predicted_ns = what_if.step_ns or float("inf")
    in_range = what_if.speedup.low <= before.step_ns / after_ns <= what_if.speedup.high
    return Trial(tuple(fixes), len(causes) > 1, predicted_ns / after_ns - 1, in_range)


def recipe_trial(recipe: str, seed: int, folder: Path) -> Trial:
    """Plant a root cause, and make the change that its finding advises. A finding that is not advised is a miss."""
    pair = planted_pair(recipe, seed)
    before = simulate_loop(pair.before)
    advised = [
        finding
        for finding in diagnose(before.recording.write(folder / "trial.sqlite")).findings
        if finding.worth_fixing
    ]
    found = next((finding for finding in advised[:TOP_FIXES] if finding.id == pair.finding), None)
    speedup = gain_of(found, pair.variant) if found else None
    truth = before.step_ns / simulate_loop(pair.after).step_ns
    if speedup is None:
        return Trial((recipe,), False, truth - 1, in_range=False)
    return Trial((recipe,), False, truth / speedup.expected - 1, speedup.low <= truth <= speedup.high)


def _row(name: str, trials: list[Trial]) -> str:
    errors = sorted(abs(outcome.error) for outcome in trials)
    held = statistics.mean(outcome.in_range for outcome in trials)
    median, ninetieth = statistics.median(errors), errors[len(errors) * 9 // 10]
    return f"| {name} | {len(trials)} | {median:.1%} | {ninetieth:.1%} | {held:.0%} |"


def _simulated(first_seed: int, count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trials = [trial(seed, Path(folder)) for seed in range(first_seed, first_seed + count)]
        seeds = range(first_seed, first_seed + max(count // WORKLOADS_PER_RECIPE, 1))
        recipes = {recipe: [recipe_trial(recipe, seed, Path(folder)) for seed in seeds] for recipe in RECIPES}
    groups = defaultdict(list)
    for outcome in trials:
        groups[f"`{outcome.fixes[0]}`" if len(outcome.fixes) == 1 else "several fixes at once"].append(outcome)
    click.echo(
        "| Simulated workloads | Count | Median error | 90th percentile | Range holds the truth |\n"
        "|---|--:|--:|--:|--:|"
    )
    click.echo(_row("all", trials))
    click.echo(_row("with mixed causes", [outcome for outcome in trials if outcome.mixed] or trials))
    for name in sorted(groups):
        click.echo(_row(name, groups[name]))
    for recipe, outcomes in recipes.items():
        click.echo(_row(f"advised: {recipe}", outcomes))


def _real(traces: tuple[Path, ...]) -> None:
    checks = {path.name: check for path in traces if (check := diagnose(path).replay)}
    for name, check in checks.items():
        if abs(check.error) > MAX_REPLAY_ERROR or check.carried_share > MAX_REPLAY_ERROR:
            click.echo(f"{name}: error {check.error:+.1%}, carried over {check.carried_share:.1%}")
    errors = [abs(check.error) for check in checks.values()]
    within = sum(error <= MAX_REPLAY_ERROR for error in errors)
    click.echo(f"Unchanged replay: {within} of {len(errors)} within 2%, median error {statistics.median(errors):.2%}")


@click.command(help=__doc__)
@click.argument("traces", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--workloads", default=300, show_default=True)
@click.option("--first-seed", default=10_000, show_default=True, help="The tests use seeds below this.")
def main(traces: tuple[Path, ...], workloads: int, first_seed: int) -> None:
    if workloads:
        _simulated(first_seed, workloads)
    if traces:
        _real(traces)


if __name__ == "__main__":
    main()
