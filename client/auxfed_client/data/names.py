"""What the data calls its clients.

Clients are numbered from 0 in the sorted order of their ids. A table's column of numbers sorts by
value, and anything else sorts as text, so the file `10.csv` comes before `2.csv`. A partition
file's lists keep their order, and in a partition's folder `site-2.npy` comes before `site-10.npy`.

Ids are compared as they are written: `1.1` isn't `1.10`, and `01` isn't `1`. Only `3` and `3.0` are
one id, unless a file has both. The same holds for a table's categories.

The names are in `clients.json`, `result.clients()`, reports and errors. `target.client`,
`attack.clients` and `result.client_model` take a name or a number. An integer is always a number,
so quote a name such as `"10"`.
"""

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
