"""Intervals, clocks, steps and the ledger: frames in, frames out, no I/O."""
