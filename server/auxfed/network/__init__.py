"""Exchanges between the coordinator and the clients: who answers, when, and at what cost."""
