"""The sections of a rendered page, so that its table of contents and its folds cannot differ from what it holds."""

import re
from typing import NamedTuple

from markupsafe import Markup

# Only our templates can write these tags, since every name in them is escaped. Sections do not nest.
_SECTION = re.compile(r'(<section id="([\w-]+)"[^>]*>)\s*(<h2[^>]*>(.*?)</h2>)(.*?)</section>', re.DOTALL)
MIN_LISTED_SECTIONS = 4  # fewer are taken in at a glance
UNFOLDED = ("findings", "timeline")  # the advice and its evidence; the rest is for looking things up


class Section(NamedTuple):
    anchor: str
    title: str


def sections(html: Markup) -> list[Section]:
    return [Section(match[2], Markup(match[4]).striptags()) for match in _SECTION.finditer(html)]


def folded(html: Markup) -> Markup:
    """Each section shows only its heading until it is opened, which needs no script."""

    def fold(match: re.Match[str]) -> str:
        opening, anchor, heading, _, body = match.groups()
        if anchor in UNFOLDED:
            return match[0]
        return f'{opening}\n<details class="fold"><summary>{heading}</summary>{body}</details>\n</section>'

    return Markup(_SECTION.sub(fold, str(html)))
