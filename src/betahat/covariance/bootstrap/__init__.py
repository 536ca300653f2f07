"""The wild cluster bootstrap. `estimator` gives the method, and `distribution` computes the draws."""
