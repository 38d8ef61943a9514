"""Many profiles: find them, diagnose each in a worker, and keep a catalogue."""
