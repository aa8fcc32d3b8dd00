"""The gRPC service of a live run, and its client."""
