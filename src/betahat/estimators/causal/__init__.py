"""Causal designs: difference-in-differences, regression discontinuity and experiments."""
