"""What an algorithm is, and all that it is given."""
