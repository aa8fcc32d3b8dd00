"""A run from start to end, and the folder that it leaves."""
