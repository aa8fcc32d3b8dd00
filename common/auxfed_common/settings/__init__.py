"""The sections of an experiment. Importing them doesn't import torch."""
