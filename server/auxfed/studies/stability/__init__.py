"""On-average model stability, measured on twins and set beside its bounds."""
