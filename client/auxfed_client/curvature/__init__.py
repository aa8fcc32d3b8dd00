"""Measurements of curvature, for `local.lr: auto` and for a diagnosis."""
