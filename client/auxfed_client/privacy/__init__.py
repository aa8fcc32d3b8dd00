"""Example-level privacy: DP-SGD as a source of gradients, and its Poisson batches."""
