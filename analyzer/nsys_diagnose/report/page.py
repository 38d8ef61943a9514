"""What all templates can use, Jinja's set-up for HTML, and the packing of assets into a page."""

import base64
import gzip
import hashlib
import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from nsys_diagnose.core import units
from nsys_diagnose.report import breakdown, comparison_words, operator_words, outline, plan_words, roofline, words

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel has the templates inside the package; a checkout has them at its top.
TEMPLATES = next(path for path in (_PACKAGE / "templates", _PACKAGE.parent.parent / "templates") if path.is_dir())
GZIP_LEVEL = 6  # level 9 takes twice as long, for 0.3% less
# With no time and no operating system: what Python writes there differs by run, by version and by platform.
GZIP_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"


FILTERS: dict[str, Callable[..., Any]] = {
    "duration": units.duration,
    "timestamp": units.timestamp,
    "size": units.size,
    "rate": units.rate,
    "percent": units.percent,
    "factor": units.factor,
    "figure": units.figure,
    "money": units.money,
    "css_percent": lambda share: f"{min(share, 1):.3%}",
    "count_of": units.count,
    "number": "{:,}".format,
    "label": words.label,
    "sentence": words.sentence_case,
}
GLOBALS = {
    "words": words,
    "plan_words": plan_words,
    "operator_words": operator_words,
    "comparison_words": comparison_words,
    "breakdown": breakdown,
    "roofline": roofline,
}


class Library(NamedTuple):
    packed: str
    digest: str


def pack(data: bytes) -> str:
    return base64.b64encode(GZIP_HEADER + gzip.compress(data, GZIP_LEVEL, mtime=0)[len(GZIP_HEADER) :]).decode()


def pack_json(value: Any) -> str:
    return pack(json.dumps(value, separators=(",", ":"), allow_nan=False).encode())


def _digest(script: bytes) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(script).digest()).decode()


@cache
def plotly_js() -> Library:
    script = get_plotlyjs().encode()
    return Library(pack(script), _digest(script))


def _with_code(text: str) -> Markup:
    """Our own advice marks code with backticks."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


@cache
def environment_for_html() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        optimized=False,  # folding constants takes longer than one rendering gains from it
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= FILTERS | {"with_code": _with_code}
    environment.globals |= GLOBALS | {"outline": outline}
    return environment


def render_page(template: str, scripts: tuple[str, ...], charts: bool, **values: Any) -> str:
    """The page's policy lets exactly these scripts run, and lets nothing load."""
    script = "\n".join((TEMPLATES / name).read_text(encoding="utf-8") for name in ("tables.js", "folds.js", *scripts))
    library = plotly_js() if charts else None
    digests = [_digest(script.encode()), *([library.digest] if library else [])]
    return (
        environment_for_html()
        .get_template(template)
        .render(
            script=Markup(script),
            style=Markup((TEMPLATES / "page.css").read_text(encoding="utf-8")),
            script_digests=" ".join(f"'{digest}'" for digest in digests),
            plotly=Markup(library.packed) if library else None,
            **values,
        )
    )
