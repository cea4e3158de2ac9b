"""The user whom the app around the server has signed in, as Starlette describes one."""

import contextlib
import functools
from typing import Any

from mcpwire._log import logger
from mcpwire._runtime.source import Caller, Source


def identify_user(source: Source, user: Any, credentials: Any) -> None:
    with contextlib.suppress(NotImplementedError):
        if getattr(user, "is_authenticated", False) and (name := _name_of(user)):
            scopes = tuple(getattr(credentials, "scopes", None) or source.caller.scopes)
            source.caller = Caller(name, "", scopes, signed_in=True, by_app=True)


def _name_of(user: Any) -> str | None:
    for attribute in ("identity", "display_name"):
        with contextlib.suppress(NotImplementedError):
            if (name := getattr(user, attribute, None)) not in (None, ""):
                return str(name)
    _warn_of(type(user).__name__)
    return None


@functools.cache
def _warn_of(kind: str) -> None:
    logger.warning("%s has no identity, so its users are anonymous callers", kind)
