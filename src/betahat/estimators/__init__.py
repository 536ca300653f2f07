"""Ways to get from a sample to a frozen Estimate."""
