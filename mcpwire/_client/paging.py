"""Gathers the pages of a list."""

from collections.abc import Awaitable, Callable
from typing import Any

from mcpwire._client.failures import is_busy, is_denial
from mcpwire._protocol import framing
from mcpwire._protocol.codes import INTERNAL_ERROR, quoted
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import KNOWN_METHODS
from mcpwire.errors import MCPError

_MOST_PAGES = 10_000


async def all_pages(get: Callable[[Object], Awaitable[Object]], method: str, limit: int) -> Object:
    """One result with every entry. `limit` bounds the bytes of the later pages together."""
    key = str(KNOWN_METHODS[method].entries)
    result, seen, size = await get({}), set[str](), 0
    entries = result[key]
    for _ in range(_MOST_PAGES):
        if (cursor := result.pop("nextCursor", None)) is None:
            return result | {key: entries}
        if cursor == "":
            page = await _behind_empty_cursor(get, key, entries, seen)
        elif str(cursor) in seen:
            raise MCPError(INTERNAL_ERROR, f"{method} gave the cursor {quoted(cursor)} twice")
        else:
            page = await get({"cursor": cursor})
        seen.add(str(cursor))
        if page is not None:
            result = page
            entries += page[key]
            if (size := size + len(framing.encode(page))) > limit:
                problem = f"The pages of {method} are too large (max_message_bytes is {limit})"
                raise MCPError(INTERNAL_ERROR, problem)
    raise MCPError(INTERNAL_ERROR, f"{method} has no end after {_MOST_PAGES:,} pages")


async def _behind_empty_cursor(
    get: Callable[[Object], Awaitable[Object]], key: str, entries: list[Any], seen: set[str]
) -> Object | None:
    """The protocol lets "" lead to a page. Many servers mean by it that there is none.

    Asked for it, those refuse or start again.
    """
    try:
        page = await get({"cursor": ""})
    except MCPError as error:
        if is_busy(error) or is_denial(error):
            raise
        return None
    known = set(map(_name_of, entries))
    new = [entry for entry in page[key] if _name_of(entry) not in known]
    leads_on = not page[key] and page.get("nextCursor") and str(page["nextCursor"]) not in seen
    return page | {key: new} if new or leads_on else None


def _name_of(entry: Any) -> str:
    fields = entry if type(entry) is dict else {}
    return str(fields.get("uri") or fields.get("uriTemplate") or fields.get("name"))
