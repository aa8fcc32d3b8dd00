"""The baseline that shows what federating is worth."""

from aux_opt import Algorithm


class LocalOnly(Algorithm):
    """Each client trains alone: everything is personal, and nothing is sent."""

    personal_patterns = ("*",)
