"""Regression tables, with a column for each model."""
