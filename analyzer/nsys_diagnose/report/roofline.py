"""The rooflines' tables and chart data. Each memory level is a view of its own, with its own roof and figures."""

from typing import Any, NamedTuple

from nsys_diagnose.core import units
from nsys_diagnose.model.operators import Operator
from nsys_diagnose.model.result import DiagnosisFields, Roofline, RooflinePoint
from nsys_diagnose.report import table_words, words
from nsys_diagnose.report.assets import LABELS, label

LEVEL_NAMES = {"dram": "DRAM", "l2": "L2", "l1": "L1"}
SPEED_OF_LIGHT = "sol"
MARKDOWN_ROWS = 5  # for each level
MIN_POINT_SHARE = 0.001  # operators on a few numbers would stretch the axes by many decades
_CACHE_CAVEAT = (
    " That is Nsight Compute's limit for the traffic counted here; another part of the cache can fill first."
)


class Cell(NamedTuple):
    text: str
    value: float | None = None
    """What a numeric column sorts by."""


class Row(NamedTuple):
    number: int
    """The same in every view, and on the chart."""
    point: RooflinePoint
    cells: dict[str, Cell]
    """By heading. Those of numeric columns begin with #."""


class View(NamedTuple):
    id: str
    name: str
    summary: str
    rows: list[Row]


class Link(NamedTuple):
    anchor: str
    text: str


def _figure(value: float | None, unit: float = 1) -> Cell:
    return Cell(table_words.small_figure(value / unit), value) if value else Cell("")


def _share(share: float | None) -> Cell:
    return Cell("" if share is None else units.percent(share), share)


def _launch_cells(point: RooflinePoint) -> dict[str, Cell]:
    time = "#All launches in the window" if point.traced else "#All launches under ncu"
    return {
        "#Blocks": Cell(f"{point.blocks:,}" if point.blocks else "", point.blocks),
        time: Cell(units.duration(point.time_ns) if point.time_ns else "", point.time_ns),
    }


def _level_cells(point: RooflinePoint, level: str) -> dict[str, Cell]:
    name, traffic, precision = LEVEL_NAMES[level], point.levels.get(level), words.precision(point.precision)
    under_ncu = " under ncu" * point.traced
    roof = Cell("" if point.flops_per_s else "no FLOPs counted")
    if traffic and traffic.roof_share is not None:
        peak = f"the {precision} peak" if traffic.roof == "compute" else f"{name} bandwidth"
        roof = Cell(f"{units.percent(traffic.roof_share)} of {peak}", traffic.roof_share)
    return _launch_cells(point) | {
        "Precision": Cell(precision + (", estimated" if point.estimated else "")),
        f"#TFLOP/s{under_ncu}": _figure(point.flops_per_s, 1e12),
        f"#{name} FLOP/byte": _figure(point.flops_per_byte.get(level)),
        f"#{name} GB/s{under_ncu}": _figure(traffic.bytes_per_s if traffic else None, 1e9),
        f"#Share of {name} peak": _share(traffic.bandwidth_share if traffic else None),
        "#Against its roof": roof,
    }


def _speed_of_light_cells(point: RooflinePoint) -> dict[str, Cell]:
    return _launch_cells(point) | {
        "Bound by": Cell(label(point.bound) if point.bound else ""),
        "#That limit, of its peak": _share(point.bound_share),
        "#Compute, of its peak": _share(point.compute_share),
        "#Memory, of its peak": _share(point.memory_share),
    }


def _without_empty_columns(rows: list[Row]) -> list[Row]:
    filled = {heading for row in rows for heading, cell in row.cells.items() if cell.text}
    return [row._replace(cells={key: cell for key, cell in row.cells.items() if key in filled}) for row in rows]


def _level_summary(roofline: Roofline, level: str) -> str:
    name = LEVEL_NAMES[level]
    if not (bandwidth := roofline.peak_bytes_per_s.get(level)):
        how = LABELS["missing_peaks"][level]
        return f"The profile does not give {name}'s peak bandwidth, so it has no roof. To get one, {how}."
    used = {point.precision for point in roofline.points}
    ridges = [
        f"{words.precision(key)} peak ({units.figure(peak / 1e12)} TFLOP/s)"
        f" takes at least {units.figure(peak / bandwidth)} FLOP/byte"
        for key, peak in roofline.peak_flops_per_s.items()
        if key in used
    ]
    reach = f" Reaching the {'; the '.join(ridges)}." if ridges else ""
    caveat = "" if level == "dram" else _CACHE_CAVEAT
    where = f"On the profiled {roofline.gpu}, " if roofline.gpu else ""
    return f"{where}{name} bandwidth peaks at {units.figure(bandwidth / 1e9)} GB/s.{caveat}{reach}"


def views(roofline: Roofline) -> list[View]:
    """One view for each memory level that has FLOP and byte counts, then Speed of Light."""
    numbered, found = list(enumerate(roofline.points, 1)), []
    for level, name in LEVEL_NAMES.items():
        if any(point.flops_per_byte.get(level) for point in roofline.points):
            rows = [
                Row(number, point, _level_cells(point, level))
                for number, point in numbered
                if level in point.levels or level in point.flops_per_byte
            ]
            found.append(View(level, name, _level_summary(roofline, level), _without_empty_columns(rows)))
    rows = [Row(number, point, _speed_of_light_cells(point)) for number, point in numbered]
    if not found or any(point.bound or point.compute_share for point in roofline.points):
        summary = "Each figure is Nsight Compute's share of the peak for compute or for memory."
        found.append(View(SPEED_OF_LIGHT, "Speed of Light", summary, _without_empty_columns(rows)))
    return found


def finding_links(diagnosis: DiagnosisFields, subject: RooflinePoint | Operator) -> list[Link]:
    return [
        Link(finding.id, finding.title + ("" if finding.worth_fixing else " (minor)"))
        for finding in diagnosis.findings
        if finding.id in subject.findings
    ]


def kernel_link(diagnosis: DiagnosisFields, subject: RooflinePoint | Operator, shown_rows: int) -> Link | None:
    """A link to the kernel's row in the table of top kernels, if it has one."""
    names = [kernel.short_name for kernel in diagnosis.kernels[:shown_rows]]
    return Link(f"kernel-{names.index(name) + 1}", name) if (name := subject.kernel) and name in names else None


def _advice(diagnosis: DiagnosisFields, subject: RooflinePoint | Operator, shown_rows: int) -> dict[str, Any]:
    kernel = kernel_link(diagnosis, subject, shown_rows)
    return {"findings": finding_links(diagnosis, subject), "kernel": kernel, "next_step": subject.next_step}


def _roofs(peak_flops_per_s: dict[str, float]) -> dict[str, float]:
    return {words.precision(key): peak for key, peak in peak_flops_per_s.items()}


def _charted(view: View, row: Row) -> dict[str, Any]:
    point, plain = row.point, view.id == SPEED_OF_LIGHT
    return {
        "number": row.number,
        "name": point.kernel,
        "time_ns": point.time_ns,
        "series": f"bound by {label(point.bound or 'unknown')}" if plain else words.precision(point.precision),
        "x": point.memory_share if plain else point.flops_per_byte.get(view.id) or None,
        "y": point.compute_share if plain else point.flops_per_s,
        "figures": [(heading.lstrip("#"), cell.text) for heading, cell in row.cells.items() if cell.text],
    }


def kernel_charts(diagnosis: DiagnosisFields, shown_rows: int) -> dict[str, Any] | None:
    """The data of each view's chart."""
    if (roofline := diagnosis.roofline) is None:
        return None
    advice = [_advice(diagnosis, point, shown_rows) for point in roofline.points]
    charts = {}
    for view in views(roofline):
        points = [_charted(view, row) | advice[row.number - 1] for row in view.rows]
        charts[view.id] = {
            "level": LEVEL_NAMES.get(view.id),
            "bandwidth": roofline.peak_bytes_per_s.get(view.id),
            "peaks": _roofs(roofline.peak_flops_per_s),
            "points": [point for point in points if point["x"] is not None and point["y"] is not None],
        }
    return charts


def charted_operators(diagnosis: DiagnosisFields, shown_rows: int) -> list[tuple[int, Operator]]:
    """The operators on the chart, each with the number of its row."""
    numbered = enumerate(diagnosis.operators, 1)
    return [item for item in numbered if item[1].flops_per_byte and item[1].share >= MIN_POINT_SHARE][:shown_rows]


def uncharted_note(diagnosis: DiagnosisFields, shown_rows: int) -> str:
    drawn = {number for number, _ in charted_operators(diagnosis, shown_rows)}
    left = [row for number, row in enumerate(diagnosis.operators, 1) if number not in drawn]
    if not left:
        return ""
    share = units.percent(sum(row.share for row in left))
    amount = f"{units.count(len(left), 'operator')}, with {share} of the GPU's work"
    return f"Not drawn: {amount}. A point needs known FLOPs and bytes, and a place among the {shown_rows} longest."


def listed_operators(diagnosis: DiagnosisFields, shown_rows: int) -> list[tuple[int, Operator]]:
    """The longest, and any other that is on the chart, so that every point has its row."""
    later = [item for item in charted_operators(diagnosis, shown_rows) if item[0] > shown_rows]
    return [*enumerate(diagnosis.operators[:shown_rows], 1), *later]


def _operator_figures(row: Operator) -> list[tuple[str, str]]:
    figures = {
        "Input shapes": table_words.operator_shapes(row),
        "Time": units.duration(row.total_ns),
        "TFLOP/s, modelled": table_words.tflops(row),
        "FLOP/byte": _figure(row.flops_per_byte).text,
        "Against its roof": table_words.operator_roof(row),
    }
    return [(heading, text) for heading, text in figures.items() if text]


def operator_chart(diagnosis: DiagnosisFields, shown_rows: int) -> dict[str, Any] | None:
    """The operators' chart, in the form of one of the kernels' charts."""
    roofs, charted = diagnosis.operator_roofline, charted_operators(diagnosis, shown_rows)
    if roofs is None or not charted:
        return None
    points = [
        {
            "number": number,
            "name": row.name,
            "time_ns": row.total_ns,
            "series": words.precision(row.precision) or "unknown precision",
            "x": row.flops_per_byte,
            "y": row.flops_per_s,
            "figures": _operator_figures(row),
            **_advice(diagnosis, row, shown_rows),
        }
        for number, row in charted
    ]
    peaks = _roofs(roofs.peak_flops_per_s)
    return {"level": "DRAM", "modelled": True, "bandwidth": roofs.peak_bytes_per_s, "peaks": peaks, "points": points}
