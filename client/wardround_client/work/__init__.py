"""What a site computes for a round."""
