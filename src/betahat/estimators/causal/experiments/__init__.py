"""Randomization inference: the assignments that a design allows, and the estimate under each of them."""
