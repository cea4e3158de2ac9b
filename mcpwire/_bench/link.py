"""What the generator's transports have in common.

They are callbacks straight on asyncio's protocols, with no task or future per message, because a
generator that costs as much as the server ends up measuring itself.
"""

import asyncio
import socket
import ssl
import struct
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Protocol
from urllib.parse import urlsplit


class BenchError(Exception):
    """The server could not be reached, or gave a wrong answer or none."""


class Refused(BenchError):
    """One request got an error, with a JSON-RPC code, an HTTP status, or both."""

    def __init__(self, reason: str, code: object = None, status: object = None) -> None:
        super().__init__(reason)
        self.code, self.status = code, status


class Unspoken(BenchError):
    """The server is in order, but lacks this revision, or this feature in it."""


class Listener(Protocol):
    def receive(self, data: bytes) -> None: ...
    def refused(self, status: int, body: bytes) -> None: ...
    def fail(self, reason: str) -> None: ...
    def survives(self, request: bytes, reason: str, status: int = 0, body: bytes = b"") -> bool:
        """An HTTP request failed. Whether the listener has booked that, and goes on."""


class Link(ABC):
    """One client's way to a server."""

    listener: Listener

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    def send(self, body: bytes, headers: bytes) -> None:
        """Send one message. Transports without headers ignore them."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Vanish without a goodbye."""


class Lines:
    """Splits a byte stream at newlines, in time linear in the length of a line."""

    def __init__(self) -> None:
        self._partial: list[bytes] = []

    def feed(self, data: bytes) -> list[bytes]:
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if rest:
            self._partial.append(rest)
        return lines


@cache
def _tls() -> ssl.SSLContext:
    """Loading the trusted certificates is too slow to do for each of many subscribers."""
    return ssl.create_default_context()


class Address:
    """A URL, taken apart for writing HTTP/1.1 by hand."""

    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        parts = urlsplit(url)
        secure = parts.scheme in ("https", "wss")
        self.url = url
        self.path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._host, self._port = parts.hostname or "", parts.port or (443 if secure else 80)
        self._tls = _tls() if secure else None
        fields = {"Host": parts.netloc.rpartition("@")[2], **headers}
        self._fields = "".join(f"{name}: {value}\r\n" for name, value in fields.items())

    def head(self, method: str, path: str | None = None) -> bytes:
        """The start of a request, open for more headers."""
        return f"{method} {path or self.path} HTTP/1.1\r\n{self._fields}".encode()

    async def connect(self, protocol: asyncio.Protocol) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.create_connection(lambda: protocol, self._host, self._port, ssl=self._tls)
        except OSError as error:
            raise BenchError(f"Cannot connect to {self._host}:{self._port}: {error}") from None


def reset(transport: asyncio.Transport) -> None:
    """Close with a TCP reset, which also keeps thousands of ports out of TIME_WAIT."""
    if not transport.is_closing():
        linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
        with suppress(OSError):
            sock = transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    transport.abort()
