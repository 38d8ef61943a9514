"""The events that a report draws on its timeline."""
