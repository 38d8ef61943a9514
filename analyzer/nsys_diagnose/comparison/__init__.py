"""Before and after, from `Diagnosis` values alone."""
