"""Differential privacy: calibrating the noise, and accounting for ε."""
