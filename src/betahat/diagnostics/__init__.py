"""Specification tests, influence, instrument tests, sensitivity and geometry."""
