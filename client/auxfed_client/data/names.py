"""What the data calls its clients."""

from collections.abc import Sequence

from auxfed_common.errors import InputError, suggestion

Names = Sequence[str] | None


def described(client: int, names: Names) -> str:
    """Returns a client's number for a message, with its name if that says more."""
    return (
        f"{client} ({names[client]!r})" if names and names[client] != str(client) else str(client)
    )


def number_of(client: int | str, names: Names, count: int, key: str = "client") -> int:
    """Returns a client's number. An integer is one already, and text is a name."""
    if isinstance(client, str):
        if names and client in names:
            return names.index(client)
        if not client.isdecimal():
            hint = suggestion(client, names) if names else "The clients have only numbers."
            raise InputError(f"{key}: no client is named {client!r}. {hint}")
    if not 0 <= int(client) < count:
        hint = ". Put a name in quotes" if str(client) in (names or ()) else ""
        raise InputError(f"{key}: {client} isn't one of the clients 0 to {count - 1}{hint}")
    return int(client)
