"""Runs the ASGI app on uvicorn, with settings that suit it."""

import asyncio
import functools
import math
import signal
import socket
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

import uvicorn

from mcpwire._protocol import framing
from mcpwire._protocol.headers import is_loopback
from mcpwire._runtime import open_files, process
from mcpwire._runtime.handover import leave
from mcpwire._runtime.port import Port
from mcpwire._runtime.runtime import Runtimes
from mcpwire._session.settings import Limits
from mcpwire.transports._asgi import direct, websocket
from mcpwire.transports._asgi.app import App, Started
from mcpwire.transports._browser import CONSOLE

if TYPE_CHECKING:
    from ctypes import c_int

    # When workers that share a port all stop: how many have yet to close it. Otherwise 0.
    Leavers: TypeAlias = c_int

_BACKLOG = 4096


def serve(runtimes: Runtimes, host: str, port: int, path: str) -> None:
    with listen(host, port, runtimes.settings.limits) as listener:
        run(runtimes, listener, path)


def run(
    runtimes: Runtimes,
    listener: socket.socket,
    path: str,
    started: Started | None = None,
    leavers: "Leavers | None" = None,
) -> None:
    server = _server(runtimes, listener, path, started)
    server.own_port.leavers = leavers
    process.run(_serve_or_exit(server, listener))


async def _serve_or_exit(server: uvicorn.Server, listener: socket.socket) -> None:
    await server.serve([listener])
    if not server.started:
        # uvicorn has logged why. Its later releases exit with this status themselves.
        sys.exit(3)


async def serve_async(runtimes: Runtimes, host: str, port: int, path: str) -> None:
    with listen(host, port, runtimes.settings.limits) as listener:
        # Held here, so that a lifespan that fails raises its own exception to the caller.
        async with runtimes.running() as runtime:
            server = _server(runtimes, listener, path, None)
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await asyncio.shield(serving)
            except asyncio.CancelledError:
                try:
                    await asyncio.shield(leave([runtime], server.own_port))
                finally:
                    server.should_exit = True
                    await serving
                raise


def _server(
    runtimes: Runtimes, listener: socket.socket, path: str, started: Started | None
) -> "_Uvicorn":
    started = started or functools.partial(announce, runtimes, listener, path)
    limits = runtimes.settings.limits
    config = direct.config(
        App(runtimes, path, started).route,
        runtimes,
        path,
        lifespan="on",
        log_level="warning",
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_graceful_shutdown=math.ceil(limits.shutdown_grace) + 2,
        ws_max_size=limits.max_message_bytes,
        ws_per_message_deflate=False,
        ws_ping_interval=limits.keepalive_interval,
        ws_ping_timeout=limits.send_timeout,
        **websocket.options(runtimes),
    )
    return _Uvicorn(config)


class _OwnPort(Port):
    leavers: "Leavers | None" = None

    @functools.cached_property
    def stays_open(self) -> bool:  # type: ignore[override]
        return self.leavers is not None and self.leavers.value == 0

    @property
    def connections(self) -> list[Any]:
        return direct.connections(self._server.server_state)

    @property
    def idle(self) -> set[Any]:
        return {each for each in self.connections if each.is_idle}

    @property
    def owes_an_answer(self) -> bool:
        requests = (each.request for each in self.connections if each.request is not None)
        return any(request.is_own and not request.started for request in requests)

    @property
    def marked(self) -> list[Any]:
        return [*super().marked, *(each for each in self.connections if not each.has_passed_on)]

    def is_last(self) -> bool:
        if self.leavers is None:
            return True
        # A lock could be left held by a killed worker. A lost count only makes the close plainer.
        self.leavers.value -= 1
        return self.leavers.value == 0


class _Uvicorn(uvicorn.Server):
    @functools.cached_property
    def own_port(self) -> _OwnPort:
        return _OwnPort(self)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # Unlike uvicorn's own, this does not raise the signal again: a clean stop exits with 0.
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def listen(host: str, port: int, limits: Limits) -> socket.socket:
    open_files.allow_many_sockets()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # ASGI cannot abort a connection, but with this the kernel ends one that takes no data.
        milliseconds = min(int(limits.send_timeout * 1000) + 1000, 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener


def announce(runtimes: Runtimes, listener: socket.socket, path: str) -> None:
    address, port = listener.getsockname()[:2]
    shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    base = f"{f'[{shown}]' if ':' in shown else shown}:{port}{path.rstrip('/')}"
    entry: dict[str, Any] = {"type": "http", "url": f"http://{base}"}
    # A host that is given a header does not sign in by OAuth.
    if runtimes.settings.verifier is not None and runtimes.settings.issuer is None:
        entry["headers"] = {"Authorization": "Bearer ${MCPWIRE_TOKEN}"}
    lines = [
        f"Serving {runtimes.name}",
        f"  Streamable HTTP  http://{base}",
        f"  WebSocket        ws://{base}",
        f"  SSE              http://{base}/sse",
        *([f"  Console          http://{base}{CONSOLE}"] if runtimes.settings.console else []),
        "For a host's config, such as .mcp.json:",
        "  " + framing.encode({"mcpServers": {runtimes.name: entry}}).decode(),
    ]
    print("\n".join(lines), flush=True)
    if runtimes.settings.verifier is None and not is_loopback(address):
        warning = f"WARNING: listening on {address} with NO AUTHENTICATION. Anyone who can reach"
        advice = "can call every tool. Set MCPWIRE_TOKEN, or bind to 127.0.0.1."
        print(f"{warning} port {port} {advice}", file=sys.stderr, flush=True)
