"""Run a program under a profiler, and record a bounded stretch of its steady state."""
