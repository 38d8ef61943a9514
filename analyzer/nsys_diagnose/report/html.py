"""The HTML report."""

from typing import Any

from nsys_diagnose.model.catalogue.families import MATRIX_FAMILIES
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.comparison import ComparisonFields
from nsys_diagnose.model.detail import Detail, Excerpt, Lane, evidence_id
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.report import operator_words, roofline
from nsys_diagnose.report.page import environment_for_html, pack_json, render_page

# plotly.js takes 1.9 MB and the capped tables well under 1 MB, so this keeps any report under 4 MB.
MAX_CHART_DATA_BYTES = 900_000
SHOWN_ROWS = 40  # in each table; the JSON result has the rest
SHOWN_DEVICES = 128  # bars; the JSON result has the rest
FIRST_SCREEN_DEVICES = 4  # with more, the first screen has their sum, and each has its bar further down


def _lane(lane: Lane, origin_ns: int) -> dict[str, Any]:
    """Columns rather than rows, and each text once: that is what compresses."""
    texts = {text: index for index, text in enumerate(dict.fromkeys(event.text for event in lane.events))}
    return {
        "name": lane.name,
        "note": lane.note,
        "start": [event.start_ns - origin_ns for event in lane.events],
        "length": [event.end_ns - event.start_ns for event in lane.events],
        "style": [event.style for event in lane.events],
        "text": [texts[event.text] for event in lane.events],
        "texts": list(texts),
    }


def _excerpt(excerpt: Excerpt) -> dict[str, Any]:
    origin_ns = excerpt.span.start_ns
    return {
        "origin": origin_ns - excerpt.shift_ns,
        "length": excerpt.span.length_ns,
        "marked": excerpt.marked and [time_ns - origin_ns for time_ns in excerpt.marked],
        "edges": [edge_ns - origin_ns for edge_ns in excerpt.edges_ns],
        "metrics": excerpt.metrics,
        "shares": excerpt.shares,
        "lanes": [_lane(lane, origin_ns) for lane in excerpt.lanes if lane.events],
    }


def _views(detail: Detail | None) -> list[tuple[Excerpt, str]]:
    views, room_bytes = [], MAX_CHART_DATA_BYTES
    for excerpt in detail.excerpts if detail else ():
        if len(packed := pack_json(_excerpt(excerpt))) <= room_bytes:
            views.append((excerpt, packed))
            room_bytes -= len(packed)
    return views


def render_report(diagnosis: DiagnosisFields, detail: Detail | None, in_archive: bool = False) -> str:
    views = _views(detail)
    series = diagnosis.steps.series if diagnosis.steps else ()
    chart_data = {
        "causes": {
            cause.value: {
                "label": cause.label,
                "colour": cause.colour,
                "ink": cause.text_colour,
            }
            for cause in Cause
        },
        "roofline": roofline.kernel_charts(diagnosis, SHOWN_ROWS),
        "operators": roofline.operator_chart(diagnosis, SHOWN_ROWS),
        "steps": [{"first": group.first, "count": group.count, "ledger": group.ledger_ns} for group in series],
    }
    return render_page(
        "report.html.j2",
        ("tree.js", "charts.js", "timeline.js", "steps.js", "point_labels.js", "roofline.js", "report.js"),
        charts=bool(views or series or diagnosis.roofline or diagnosis.operator_roofline),
        d=diagnosis,
        in_archive=in_archive,
        views=views,
        view_ids={excerpt.id for excerpt, _ in views},
        evidence_id=evidence_id,
        chart_data=pack_json(chart_data),
        operator_words=operator_words,
        roofline=roofline,
        matrix_families=MATRIX_FAMILIES,
        shown_rows=SHOWN_ROWS,
        first_screen_devices=FIRST_SCREEN_DEVICES,
        shown_devices=SHOWN_DEVICES,
    )


def render_comparison(comparison: ComparisonFields) -> str:
    return render_page("comparison.html.j2", (), charts=False, d=comparison, shown_rows=SHOWN_ROWS)


def render_cell(diagnosis: DiagnosisFields) -> str:
    return environment_for_html().get_template("notebook.html.j2").render(d=diagnosis)
