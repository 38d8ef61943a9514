"""The wording that all templates can use, and the frame of a page: its policy, style and scripts."""

from functools import cache
from typing import Any

import jinja2
from markupsafe import Markup

from nsys_diagnose.model.causes import CAUSES
from nsys_diagnose.report import (
    breakdown,
    comparison_words,
    decision_words,
    finding_words,
    memory_words,
    parallel_words,
    plan_words,
    roofline,
    serving_words,
    table_words,
    words,
)
from nsys_diagnose.report.assets import LABELS, TEMPLATES
from nsys_diagnose.report.embedding import digest, plotly_js
from nsys_diagnose.report.environment import html_environment

_MODULES = (
    decision_words,
    memory_words,
    parallel_words,
    words,
    finding_words,
    plan_words,
    table_words,
    comparison_words,
    breakdown,
    roofline,
    serving_words,
)
WORDING = {module.__name__.rpartition(".")[2]: module for module in _MODULES} | {"LABELS": LABELS, "CAUSES": CAUSES}


@cache
def _environment() -> jinja2.Environment:
    environment = html_environment()
    environment.globals |= WORDING
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def render_page(template: str, scripts: tuple[str, ...], charts: bool, **values: Any) -> str:
    """The page's policy lets exactly these scripts run, and lets nothing load."""
    script = "\n".join((TEMPLATES / name).read_text(encoding="utf-8") for name in ("tables.js", "folds.js", *scripts))
    library = plotly_js() if charts else None
    digests = [digest(script.encode()), *([library.digest] if library else [])]
    return render(
        template,
        script=Markup(script),
        style=Markup((TEMPLATES / "page.css").read_text(encoding="utf-8")),
        script_digests=" ".join(f"'{allowed}'" for allowed in digests),
        plotly=Markup(library.packed) if library else None,
        **values,
    )
