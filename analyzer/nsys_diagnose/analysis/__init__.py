"""A `Trace` in, numbers out: no I/O, and no prose apart from errors."""
