"""What the names of kernels and ranges mean. tests/names/ holds the real names that it is checked against."""

from nsys_diagnose.model.catalogue.frameworks import FRAMEWORK_NAMES
from nsys_diagnose.model.catalogue.kernels import (
    ALL_REDUCE_KERNEL,
    AUTOTUNE_KERNEL,
    OPTIMIZER,
    POINT_TO_POINT_KERNEL,
    is_collective,
)
from nsys_diagnose.model.catalogue.matching import NamePattern, UserPatterns, any_of, matches, named
from nsys_diagnose.model.catalogue.ranges import (
    COLLECTIVE_RANGE,
    LOADER_RANGE,
    NOT_LOADER_RANGE,
    NOT_OVERHEAD,
    NOT_STEP_RANGE,
    OCCASIONAL_WORK,
    PHASE_RANGE,
    SETUP_OVERHEAD,
    SETUP_RANGE,
    SINGLE_PASS_RANGE,
    STEP_PART_RANGE,
    STEP_RANGE,
    WORKER_WAIT_RANGE,
)

__all__ = [
    "ALL_REDUCE_KERNEL",
    "AUTOTUNE_KERNEL",
    "COLLECTIVE_RANGE",
    "FRAMEWORK_NAMES",
    "LOADER_RANGE",
    "NOT_LOADER_RANGE",
    "NOT_OVERHEAD",
    "NOT_STEP_RANGE",
    "OCCASIONAL_WORK",
    "OPTIMIZER",
    "PHASE_RANGE",
    "POINT_TO_POINT_KERNEL",
    "SETUP_OVERHEAD",
    "SETUP_RANGE",
    "SINGLE_PASS_RANGE",
    "STEP_PART_RANGE",
    "STEP_RANGE",
    "WORKER_WAIT_RANGE",
    "NamePattern",
    "UserPatterns",
    "any_of",
    "is_collective",
    "matches",
    "named",
]
