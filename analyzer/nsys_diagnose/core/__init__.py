"""Intervals, arrays, threads and units. Nothing here knows what a GPU is."""
