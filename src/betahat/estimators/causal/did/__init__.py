"""Difference-in-differences with staggered adoption. A cell is one cohort in one period."""
