"""Engines take clients' gradients and local steps. They agree with each other to rounding."""
