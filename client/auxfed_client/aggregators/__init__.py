"""What happens to a channel's rows, from the clients to the coordinator's estimate."""
