"""Gives uvicorn the direct driver as its HTTP protocol."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from uvicorn.middleware.proxy_headers import ProxyHeadersMiddleware
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from mcpwire._runtime.runtime import Runtimes
from mcpwire.transports._direct import connection, unusual
from mcpwire.transports._direct.connection import Connection
from mcpwire.transports._direct.site import Scope, Site

App = Callable[..., Awaitable[None]]


def config(app: App, runtimes: Runtimes, path: str, **options: Any) -> uvicorn.Config:
    """`app` gets what the driver does not take."""

    def trust_proxy(scope: Scope) -> None:
        # It never waits, so one step runs it.
        with contextlib.suppress(StopIteration):
            proxy_headers(scope, None, None).send(None)

    def watched(scope: Scope, receive: Any, send: Any) -> Awaitable[None]:
        trust_proxy(scope)
        return app(scope, receive, unusual.watching(scope, send))

    def new_connection(**given: Any) -> asyncio.Protocol:
        if site.state is None:
            site.state = given["server_state"]
            site.new_fallback = functools.partial(AutoHTTPProtocol, **given)
        return Connection(site)

    async def sweep() -> None:
        site.heads.forget()
        for each in connections(site.state):
            each.sweep()

    site = Site(runtimes, path, trust_proxy)
    options["timeout_keep_alive"] = connection.SWEEP_SECONDS * connection.IDLE_SWEEPS
    # A uvicorn that calls its protocols otherwise runs on its own.
    if "server_state" in inspect.signature(AutoHTTPProtocol).parameters:
        options |= {"http": new_connection, "callback_notify": sweep}
        options["timeout_notify"] = connection.SWEEP_SECONDS
    made = uvicorn.Config(watched, interface="asgi3", proxy_headers=False, **options)
    proxy_headers: Any = ProxyHeadersMiddleware(_nothing, made.forwarded_allow_ips)
    return made


async def _nothing(*_: object) -> None:
    pass


def connections(state: Any) -> list[Connection]:
    return [each for each in getattr(state, "connections", ()) if type(each) is Connection]
