"""The experiment file: its keys, and how it is read."""
