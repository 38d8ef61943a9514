"""Move each constant that finds loops or infers causes by 20% either way, and see which real traces change.

python -m benchmarks.sensitivity CORPUS

A trace has changed if its verdict has, or if its mean step has moved by over 8%. A whole number is rounded up.
"""

import ast
import json
import lzma
import math
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import click

from nsys_diagnose import InputError
from nsys_diagnose.catalogue.matching import UserPatterns
from nsys_diagnose.core.machine import usable_cpus
from nsys_diagnose.events.build import Timeline, build_timeline, with_collectives
from nsys_diagnose.events.idle.host import HostActivity
from nsys_diagnose.events.idle.ledger import build_ledgers
from nsys_diagnose.events.joining.merging import merge
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.ledger import Ledger, bottleneck_of
from nsys_diagnose.model.options import Selection
from nsys_diagnose.program.choice import choose_window
from nsys_diagnose.program.pacing import find_pace
from nsys_diagnose.readers.inputs import load

LEDGER_MODULES = ("events.idle.batches",)
STRUCTURE_MODULES = (
    "repeats",
    "boundaries",
    "tree",
    "step_evidence",
    "cuts",
    "loops",
    "labelling",
    "segments",
    "tokens",
    "pacing",
)
BY_DEFINITION = ("MIN_NAMED_STEPS",)  # it takes two starts to time a step
CHANGE, STEP_TOLERANCE = 0.2, 0.08


class Move(NamedTuple):
    module: str
    name: str
    key: str | None
    """In a table of weights."""
    value: float

    def __str__(self) -> str:
        return f"{self.module}.{self.name}{f'[{self.key}]' if self.key else ''} = {self.value:g}"


class Answer(NamedTuple):
    verdict: str
    step_ns: float


def _moved(value: float) -> list[float]:
    moved = (value * (1 - CHANGE), value * (1 + CHANGE))
    return sorted({math.ceil(own) for own in moved} - {value}) if isinstance(value, int) else list(moved)


def moves() -> Iterator[Move]:
    for name in (*LEDGER_MODULES, *(f"program.{name}" for name in STRUCTURE_MODULES)):
        module = import_module(f"nsys_diagnose.{name}")
        statements = ast.parse(Path(module.__file__ or "").read_text()).body
        targets = (node for own in statements if isinstance(own, ast.Assign) for node in ast.walk(own.targets[0]))
        for constant in (node.id for node in targets if isinstance(node, ast.Name) and node.id.isupper()):
            value = vars(module)[constant]
            for key, number in value.items() if isinstance(value, dict) else [(None, value)]:
                if isinstance(number, int | float) and constant not in BY_DEFINITION:
                    yield from (Move(name, constant, key, moved) for moved in _moved(number))


def _made(move: Move) -> ExitStack:
    """Also in the modules that import the constant."""
    stack, usual = ExitStack(), vars(sys.modules[f"nsys_diagnose.{move.module}"])[move.name]
    if move.key:
        stack.enter_context(patch.dict(usual, {move.key: move.value}))
        return stack
    for name, module in list(sys.modules.items()):
        if (
            name.startswith(("nsys_diagnose.program", f"nsys_diagnose.{move.module}"))
            and vars(module).get(move.name) is usual
        ):
            stack.enter_context(patch.object(module, move.name, move.value))
    return stack


def _explained(timeline: Timeline) -> tuple[HostActivity, list[Ledger]]:
    activity = HostActivity(timeline, UserPatterns(None, None))
    return activity, build_ledgers(timeline, activity)


def _answer(timeline: Timeline, activity: HostActivity, ledgers: list[Ledger]) -> Answer:
    window = choose_window(timeline, ledgers, Selection())
    verdict = bottleneck_of({cause: window.time_ns(cause) for cause in Cause})
    paced = ", paced" if find_pace(window, timeline, activity) else ""
    return Answer(verdict + paced, window.leader.step_ns if window.leader else 0)


def _timeline(corpus: Path, inputs: list[str], stack: ExitStack) -> Timeline:
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for name in inputs:
        content = (corpus / name).read_bytes()
        (folder / Path(name).name.removesuffix(".xz")).write_bytes(
            lzma.decompress(content) if name.endswith(".xz") else content
        )
    traces, loaded = load(sorted(folder.iterdir()), stack)
    return build_timeline(merge([with_collectives(trace, None) for trace in traces], loaded.trace_names)[0])


def _changes(corpus: Path, only: str, inputs: list[str]) -> list[tuple[Move, Answer, Answer]] | None:
    """None for a trace with no GPU work."""
    with ExitStack() as stack:
        try:
            timeline = _timeline(corpus, inputs, stack)
        except InputError:
            return None
        if not timeline.gpus:
            return None
        explained, changes = _explained(timeline), []
        usual = _answer(timeline, *explained)
        for move in (move for move in moves() if only in str(move)):
            with _made(move):
                if move.module in LEDGER_MODULES:
                    activity = HostActivity(timeline, UserPatterns(None, None))
                    waits = [
                        {pid: own.total_ns for pid, own in each.batches.items()} for each in (activity, explained[0])
                    ]
                    moved = (
                        usual
                        if waits[0] == waits[1]
                        else _answer(timeline, activity, build_ledgers(timeline, activity))
                    )
                else:
                    moved = _answer(timeline, *explained)
            if moved.verdict != usual.verdict or abs(moved.step_ns - usual.step_ns) > STEP_TOLERANCE * usual.step_ns:
                changes.append((move, usual, moved))
        return changes


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--only", default="", help="Only the constants whose module or name holds this text.")
@click.option("--match", default="", help="Only the cases whose name holds this text.")
def main(corpus: Path, only: str, match: str) -> None:
    real: dict[tuple[str, ...], str] = {}
    for case in json.loads((corpus / "cases.json").read_text()):
        is_trace = all(name.startswith(("traces/", "kineto/")) for name in case["inputs"])
        if is_trace and match in case["name"]:
            real.setdefault(tuple(case["inputs"]), case["name"])
    by_move, traces, changed = defaultdict(list), 0, 0
    with ProcessPoolExecutor(usable_cpus(), get_context("spawn")) as pool:
        for name, changes in zip(
            real.values(), pool.map(partial(_changes, corpus, only), map(list, real)), strict=True
        ):
            traces, changed = traces + (changes is not None), changed + bool(changes)
            for move, usual, moved in changes or ():
                by_move[move].append(name)
                steps = f"{usual.step_ns / 1e6:.3g} to {moved.step_ns / 1e6:.3g} ms"
                click.echo(f"{name}: {move}: {usual.verdict} to {moved.verdict}, {steps}")
    tried, most = sum(only in str(move) for move in moves()), max(map(len, by_move.values()), default=0)
    click.echo(f"{tried} moves on {traces} traces: {changed} traces change, and no one move changes more than {most}")


if __name__ == "__main__":
    main()
