"""Absorbed fixed effects: group indexing, singleton removal, demeaning and recovery of the estimates."""
