"""One rule a file, and the registry that runs them."""
