"""The algorithms as `torch.optim` optimizers, for a training loop in one process."""
