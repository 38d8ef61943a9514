"""What can be said about kernels themselves."""
