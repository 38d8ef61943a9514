"""The events of a diagnosis as lanes: for the page's timeline, and for Perfetto."""
