"""The errors that callers can catch. Each message is one line: the cause, then the remedy.

Apart from an input's path, text that is not ours goes into a message in quotes (`!r`). Redaction relies on that.
"""

from nsys_diagnose.core import forks


class DiagnoseError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(DiagnoseError):
    """An input file cannot be used."""


class OptionError(DiagnoseError):
    """An option is malformed, or matches nothing in the input."""


class CaptureError(DiagnoseError):
    """A program could not be run under a profiler."""


class OutputError(DiagnoseError):
    """An output file cannot be written."""


LISTED_NAMES = 12  # in an error, enough to find the right name and still read as one line


def listed(names: list[str]) -> str:
    shown = ", ".join(repr(name[:60]) for name in names[:LISTED_NAMES])
    return shown + (f" and {len(names) - LISTED_NAMES:,} more" if len(names) > LISTED_NAMES else "")


def refuse_if_forked() -> None:
    """Call it before polars is used, since in a forked process that would hang."""
    if not forks.claim_polars():
        raise DiagnoseError(
            "this process was forked after its parent had used polars, which would hang here; start workers with "
            'spawn, as in multiprocessing.get_context("spawn").Pool()'
        )
