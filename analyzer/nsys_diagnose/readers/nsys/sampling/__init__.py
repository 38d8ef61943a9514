"""Read a sample of an export that does not fit in memory."""
