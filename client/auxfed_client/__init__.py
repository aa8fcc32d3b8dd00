"""The client side of auxfed: data, partitions, models, engines and the worker that runs them.

Nothing here is public; use the `auxfed` package.
"""

__all__: list[str] = []
