"""The queue of rounds, and one attempt at a round."""
