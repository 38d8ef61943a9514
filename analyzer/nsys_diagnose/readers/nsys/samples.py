"""CPU samples, Python samples, and where CUDA calls were made: their call chains, or their OpenACC directives.

Stacks can outnumber every other row of an export, and a diagnosis looks at few, so they are read on demand.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence

import polars as pl

from nsys_diagnose.core import arrays, frames
from nsys_diagnose.core.text import visible
from nsys_diagnose.model.nesting import NO_RANGE, ThreadRanges
from nsys_diagnose.model.trace import Frame, Stack
from nsys_diagnose.readers.events import MAX_NAME_CHARS, in_time_order, source_name, usable_times
from nsys_diagnose.readers.nsys.export import CALLS, NO_ID, THREAD, TIMES, Export, unpack_ids
from nsys_diagnose.readers.tables import Columns

_PYTHON_SAMPLE = "Python Periodic Sampling"
_OPENACC = [f"CUPTI_ACTIVITY_KIND_OPENACC_{kind}" for kind in ("LAUNCH", "DATA", "OTHER")]
_START: Columns = {"start_ns": ("start", pl.Int64)}
_RUNTIME_CALL = re.compile(r"cuda[A-Z][A-Za-z0-9]*")
MAX_MISFIT_SHARE = 0.1


def _is_chain_of(call: str, chain: Stack) -> bool:
    """Some versions of nsys give each call the chain of the call before it."""
    called = _RUNTIME_CALL.match(call)
    named = [own[0] for frame in chain if (own := _RUNTIME_CALL.match(frame.function))]
    return not (called and named) or any(called[0].startswith(own) or own.startswith(called[0]) for own in named)


class ExportStacks:
    """Implements `trace.Stacks`."""

    def __init__(self, export: Export) -> None:
        self._export = export
        self.has_call_stacks = not {"CUDA_CALLCHAINS", *_OPENACC}.isdisjoint(export.file.tables)

    def cpu_samples(self) -> pl.DataFrame:
        columns: Columns = {**_START, **THREAD, "stack": ("id", pl.Int64), "on_cpu": ("cpuCycles", pl.Int64)}
        samples = self._export.file.read("COMPOSITE_EVENTS", columns, unpack_ids)
        # The same table holds the stacks of threads as they go to sleep, which are not samples of CPU time.
        return samples.filter(pl.col("on_cpu").fill_null(1) != 0).drop("on_cpu").drop_nulls().sort("start_ns", "thread")

    def python_samples(self) -> pl.DataFrame:
        file = self._export.file
        columns: Columns = {**_START, **THREAD, "stack": ("rowid", pl.Int64)}
        if not {"jsonText", "jsonTextId"} <= file.columns("NVTX_EVENTS"):
            return file.read("", columns)
        has_json = "eventType = 34 AND coalesce(jsonText, jsonTextId) IS NOT NULL"
        return file.read("NVTX_EVENTS", columns, unpack_ids, where=has_json).drop_nulls().sort("start_ns", "thread")

    def _texts(self, ids: Sequence[int | None]) -> dict[int, str]:
        return dict(self._export.texts(pl.Series(ids, dtype=pl.Int64)).iter_rows())

    def _paths(self, ids: Sequence[int | None]) -> dict[int, str]:
        """Whole paths, for `source_name`: these are known to be files, whatever their names."""
        paths = self._export.raw_texts(pl.Series(ids, dtype=pl.Int64))
        return {key: visible((path or "")[:MAX_NAME_CHARS]) for key, path in paths.items()}

    def _chains(self, table: str, ids: Sequence[int]) -> list[Stack]:
        columns = {name: (name, pl.Int64) for name in ("id", "stackDepth", "symbol", "module")}
        rows = self._export.file.lookup(table, columns, "id", ids).drop_nulls().sort("id", "stackDepth")
        texts, paths = self._texts(list(rows["symbol"])), self._paths(list(rows["module"]))
        stacks = defaultdict(list)
        for stack, _, symbol, module in rows.iter_rows():
            stacks[stack].append(Frame(texts.get(symbol, ""), source_name(paths.get(module, "")), library=None))
        return [tuple(stacks[stack]) for stack in ids]

    def cpu_stacks(self, ids: Sequence[int]) -> list[Stack]:
        return self._chains("SAMPLING_CALLCHAINS", ids)

    def python_stacks(self, ids: Sequence[int]) -> list[Stack]:
        columns = {"row": ("rowid", pl.Int64), "text": ("jsonText", pl.String), "id": ("jsonTextId", pl.Int64)}
        rows = self._export.file.lookup("NVTX_EVENTS", columns, "rowid", ids)
        interned = self._export.raw_texts(rows["id"])
        samples = {}
        for row, text, text_id in rows.iter_rows():
            try:
                sampled = json.loads(text or interned.get(text_id, ""))[_PYTHON_SAMPLE]["Frames"]
                samples[row] = [(int(frame["Function"]), int(frame["File"]), int(frame["Line"])) for frame in sampled]
            except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
                continue  # some other mark's payload
        keys = [key for sample in samples.values() for frame in sample for key in frame[:2] if abs(key) < 2**63]
        texts, paths = self._texts(keys), self._paths(keys)

        def frame(function: int, file: int, line: int) -> Frame:
            path = paths.get(file, "")
            library = bool(re.search(r"-packages[/\\]|[/\\]lib[/\\]python\d|^<frozen", path, re.I))
            return Frame(texts.get(function, ""), f"{source_name(path)}:{line}", library)

        return [tuple(frame(*entry) for entry in samples.get(row, ())) for row in ids]

    def _directives(self, calls: pl.DataFrame) -> list[Stack]:
        """For each thread and start_ns, the OpenACC directive that the thread was carrying out."""
        places: Columns = {
            "function": ("funcName", pl.Int64),
            "file": ("srcFile", pl.Int64),
            "line": ("lineNo", pl.Int64),
        }
        records = frames.stacked(
            [self._export.file.read(own, {**TIMES, **THREAD, **places}, unpack_ids) for own in _OPENACC]
        )
        records = frames.filtered(
            records, pl.all_horizontal(pl.all().is_not_null()), usable_times(), pl.col("line") > 0
        )
        records = in_time_order(records, "thread", "line")
        rows = ThreadRanges(records).rows_at(*arrays.columns(calls, "thread", "start_ns"))
        found = records.select(*places)[rows[rows != NO_RANGE]]
        texts, paths = self._texts(list(found["function"])), self._paths(list(found["file"]))
        stacks = (
            (Frame(texts.get(function, ""), f"{source_name(paths.get(file, ''))}:{line}", library=False),)
            for function, file, line in found.iter_rows()
        )
        return [() if row == NO_RANGE else next(stacks) for row in rows]

    def call_stacks(self, calls: pl.DataFrame) -> list[Stack]:
        file, keys = self._export.file, ["thread", "correlation"]
        if not self.has_call_stacks:
            return [()] * calls.height
        wanted: Columns = {
            **_START,
            **THREAD,
            "correlation": ("correlationId", pl.UInt32),
            "stack": ("callchainId", pl.Int64),
            "name": ("nameId", pl.Int64),
        }
        rows = unpack_ids(file.lookup(CALLS, wanted, "correlationId", calls["correlation"].to_list()))
        rows = rows.sort("stack", "start_ns", nulls_last=True).unique(keys, keep="first")
        rows = calls.select(keys).join(rows, on=keys, how="left", maintain_order="left").fill_null(NO_ID)
        chains = self._chains("CUDA_CALLCHAINS", rows["stack"].to_list())
        names = self._texts(list(rows["name"]))
        fits = [_is_chain_of(names.get(name, ""), chain) for name, chain in zip(rows["name"], chains, strict=True)]
        if sum(not own for own in fits) > MAX_MISFIT_SHARE * sum(map(bool, chains)):
            fits = [False] * len(fits)  # the rest fit only because the call before has the same name
        chains = [chain if own else () for chain, own in zip(chains, fits, strict=True)]
        return [directive or chain for directive, chain in zip(self._directives(rows), chains, strict=True)]
