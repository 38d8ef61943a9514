"""The names that say what a collective does, and which axis of a parallel job it serves."""

import re
from collections.abc import Mapping

from nsys_diagnose.catalogue.table import load

_NAMES = load("parallelism")
OPERATIONS, OPERATION_OF_RANGE = map(_NAMES.regexes_in, ("operation", "operation_of_range"))
AXIS_OF_GROUP, AXIS_OF_KERNEL, AXIS_OF_RANGE, AXIS_BESIDE = map(
    _NAMES.regexes_in, ("group", "kernel", "range", "beside")
)
FSDP_GATHER_RANGE, SPARSE_PIPELINE_RANGE = map(_NAMES.regex, ("fsdp_gather", "sparse_pipeline"))
FSDP1_RANGE, FSDP2_RANGE, COMPILED_BACKWARD_RANGE = map(_NAMES.regex, ("fsdp1", "fsdp2", "compiled_backward"))


def first_fit(patterns: Mapping[str, str], name: str) -> str | None:
    return next((key for key, pattern in patterns.items() if re.search(pattern, name)), None)
