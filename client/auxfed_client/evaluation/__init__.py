"""The workers' side of an evaluation."""
