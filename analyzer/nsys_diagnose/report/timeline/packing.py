"""The timeline's data for the page: a JSON description, and columns of integers that gzip well.

`templates/timeline/data.js` reads it. Times count from `origin_s`; those in columns are in ticks.
"""

from collections import defaultdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nsys_diagnose.core import frames, parallel, units
from nsys_diagnose.core.arrays import Ints, run_starts
from nsys_diagnose.core.intervals import Span, Spans
from nsys_diagnose.model.detail import Detail
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.report import words
from nsys_diagnose.report.embedding import pack, pack_json
from nsys_diagnose.report.timeline import places, sources
from nsys_diagnose.report.timeline.density import Bins, Density, densities, density_series, metric_means
from nsys_diagnose.report.timeline.sources import GPU_TABLES, HOST_TABLES, STEP_TABLES, Events, Look, Source, Table
from nsys_diagnose.report.timeline.thinning import Crowding, detailed_stretches, kept_rows

MAX_EVENTS = 700_000  # at up to 2.5 bytes each, what fits beside plotly.js in 4 MB; a browser draws them all at once
MIN_EVENTS = 500  # if not even these fit, the page goes without a timeline
EXACT_EVENTS = 100_000  # up to here times are exact; beyond, rounding them nearly halves the bytes
COARSE_TICK_NS = 100  # a tenth of the shortest kernels
MAX_BINS = 4_000  # of density: a few for each pixel
MAX_DENSITY_CELLS = 200_000  # over all lanes; likewise for sampled metrics
NO_ROW = -1  # of the calls, for an operation without a launch
RETRY_MARGIN = 0.93  # a second try aims this far under the room, so that it is usually the last


class PackedTimeline(NamedTuple):
    description: str
    columns: str
    kept_count: int
    event_count: int

    @property
    def size_bytes(self) -> int:
        return len(self.description) + len(self.columns)


class _Columns:
    """Signed integers as zigzag codes, with all lowest bytes first, then all second bytes, and so on."""

    def __init__(self) -> None:
        self.data = bytearray()

    def add(self, values: Ints) -> dict[str, int]:
        values = values.astype(np.int64, copy=False)
        codes = ((values << 1) ^ (values >> 63)).astype("<u8")
        width = (int(codes.max(initial=0)).bit_length() + 7) // 8
        place = {"offset": len(self.data), "count": len(values), "width": width}
        self.data += codes.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes()
        return place

    def add_steps(self, values: Ints) -> dict[str, int]:
        return self.add(np.diff(values, prepend=0))


def _joined(parts: list[tuple[Source, Ints]]) -> tuple[Events, list[Look]]:
    """One table's events, lane by lane, with `row`: each one's place in its source."""
    described, numbers = [], dict[Look, int]()
    for source, rows in parts:
        events, looks = source.described(rows)
        shared = np.array([numbers.setdefault(look, len(numbers)) for look in looks], np.int64)
        described.append(events | {"look": shared[events["look"]], "row": rows})
    events = {name: np.concatenate([own[name] for own in described]) for name in described[0]}
    order = np.lexsort([events[name] for name in ("start_ns", "lane", "owner")])
    return {name: values[order] for name, values in events.items()}, list(numbers)


class TimelinePacker:
    def __init__(self, diagnosis: DiagnosisFields, detail: Detail) -> None:
        self._diagnosis, self._detail = diagnosis, detail
        # The system calls of threads that have nothing else to show are left to the Perfetto file.
        silent = detail.threads.filter("system_only")["thread"]
        self._sources = [
            source._replace(events=frames.filtered(source.events, ~pl.col("thread").is_in(silent.implode())))
            if source.table in (Table.OS, Table.OVERHEAD) and len(silent)
            else source
            for source in sources.sources_of(diagnosis, detail)
        ]
        self._sources = [source for source in self._sources if source.events.height]
        self._crowding = Crowding(self._sources)
        first_ns = min(int(source.start_ns[0]) for source in self._sources)
        self._run = Span(first_ns, max(int(source.end_ns.max()) for source in self._sources) + 1)
        self._origin_ns = first_ns // units.SECOND * units.SECOND
        self._window = Span(
            min(gpu.window.hull.start_ns for gpu in detail.gpus), max(gpu.window.hull.end_ns for gpu in detail.gpus)
        )
        self._fullest_count = min(MAX_EVENTS, self._crowding.total)

    def _relative(self, span: tuple[int, int]) -> list[int]:
        return [int(time_ns) - self._origin_ns for time_ns in span]

    def _listed(self, spans: Spans) -> list[list[int]]:
        return list(map(self._relative, zip(spans.start_ns, spans.end_ns, strict=True)))

    def _bins(self, bins: Bins) -> dict[str, int]:
        return {"start": bins.start_ns - self._origin_ns, "width": bins.width_ns}

    @cached_property
    def _density(self) -> tuple[Bins, dict[Table, list[Density]]]:
        """Ranges nest, so no one share describes their lane."""
        binned = [source for source in self._sources if source.table not in (Table.RANGES, Table.SEGMENTS)]
        series = parallel.each(density_series, binned)
        number = min(MAX_BINS, MAX_DENSITY_CELLS // sum(map(len, series)) + 1)
        bins = Bins(self._run.start_ns, self._run.length_ns // number + 1, number)
        by_table = defaultdict[Table, list[Density]](list)
        for source, rows in zip(binned, series, strict=True):
            by_table[source.table] += densities(source, rows, bins)
        return bins, by_table

    def _stretches(self, budget: int) -> Spans:
        leader = self._diagnosis.steps.device if self._diagnosis.steps else self._detail.gpus[0].key
        edges_ns = next(gpu.step_edges_ns for gpu in self._detail.gpus if gpu.key == leader)
        evidence = places.evidence(self._diagnosis, self._detail)
        return detailed_stretches(self._crowding, self._run, self._window, edges_ns, evidence, budget)

    def _lanes(self, table: Table, events: Events, density: list[Density], out: _Columns) -> list[dict[str, Any]]:
        firsts = np.flatnonzero(run_starts(events["owner"]) | run_starts(events["lane"]))
        lanes = zip(events["owner"][firsts].tolist(), events["lane"][firsts].tolist(), strict=True)
        counts = dict(zip(lanes, np.diff(firsts, append=len(events["lane"])).tolist(), strict=True))
        series = defaultdict(list)
        for owner, lane, style, percent in density:
            series[owner, lane].append({"style": style, "percent": out.add(percent)})
        range_word = words.range_name(self._diagnosis)
        return [
            {"owner": owner, "name": sources.lane_name(table, lane, range_word), "count": counts.get((owner, lane), 0)}
            | {"density": series[owner, lane]}
            for owner, lane in sorted({*counts, *series})
        ]

    def _gpus(self, out: _Columns) -> list[dict[str, Any]]:
        devices, gpus = {device.key: device for device in self._diagnosis.devices}, self._detail.gpus
        most_bins = MAX_DENSITY_CELLS // 16 // len(gpus) + 1
        return [
            {
                "key": gpu.key,
                "name": devices[gpu.key].name,
                "shift": devices[gpu.key].shift_ns,
                "extent": self._relative(gpu.extent),
                "window": self._relative(gpu.window.hull),
                "metrics": [
                    {"name": name, "bins": self._bins(bins), "percent": out.add(percent)}
                    for name, bins, percent in metric_means(gpu, most_bins)
                ],
            }
            for gpu in gpus
        ]

    def _threads(self, tables: dict[str, Any]) -> list[dict[str, Any]]:
        """Those that have a lane. Lanes then name their thread by its place here, since its id is too wide for JSON."""
        lanes = [lane for table in HOST_TABLES if table in tables for lane in tables[table]["lanes"]]
        shown = self._detail.threads.filter(pl.col("thread").is_in([lane["owner"] for lane in lanes]))
        numbers = {thread: number for number, thread in enumerate(shown["thread"])}
        for lane in lanes:
            lane["owner"] = numbers[lane["owner"]]
        return [
            {"title": sources.thread_title(row), "process": sources.process_title(row), "role": row["role"]}
            | {"leader": numbers.get(row["leader"])}
            for row in shown.iter_rows(named=True)
        ]

    def _views(self) -> dict[str, list[int]]:
        gpus = self._detail.gpus
        spans = {
            "run": Span(min(gpu.extent.start_ns for gpu in gpus), max(gpu.extent.end_ns for gpu in gpus)),
            "window": self._window,
            "step": places.typical_step(self._detail),
            "path": places.path_span(self._detail),
        }
        return {name: self._relative(span) for name, span in spans.items() if span and span.length_ns}

    def _pack(self, budget: int) -> PackedTimeline:
        every, whole = self._sources, self._crowding.total <= budget
        stretches = Spans.of([self._run.start_ns], [self._run.end_ns]) if whole else self._stretches(budget)
        rows = [np.arange(s.events.height) for s in every] if whole else kept_rows(every, stretches, self._run, budget)
        bins, density = (None, {}) if whole else self._density
        tick_ns = 1 if self._crowding.total <= min(budget, EXACT_EVENTS) else COARSE_TICK_NS
        parts = defaultdict(list)
        for source, own in zip(every, rows, strict=True):
            parts[source.table].append((source, own))
        joined = dict(zip(parts, parallel.each(_joined, parts.values()), strict=True))

        out, tables = _Columns(), dict[str, Any]()
        for table, (events, looks) in joined.items():
            start, end = ((events[key] - self._origin_ns + tick_ns // 2) // tick_ns for key in ("start_ns", "end_ns"))
            nested = table == Table.RANGES  # these begin near the start of the one before, and others near its end
            tables[table] = {
                "scope": "gpu" if table in GPU_TABLES else "thread" if table in HOST_TABLES else "run",
                "lanes": self._lanes(table, events, density.get(table, []), out),
                "looks": looks,
                "nested": nested,
                "start": out.add(start - np.append(0, start if nested else end)[:-1]),
                "length": out.add(end - start),
                "look": out.add(events["look"]),
            }
            if table in STEP_TABLES:
                tables[table]["number"] = out.add_steps(events["number"])
            elif table == Table.OPS:
                calls = joined[Table.CALLS][0]["row"] if Table.CALLS in joined else np.empty(0, np.int64)
                order = np.append(np.argsort(calls, kind="stable"), NO_ROW)
                places = order[np.searchsorted(calls[order[:-1]], events["call"])]
                tables[table]["call"] = out.add_steps(np.where(events["call"] < 0, NO_ROW, places))
        description = {
            "origin_s": self._origin_ns // units.SECOND,
            "tick_ns": tick_ns,
            "bounds": self._relative(self._run),
            "views": self._views(),
            "detailed": self._listed(stretches),
            "bins": bins and self._bins(bins),
            "gpus": self._gpus(out),
            "threads": self._threads(tables),
            "tables": tables,
        }
        packed = pack(bytes(out.data), parallel.each)
        return PackedTimeline(pack_json(description), packed, sum(map(len, rows)), self._crowding.total)

    def fullest(self) -> PackedTimeline:
        return self._pack(self._fullest_count)

    def fitted(self, packed: PackedTimeline, room_bytes: int) -> PackedTimeline | None:
        """`packed` if it fits, or else as many events as do."""
        budget = self._fullest_count
        while packed.size_bytes > room_bytes:
            if (budget := int(budget * RETRY_MARGIN * room_bytes / packed.size_bytes)) < MIN_EVENTS:
                return None
            packed = self._pack(budget)
        return packed
