"""What both drivers need to send an answer."""

import asyncio
import contextlib
import sys

from mcpwire._protocol.headers import KEEPALIVE_HEADER
from mcpwire._session.settings import Limits
from mcpwire.transports._http import Response, Stream

# The most that a socket is given at once of a response's body.
PIECE = 256 * 1024
# How long a refused client may go on sending. A close before it has done would be a reset.
LINGER_SECONDS = 2

_EMPTY = (b"content-length", b"0")
_OF_A_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


def response_headers(response: Response) -> list[tuple[bytes, bytes]]:
    if body := response.body:
        return [response.content_type, (b"content-length", b"%d" % len(body)), *response.headers]
    return [*response.headers] if response.status in (204, 304) else [_EMPTY, *response.headers]


def stream_headers(stream: Stream, limits: Limits) -> list[tuple[bytes, bytes]]:
    return [*_OF_A_STREAM, *stream.headers, keepalive_header(limits)]


def keepalive_header(limits: Limits) -> tuple[bytes, bytes]:
    """From this a client can tell a quiet stream from one that a proxy has silenced."""
    return KEEPALIVE_HEADER, b"%g" % limits.keepalive_interval


def unsent(transport: asyncio.Transport) -> int:
    """The bytes that were written to a connection and have not reached its other end."""
    if transport.is_closing():
        return 0
    size = transport.get_write_buffer_size()
    # The kernel holds megabytes, and asks for more only when much of that has gone.
    if sys.platform == "linux" and (socket := transport.get_extra_info("socket")) is not None:
        import fcntl
        import termios

        with contextlib.suppress(OSError, ValueError):
            queued = fcntl.ioctl(socket.fileno(), termios.TIOCOUTQ, bytes(4))
            size += int.from_bytes(queued, sys.byteorder)
    return size
