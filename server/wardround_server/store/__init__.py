"""The coordinator's database. Its functions work inside a session that the caller has opened."""
