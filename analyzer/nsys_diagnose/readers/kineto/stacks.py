"""Python stacks, from the function calls that `with_stack=True` records."""

import re
import sys
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache

import numpy as np
import polars as pl

from nsys_diagnose.catalogue.meanings import PACKAGE_FILE
from nsys_diagnose.core.arrays import Ints, categories, column, groups
from nsys_diagnose.model.nesting import NO_RANGE, RangeTree
from nsys_diagnose.model.trace import Frame, Stack
from nsys_diagnose.readers.events import in_time_order, source_name

SAMPLES = 200_000  # over all threads; a cause that takes 1% of the run still gets many more than are looked at

_FUNCTION = re.compile(r"(.*)\((\d+)\): (.*)")
# Kineto strips the folders of sys.path, so only its first folder tells a library's file from the program's.
_LIBRARIES = sys.stdlib_module_names | {"torch", "triton", "numpy", "typing_extensions"}
_NO_SAMPLES = pl.DataFrame(schema=dict.fromkeys(("start_ns", "thread", "stack"), pl.Int64))


@cache
def _frame(name: str) -> Frame:
    """A name is as in `train.py(12): step`, `nn.Module: Linear_0` or `<built-in method item of Tensor at 0x7f00>`."""
    if not (parts := _FUNCTION.fullmatch(name)):
        return Frame(re.sub(r" at 0x[0-9a-f]+", "", name), "module" if name.startswith("nn.") else "built in", True)
    path, line, function = parts.groups()
    library = bool(re.search(r"^<|torchinductor|[/\\]lib[/\\]python\d", path))
    if re.match(r"[/\\~.<\u2026]|[A-Za-z]:", path):
        path = source_name(path)
    return Frame(function, f"{path}:{line}", library or re.split(r"[/\\.]", path)[0] in _LIBRARIES)


@lru_cache(maxsize=2**12)
def telling_line(call_stack: str) -> str:
    """Of an operator's stack as old versions write it, the innermost line of the user's, or else the innermost."""
    lines = call_stack.split(";")
    frames = zip(lines, map(_frame, lines), strict=True)
    return next((line for line, own in frames if not (own.library or PACKAGE_FILE.match(own.place))), lines[0])


class PythonCalls:
    """Implements `trace.Stacks`. Calls are exact, so samples are taken from them at even intervals."""

    def __init__(self, python: pl.DataFrame, calls: pl.DataFrame) -> None:
        self._python, self._calls = python, calls

    @cached_property
    def _trees(self) -> dict[int, tuple[Ints, RangeTree]]:
        """For each thread, its rows and how they nest."""
        self._python = in_time_order(self._python, "thread", "name")
        threads = groups(column(self._python, "thread"))
        return {thread: (rows, RangeTree(self._python.select("start_ns", "end_ns")[rows])) for thread, rows in threads}

    def _innermost(self, thread: int, times_ns: Ints) -> pl.DataFrame:
        rows, tree = self._trees[thread]
        inside = (places := tree.innermost_at(times_ns)) != NO_RANGE
        found = {"start_ns": times_ns[inside], "thread": np.full(inside.sum(), thread), "stack": rows[places[inside]]}
        return pl.DataFrame(found)

    def cpu_samples(self) -> pl.DataFrame:
        return _NO_SAMPLES

    def cpu_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return []

    def python_samples(self) -> pl.DataFrame:
        count = SAMPLES // max(len(self._trees), 1)
        times_ns = np.linspace(0, column(self._python, "end_ns").max(initial=0), count).astype(np.int64)
        samples = [self._innermost(thread, times_ns) for thread in self._trees]
        return pl.concat([_NO_SAMPLES, *samples]).sort("start_ns", "thread")

    def python_stacks(self, ids: Sequence[int]) -> list[Stack]:
        trees, names, stacks = self._trees, categories(self._python["name"]), dict[int, Stack]()
        threads, codes = column(self._python, "thread"), column(self._python, "name")
        for row in set(ids):
            rows, tree = trees[threads[row]]
            place, frames = int(np.searchsorted(rows, row)), []
            while place != NO_RANGE:
                frames.append(_frame(names[codes[rows[place]]]))
                place = tree.parent[place]
            stacks[row] = tuple(frames)
        return [stacks[row] for row in ids]

    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]:
        keys = ["thread", "correlation"]
        made = self._calls.join(calls, on=keys, how="semi").unique(keys, keep="first")
        made = calls.select(keys).with_row_index().join(made, on=keys)
        stacks: list[Stack] = [()] * calls.height
        for thread, own in groups(column(made, "thread")):
            if thread in self._trees:
                rows, tree = self._trees[thread]
                inside = (places := tree.innermost_at(column(made, "start_ns")[own])) != NO_RANGE
                found = self.python_stacks(rows[places[inside]].tolist())
                for index, stack in zip(column(made, "index")[own][inside], found, strict=True):
                    stacks[index] = stack
        return stacks
