"""Observers of a run. None of them can change its result."""
