"""HTML, Markdown, terminal, Perfetto and frame views of results: they format, and never calculate."""
