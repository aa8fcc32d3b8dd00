"""The checks of a model on real batches, before round 1."""
