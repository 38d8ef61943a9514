"""The only code that knows the profilers' names for tables, columns, events and metrics."""
