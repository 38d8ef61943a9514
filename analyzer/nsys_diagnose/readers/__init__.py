"""The only code that knows NVIDIA's table, column and metric names."""
