"""Which requests this driver takes, and a memory of the heads that it has lately parsed."""

import re
from dataclasses import dataclass

from httptools import HttpParserInvalidURLError, parse_url

from mcpwire.transports._direct.head import BLANK_LINE, Head
from mcpwire.transports._http import HeaderList

_METHODS = {b"POST": "POST", b"GET": "GET", b"DELETE": "DELETE"}
_around_length = re.compile(rb"\r\n[Cc]ontent-[Ll]ength: ([0-9]{1,9})\r\n").split
_MOST_HEADS, _LONGEST_HEAD = 256, 4096


@dataclass(slots=True)
class Usual:
    """What the head of such a request says."""

    method: str
    path: bytes
    suffix: str
    query: bytes
    keep_alive: bool
    headers: dict[bytes, bytes]
    # The headers in order, if a name comes twice.
    fields: HeaderList | None


class Heads:
    def __init__(self, routes: dict[str, str], max_bytes: int) -> None:
        self._suffixes = {
            each.encode(): suffix
            for exact, suffix in routes.items()
            for each in (exact, exact + "/")
            if each.isascii() and "%" not in each
        }
        self._longest = min(max_bytes, _LONGEST_HEAD)
        # By the bytes before and after the number in Content-Length.
        self._known: dict[tuple[bytes, bytes], Usual] = {}

    def usual(self, head: Head, headers: dict[bytes, bytes]) -> Usual | None:
        method = _METHODS.get(head.method)
        if method is None or head.version != "1.1" or head.is_malformed:
            return None
        if head.upgrades or b"transfer-encoding" in headers or b"expect" in headers:
            return None
        try:
            url = parse_url(head.url)
        except HttpParserInvalidURLError:
            return None
        suffix = self._suffixes.get(url.path) if head.url.startswith(b"/") else None
        if suffix is None:
            return None
        fields = None if len(headers) == len(head.fields) else head.fields
        return Usual(method, url.path, suffix, url.query or b"", head.keep_alive, headers, fields)

    def remember(self, raw: bytes, usual: Usual) -> None:
        """Clients send the same head again and again but for its length, and parsing is dear."""
        if len(raw) <= self._longest and not usual.fields and len(cut := _around_length(raw)) == 3:
            if len(self._known) >= _MOST_HEADS:
                self.forget()
            self._known[cut[0], cut[2]] = usual

    def recall(self, data: bytes, start: int) -> tuple[Usual, dict[bytes, bytes], int, int] | None:
        """A known head at `start`, its headers and length this time, and where it ends."""
        end = data.find(BLANK_LINE, start, start + self._longest) + 4
        if end < 4 or len(cut := _around_length(data[start:end])) != 3:
            return None
        before, length, after = cut
        if (usual := self._known.get((before, after))) is None:
            return None
        if (headers := usual.headers)[b"content-length"] != length:
            headers = {**headers, b"content-length": length}
        return usual, headers, int(length), end

    def forget(self) -> None:
        """They hold tokens, which should not outlast their requests for long."""
        self._known.clear()
