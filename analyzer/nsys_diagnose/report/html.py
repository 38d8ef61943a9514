"""The HTML report."""

from markupsafe import Markup

from nsys_diagnose.model.catalogue.families import MATRIX_FAMILIES
from nsys_diagnose.model.causes import Cause
from nsys_diagnose.model.comparison import ComparisonFields
from nsys_diagnose.model.detail import Detail
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.report import operator_words, roofline
from nsys_diagnose.report.page import environment_for_html, pack_json, render_page
from nsys_diagnose.report.timeline import places
from nsys_diagnose.report.timeline.packing import pack_timeline

MAX_PAGE_BYTES = 4_000_000  # small enough to attach to a ticket; plotly.js has 1.9 MB of it
TIMELINE_SLOT = Markup("<!--timeline-->")
SLOT_BYTES = 4_000  # the markup and the note around the timeline's data
TIMELINE_SCRIPTS = tuple(
    f"timeline/{name}.js" for name in ("data", "layout", "paint", "describe", "search", "view", "controls")
)
SHOWN_ROWS = 40  # in each table; the JSON result has the rest
SHOWN_DEVICES = 128  # bars; the JSON result has the rest
FIRST_SCREEN_DEVICES = 4  # with more, the first screen has their sum, and each has its bar further down


def _with_timeline(page: str, diagnosis: DiagnosisFields, detail: Detail) -> str:
    """The events get the room that the rest of the page leaves. No name can hold the slot, since names are escaped."""
    packed = pack_timeline(diagnosis, detail, MAX_PAGE_BYTES - len(page.encode(errors="replace")) - SLOT_BYTES)
    return page.replace(
        TIMELINE_SLOT, environment_for_html().get_template("timeline/widget.html.j2").render(packed=packed)
    )


def render_report(diagnosis: DiagnosisFields, detail: Detail | None, in_archive: bool = False) -> str:
    events = detail if detail and detail.gpus else None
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
    page = render_page(
        "report.html.j2",
        ("tree.js", "charts.js", *TIMELINE_SCRIPTS, "steps.js", "point_labels.js", "roofline.js", "report.js"),
        charts=bool(series or diagnosis.roofline or diagnosis.operator_roofline),
        d=diagnosis,
        timeline=events and TIMELINE_SLOT,
        instance_span=places.instance_span,
        in_archive=in_archive,
        chart_data=pack_json(chart_data),
        operator_words=operator_words,
        roofline=roofline,
        matrix_families=MATRIX_FAMILIES,
        shown_rows=SHOWN_ROWS,
        first_screen_devices=FIRST_SCREEN_DEVICES,
        shown_devices=SHOWN_DEVICES,
    )
    return _with_timeline(page, diagnosis, events) if events else page


def render_comparison(comparison: ComparisonFields) -> str:
    return render_page("comparison.html.j2", (), charts=False, d=comparison, shown_rows=SHOWN_ROWS)


def render_cell(diagnosis: DiagnosisFields) -> str:
    return environment_for_html().get_template("notebook.html.j2").render(d=diagnosis)
