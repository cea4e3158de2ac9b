"""A named collection of tools, resources or prompts, listed a page at a time."""

import base64
import bisect
import inspect
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, TypedDict, TypeVar

from pydantic import BaseModel

from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_params, quoted
from mcpwire._protocol.framing import Object
from mcpwire._runtime.source import InsufficientScope
from mcpwire._server.functions import BadArguments, Signature, as_async, name_of
from mcpwire._server.request import Request
from mcpwire._session.settings import as_tuple
from mcpwire.errors import MCPError
from mcpwire.types import CacheHint, Icon

# A listing with a value of the wrong type would make a strict client refuse the whole list.
_OPTION_TYPES: dict[str, Any] = {
    **dict.fromkeys(("name", "title", "description", "mime_type"), str),
    **dict.fromkeys(("meta", "input_schema", "output_schema"), dict),
    "size": int,
    "timeout": int | float,
    "cache": CacheHint,
}


class CommonOptions(TypedDict, total=False):
    name: str
    title: str
    description: str
    icons: Sequence[Icon]
    meta: Object
    scopes: Sequence[str]
    thread: bool


class Entry:
    """A registered function."""

    position = 0

    def __init__(
        self, function: Any, options: CommonOptions, known: Any, schema: Object | None = None
    ) -> None:
        """`known` declares the valid options."""
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it is a generator, and must return its result instead")
        if strange := options.keys() - known.__optional_keys__:
            raise TypeError(f"there is no option {', '.join(sorted(strange))}")
        for name, value in options.items():
            if value is not None and not isinstance(value, kind := _OPTION_TYPES.get(name, object)):
                raise TypeError(f"{name} must be {getattr(kind, '__name__', kind)}, not {value!r}")
        self.signature = Signature(function, schema)
        self.run = as_async(function, thread=options.get("thread", True))
        self.scopes = frozenset(as_tuple(options.get("scopes", ())))
        self.key = options.get("name") or name_of(function)
        self.listing: Object = {}
        about = options.get("description") or self.signature.description
        icons = [Icon.model_validate(icon) for icon in options.get("icons") or ()]
        self.show(name=self.key, title=options.get("title"), description=about)
        self.show(icons=icons or None, _meta=options.get("meta"))

    def call(self, given: Object, request: Request, noun: str) -> Awaitable[Any]:
        try:
            return self.run(**self.signature.bind(given, request))
        except BadArguments as error:
            raise bad_params(f"Invalid {noun} for {self.key}: {error}") from None

    def show(self, **fields: Any) -> None:
        """Add to what a list says of it."""
        fields = {name: _plain(value) for name, value in framing.present(fields).items()}
        # One entry that cannot be encoded would fail the whole list.
        framing.encode(fields)
        self.listing |= fields


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return framing.from_model(value)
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

    def visible(self, entry: E, request: Request) -> bool:
        """The one rule of who may list, call, read, complete or subscribe to an entry."""
        if request.runtime.settings.narrows_tools and self._hidden(entry, request):
            return False
        return not entry.scopes or request.has_scopes(entry.scopes)

    def _hidden(self, entry: E, request: Request) -> bool:
        return self._kind == "tool" and request.runtime.settings.hides_tool(entry.key)

    def get(self, key: Any, request: Request) -> E:
        if type(key) is not str:
            raise bad_params(f"The request must name a {self._kind} with a string")
        if (entry := self.entries.get(key)) is not None and self.visible(entry, request):
            return entry
        if entry is None or self._hidden(entry, request):
            raise unknown(self._kind, key)
        # A better token would open it, so the caller is told which.
        raise InsufficientScope(entry.scopes)

    async def list(self, request: Request) -> Object:
        # A copy, since another thread may register meanwhile.
        entries = [each for each in [*self.entries.values()] if self.visible(each, request)]
        # A cursor is a position in registration order, so it survives additions and removals.
        after = self._read_cursor(request.params.get("cursor"))
        start = bisect.bisect_right(entries, after, key=lambda entry: entry.position)
        end = start + request.runtime.limits.page_size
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
