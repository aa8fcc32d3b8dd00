"""Version 1 of the service: control.proto, and what `make generated` makes from it."""
