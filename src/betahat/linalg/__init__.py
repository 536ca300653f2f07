"""Blocks of the design matrix, their moments, and the least squares solvers."""
