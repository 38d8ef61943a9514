"""Traces of the PyTorch profiler, which its library Kineto writes as Trace Event JSON."""
