"""The baseline that shows what federating is worth."""

from aux_opt import Algorithm


class LocalOnly(Algorithm):
    """Trains each client alone: every weight is personal, and nothing is sent.

    Client-level privacy, compression, rules and attacks would have nothing to act on, and are
    refused.
    """

    personal_patterns = ("*",)
