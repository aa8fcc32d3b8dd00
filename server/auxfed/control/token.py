"""The secret that guards the service. It is never a setting, since settings are saved."""

import os
from pathlib import Path

from auxfed_common.errors import InputError, reading


def credential() -> str | None:
    """Returns the authorization header, from AUXFED_TOKEN or the file AUXFED_TOKEN_PATH."""
    token = os.environ.get("AUXFED_TOKEN", "")
    if not token and (path := os.environ.get("AUXFED_TOKEN_PATH")):
        with reading(f"AUXFED_TOKEN_PATH: {path}"):
            token = Path(path).read_text(encoding="utf-8-sig")
    token = token.strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError("AUXFED_TOKEN: a token must be one line of ASCII")
    return f"Bearer {token}" if token else None
