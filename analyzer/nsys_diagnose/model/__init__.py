"""What the layers pass between them: traces, causes, options, results, errors and the catalogue of names."""
