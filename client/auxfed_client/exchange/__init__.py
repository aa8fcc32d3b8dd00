"""The clients' side of an exchange."""
