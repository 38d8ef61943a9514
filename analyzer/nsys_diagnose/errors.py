"""The errors that callers can catch. Each message is one line: the cause, then the remedy."""


class DiagnoseError(Exception):
    """Base of every error that this package raises on purpose."""


class InputError(DiagnoseError):
    """An input file cannot be used."""


class OptionError(DiagnoseError):
    """An option is malformed, or matches nothing in the input."""


class OutputError(DiagnoseError):
    """An output file cannot be written."""
