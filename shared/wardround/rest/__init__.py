"""The one typed client of the coordinator's REST API, and the way to reach it."""
