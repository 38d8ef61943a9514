"""A discrete-event model of host threads, streams and copies. It imports nothing from the analysis."""
