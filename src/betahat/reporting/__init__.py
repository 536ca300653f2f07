"""Summaries, tables, plots and the report."""
