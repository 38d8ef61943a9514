"""The tables of a result, one a file."""
