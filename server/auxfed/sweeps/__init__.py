"""Sweeps: many runs side by side, and the best settings among them."""
