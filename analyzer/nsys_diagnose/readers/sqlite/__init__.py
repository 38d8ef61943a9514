"""Fast, read-only access to SQLite tables."""
