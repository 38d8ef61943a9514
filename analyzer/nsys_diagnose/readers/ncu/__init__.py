"""Nsight Compute CSVs and reports."""
