"""The names that say what a collective does, and which axis of a parallel job it serves."""

import re
from collections.abc import Mapping

from nsys_diagnose.catalogue.table import load

_NAMES = load("parallelism")
OPERATIONS = _NAMES.regexes_in("operation")
AXIS_OF_GROUP, AXIS_OF_KERNEL, AXIS_OF_RANGE, AXIS_BESIDE = map(
    _NAMES.regexes_in, ("group", "kernel", "range", "beside")
)
ALL_TO_ALL_RANGE, FSDP1_RANGE, FSDP2_RANGE = map(_NAMES.regex, ("all_to_all", "fsdp1", "fsdp2"))


def first_fit(patterns: Mapping[str, str], name: str) -> str | None:
    return next((key for key, pattern in patterns.items() if re.search(pattern, name)), None)
