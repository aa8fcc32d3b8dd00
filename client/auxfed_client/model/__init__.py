"""The model and its loss: building them, calling them, and keeping each pass independent."""
