"""What the coordinator and the clients both need: errors, settings and the loading of users' code.

Nothing here imports torch, and nothing is public; use the `auxfed` package.
"""

__all__: list[str] = []
