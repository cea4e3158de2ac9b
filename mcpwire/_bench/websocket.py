"""The generator's WebSocket transport. A full client library would cost as much as the server."""

import asyncio
import base64
import os
import struct
from typing import cast

from mcpwire._bench.link import Address, BenchError, Link, reset

TEXT, CLOSE, PING, PONG = 0x1, 0x8, 0x9, 0xA
FINAL = MASKED = 0x80
UPGRADE = (
    b"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Protocol: mcp\r\nSec-WebSocket-Key: %b\r\n\r\n"
)


def frame(opcode: int, payload: bytes) -> bytes:
    """A mask of zeros spares this side the XOR. The server still has to apply it."""
    size = len(payload)
    if size < 126:
        return struct.pack("!BB4x", FINAL | opcode, MASKED | size) + payload
    if size < 1 << 16:
        return struct.pack("!BBH4x", FINAL | opcode, MASKED | 126, size) + payload
    return struct.pack("!BBQ4x", FINAL | opcode, MASKED | 127, size) + payload


class WebSocketLink(Link, asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, address: Address) -> None:
        self._address = address
        self._buffer = bytearray()
        self._fragments: list[bytes] = []
        self._status = b""
        self._answered = asyncio.Event()
        self._lost = asyncio.Event()

    async def open(self) -> None:
        await self._address.connect(self)
        self.transport.write(self._address.head("GET") + UPGRADE % base64.b64encode(os.urandom(16)))
        await self._answered.wait()
        if not self._status.startswith(b"HTTP/1.1 101"):
            raise BenchError(f"The WebSocket was refused: {self._status.decode('latin-1')}")

    def send(self, body: bytes, headers: bytes) -> None:
        self._write(TEXT, body)

    async def close(self) -> None:
        self._write(CLOSE, struct.pack("!H", 1000))
        await self._lost.wait()

    def abort(self) -> None:
        if hasattr(self, "transport"):
            reset(self.transport)

    def _write(self, opcode: int, payload: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(frame(opcode, payload))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._answered.set()
        self._lost.set()
        self.listener.fail("The server closed the WebSocket.")

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        if not self._status:
            if (end := buffer.find(b"\r\n\r\n")) < 0:
                return
            self._status = bytes(buffer[: buffer.find(b"\r\n")])
            del buffer[: end + 4]
            self._answered.set()
        while len(buffer) >= 2:
            start, size = 2, buffer[1]
            if size >= 126:
                start = 4 if size == 126 else 10
                size = int.from_bytes(buffer[2:start])
            if len(buffer) < start + size:
                return
            first, payload = buffer[0], bytes(buffer[start : start + size])
            del buffer[: start + size]
            self._frame_received(first, payload)

    def _frame_received(self, first: int, payload: bytes) -> None:
        opcode = first & 0xF
        if opcode == PING:
            self._write(PONG, payload)
        elif opcode == CLOSE:
            code, reason = int.from_bytes(payload[:2]), payload[2:].decode(errors="replace")
            self.listener.fail(f"The server closed the WebSocket: {code} {reason}")
            self.transport.close()
        elif opcode != PONG:
            self._fragments.append(payload)
            if first & FINAL:
                message = b"".join(self._fragments)
                self._fragments.clear()
                self.listener.receive(message)
