"""Choosing a run's metrics, measuring them, and selecting the best round."""
