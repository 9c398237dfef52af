"""The steps of a round, and the queue that runs them in order."""
