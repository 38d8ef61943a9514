"""The HTML report."""

from dataclasses import replace

import msgspec
from markupsafe import Markup

from nsys_diagnose.catalogue.families import MATRIX_FAMILIES
from nsys_diagnose.core import parallel
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.comparison import ComparisonFields
from nsys_diagnose.model.detail import Detail
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.report import memory_words, roofline
from nsys_diagnose.report.embedding import pack_json
from nsys_diagnose.report.page import render, render_page
from nsys_diagnose.report.timeline import places
from nsys_diagnose.report.timeline.packing import TimelinePacker

MAX_PAGE_BYTES = 4_000_000  # small enough to attach to a ticket; plotly.js has 1.9 MB of it
TIMELINE_SLOT = Markup("<!--timeline-->")
SLOT_BYTES = 4_000  # the markup and the note around the timeline's data
TIMELINE_SCRIPTS = tuple(
    f"timeline/{name}.js" for name in ("data", "layout", "paint", "describe", "search", "view", "controls")
)
SHOWN_ROWS = 40  # in each table; the JSON result has the rest
SEARCHED_KERNELS = 500  # whose full names the timeline's search knows
SHOWN_DEVICES = 128  # bars; the JSON result has the rest
FIRST_SCREEN_DEVICES = 4  # with more, the first screen has their sum, and each has its bar further down


def _page(diagnosis: DiagnosisFields, has_timeline: bool, in_archive: bool) -> str:
    series = diagnosis.steps.series if diagnosis.steps else ()
    batches = diagnosis.serving.by_batch if diagnosis.serving else ()
    projected, fullest = diagnosis.decision.batches if diagnosis.decision else (), memory_words.fullest(diagnosis)
    loops = [own for own in diagnosis.segments if own.loop and diagnosis.steps and own.device == diagnosis.steps.device]
    chart_data = {
        "causes": {
            cause.value: {"label": cause.label, "colour": cause.colour, "ink": cause.text_colour} for cause in Cause
        },
        "roofline": roofline.kernel_charts(diagnosis, SHOWN_ROWS),
        "operators": roofline.operator_chart(diagnosis, SHOWN_ROWS),
        "full_names": [(own.short_name, own.name) for own in diagnosis.kernels[:SEARCHED_KERNELS] if has_timeline],
        "loops": sorted({own.loop for own in loops if own.loop}),
        "main_loop": next((own.loop for own in loops if series and own.start_ns <= series[0].start_ns < own.end_ns), 0),
        "batches": [vars(point) for point in batches],
        "projected": [vars(point) for point in projected],
        "memory": fullest and msgspec.to_builtins(replace(fullest.memory, holders=()) if fullest.memory else None),
        "steps": [{"first": group.first, "count": group.count, "ledger": group.ledger_ns} for group in series],
    }
    return render_page(
        "report.html.j2",
        (
            "tree.js",
            "charts.js",
            *TIMELINE_SCRIPTS,
            "steps.js",
            "batches.js",
            "memory.js",
            "point_labels.js",
            "roofline.js",
            "report.js",
        ),
        charts=bool(series or fullest or batches[1:] or diagnosis.roofline or diagnosis.operator_roofline),
        d=diagnosis,
        timeline=has_timeline and TIMELINE_SLOT,
        instance_span=places.instance_span,
        in_archive=in_archive,
        chart_data=pack_json(chart_data),
        matrix_families=MATRIX_FAMILIES,
        shown_rows=SHOWN_ROWS,
        first_screen_devices=FIRST_SCREEN_DEVICES,
        shown_devices=SHOWN_DEVICES,
    )


def render_report(diagnosis: DiagnosisFields, detail: Detail | None, in_archive: bool = False) -> str:
    """The events get the room that the rest of the page leaves. No name can forge their slot: names are escaped."""
    if detail is None or not detail.gpus:
        return _page(diagnosis, False, in_archive)
    with parallel.threads() as pool:  # the templates need the interpreter, and packing mostly does not
        rendering = pool.submit(_page, diagnosis, True, in_archive)
        packer = TimelinePacker(diagnosis, detail)
        fullest = packer.fullest()
    page = rendering.result()
    packed = packer.fitted(fullest, MAX_PAGE_BYTES - len(page.encode(errors="replace")) - SLOT_BYTES)
    return page.replace(TIMELINE_SLOT, render("timeline/widget.html.j2", packed=packed))


def render_comparison(comparison: ComparisonFields) -> str:
    return render_page("comparison.html.j2", (), charts=False, d=comparison, shown_rows=SHOWN_ROWS)


def render_cell(diagnosis: DiagnosisFields) -> str:
    return render("notebook.html.j2", d=diagnosis)
