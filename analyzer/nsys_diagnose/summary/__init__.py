"""From timelines to the parts of a `Diagnosis` that are not findings."""
