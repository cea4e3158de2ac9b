"""uvicorn's listening socket and connections, as a process that leaves them to others sees them."""

import asyncio
import contextlib
import ctypes
import select
import socket
import struct
import sys
from typing import Any

# Set in the scope of each request that is mcpwire's, to tell its connections from the app's.
MARK = "mcpwire"
# Time for a handshake that has begun to end, and the longest wait for an empty backlog.
_HANDSHAKE_SECONDS, _BACKLOG_SECONDS = 0.05, 1
_SO_ATTACH_FILTER = 26
# Classic BPF: load TCP's flags, and drop the segment if SYN is among them.
_NO_SYN = ((0x30, 0, 0, 13), (0x45, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFFFFFF))


class Port:
    """Of an app's own uvicorn, whose socket any number of other processes may hold too."""

    # Whether other workers are known to go on listening on it.
    stays_open = False

    def __init__(self, server: Any) -> None:
        self._server = server

    def is_last(self) -> bool:
        """Whether it is known that no other process listens. Asked once, just before closing."""
        return False

    @property
    def connections(self) -> list[Any]:
        """Those that still speak HTTP. A WebSocket's has no cycle of request and response."""
        return [each for each in self._server.server_state.connections if hasattr(each, "cycle")]

    @property
    def idle(self) -> set[Any]:
        return {each for each in self.connections if not each.cycle or each.cycle.response_complete}

    @property
    def owes_an_answer(self) -> bool:
        cycles = (each.cycle for each in self.connections if each.cycle is not None)
        return any(MARK in cycle.scope and not cycle.response_started for cycle in cycles)

    @property
    def marked(self) -> list[Any]:
        """The connections, WebSockets too, whose last request was mcpwire's."""
        every = self._server.server_state.connections
        return [each for each in every if MARK in (getattr(each, "scope", None) or ())]

    async def stop_listening(self) -> None:
        """Closing resets what waits to be accepted, and a proxy cannot know that it never ran."""
        servers = self._server.servers
        listeners = [each for server in servers for each in server.sockets]
        if not self.stays_open:
            if self.is_last() and sys.platform == "linux":
                for listener in listeners:
                    _ignore_new_connections(listener)
                await asyncio.sleep(_HANDSHAKE_SECONDS)
            # `select` cannot take a high descriptor.
            with contextlib.suppress(TimeoutError, ValueError, OSError):
                async with asyncio.timeout(_BACKLOG_SECONDS):
                    while select.select(listeners, (), (), 0)[0]:
                        await asyncio.sleep(0)
        for server in servers:
            server.close()

    def close_idle(self) -> None:
        for connection in self.connections:
            connection.shutdown()


def _ignore_new_connections(listener: Any) -> None:
    """Their clients try again a second later, and are then refused, which is safe to retry."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _NO_SYN))
    program = struct.pack("HP", len(_NO_SYN), ctypes.addressof(code))
    # A sandbox may have no filters.
    with contextlib.suppress(OSError):
        listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
