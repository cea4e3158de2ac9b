"""A named collection of tools, resources or prompts, listed a page at a time."""

import base64
import bisect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_params, quoted
from mcpwire._protocol.framing import Object
from mcpwire._server.context import Context
from mcpwire._session.settings import as_tuple
from mcpwire.errors import MCPError


class Entry:
    def __init__(self, key: str, listing: Object, scopes: Sequence[str]) -> None:
        self.key = key
        self.listing = {name: _plain(each) for name, each in listing.items() if each is not None}
        # One entry that cannot be encoded would fail the whole list.
        framing.encode(self.listing)
        self.scopes = frozenset(as_tuple(scopes))
        self.position = 0


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", exclude_none=True)
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


E = TypeVar("E", bound=Entry)


class Catalog(Generic[E]):
    def __init__(self, kind: str, result_key: str, changed: Callable[[], None]) -> None:
        self.entries: dict[str, E] = {}
        self._kind = kind
        self._result_key = result_key
        self._changed = changed
        self._positions = itertools.count(1)

    def add(self, entry: E) -> None:
        if entry.key in self.entries:
            raise ValueError(f"the {self._kind} {entry.key!r} is already registered")
        entry.position = next(self._positions)
        self.entries[entry.key] = entry
        self._changed()

    def remove(self, key: str) -> None:
        if self.entries.pop(key, None) is None:
            raise KeyError(f"No {self._kind} {key!r} is registered")
        self._changed()

    def get(self, key: Any, ctx: Context[Any]) -> E:
        if type(key) is not str:
            raise bad_params(f"The request must name a {self._kind} with a string")
        entry = self.entries.get(key)
        if entry is None:
            raise unknown(self._kind, key)
        if entry.scopes:
            ctx._require_scopes(entry.scopes)
        return entry

    async def list(self, ctx: Context[Any]) -> Object:
        # A copy, since another thread may register meanwhile.
        entries = [*self.entries.values()]
        if any(entry.scopes for entry in entries):
            entries = [entry for entry in entries if ctx._has_scopes(entry.scopes)]
        # A cursor is a position in registration order, so it survives additions and removals.
        after = self._read_cursor(ctx.params.get("cursor"))
        start = bisect.bisect_right(entries, after, key=lambda entry: entry.position)
        end = start + ctx._host.limits.page_size
        result: Object = {self._result_key: [entry.listing for entry in entries[start:end]]}
        if end < len(entries):
            cursor = f"{self._result_key}:{entries[end - 1].position}"
            result["nextCursor"] = base64.b64encode(cursor.encode()).decode()
        return result

    def _read_cursor(self, cursor: Any) -> int:
        if cursor is None or cursor == "":
            return 0
        try:
            result_key, position = base64.b64decode(cursor, validate=True).decode().split(":")
            if result_key == self._result_key:
                return int(position)
        except (TypeError, ValueError):
            pass
        raise bad_params(f"Invalid cursor {quoted(cursor)}")


def unknown(kind: str, key: Any) -> MCPError:
    return bad_params(f"Unknown {kind}: {quoted(key)}")


def arguments_of(ctx: Context[Any]) -> Object:
    arguments = ctx.params.get("arguments")
    if type(arguments) is dict:
        return arguments
    if arguments is None:
        return {}
    raise bad_params('"arguments" must be an object')
