"""`auxfed check`: the engines beside plain PyTorch, on the device at hand."""
