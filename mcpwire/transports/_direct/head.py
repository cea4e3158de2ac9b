"""A request's line and headers, as httptools reads them."""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser

# Ends a head, and a chunked body too.
BLANK_LINE = b"\r\n\r\n"


class Head:
    """The `on_*` methods are httptools' callbacks."""

    url = method = b""
    version = ""
    keep_alive = upgrades = is_malformed = False
    # As Java's client does with each request. A server may ignore that.
    offers_http2 = False
    # How many of its bytes have been read.
    size = 0

    def __init__(self) -> None:
        self.fields: list[tuple[bytes, bytes]] = []
        # None once the head is whole, or malformed.
        self.parser: HttpRequestParser | None = HttpRequestParser(self)

    def read(self, data: bytes, start: int, limit: int) -> bool:
        """Says whether it has ended. It begins at `start`, and no byte past it is parsed."""
        stop = min(len(data), start + limit)
        while (parser := self.parser) is not None and (at := start + self.size) < stop:
            found = data.find(BLANK_LINE, max(start, at - 3), stop)
            end = stop if found < 0 else found + 4
            self.size = end - start
            try:
                parser.feed_data(data[at:end])
            except HttpParserUpgrade:
                pass
            except HttpParserError:
                self.parser, self.is_malformed = None, True
        return parser is None

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.fields.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        parser, self.parser = self.parser, None
        assert parser is not None
        self.method, self.version = parser.get_method(), parser.get_http_version()
        self.keep_alive = parser.should_keep_alive()
        if parser.should_upgrade():
            self.offers_http2 = self.method != b"CONNECT" and (b"upgrade", b"h2c") in self.fields
            self.upgrades = not self.offers_http2


def body_length(headers: dict[bytes, bytes]) -> int:
    """The parser has seen that it is one number, though with any number of leading zeros."""
    return int(headers.get(b"content-length", b"").lstrip(b"0") or 0)


class ChunkedBody:
    """Finds where a chunked body ends, so that uvicorn gets nothing of the next request."""

    # Bytes since the last of a chunk's data: its framing, or trailers.
    loose = 0

    def __init__(self, head: bytes) -> None:
        self.parser: HttpRequestParser | None = HttpRequestParser(self)
        self.parser.feed_data(head)

    def read(self, data: bytes, at: int) -> int:
        """Returns where it stopped."""
        while self.parser is not None and at < len(data):
            if at < 3:
                # A blank line may have begun in the bytes before these.
                end = at + 1
            else:
                found = data.find(BLANK_LINE, at - 3)
                end = len(data) if found < 0 else found + 4
            self.loose += end - at
            try:
                self.parser.feed_data(data[at:end])
            except HttpParserError:
                # uvicorn will find the same, answer 400 and close.
                self.parser = None
            at = end
        return at

    def on_body(self, body: bytes) -> None:
        self.loose = 0

    def on_message_complete(self) -> None:
        self.parser = None
