"""What the coordinator and the clients both need: errors, settings and the loading of users' code.

Importing it doesn't import torch. Nothing here is public; use the `auxfed` package.
"""

__all__: list[str] = []
