"""What lasts from one round to the next."""
