"""Measurements about an experiment, rather than runs of it: diagnosis and stability."""
