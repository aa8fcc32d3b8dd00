"""Readers of the formats in which papers and other frameworks publish partitions."""
