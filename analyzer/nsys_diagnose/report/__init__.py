"""HTML, Markdown and terminal views of a `Diagnosis`: they format, and never calculate."""
