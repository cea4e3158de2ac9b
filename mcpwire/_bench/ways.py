"""The ways in that a server may have, and whether it speaks the revision of each."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple
from urllib.parse import urlsplit

from mcpwire._bench import process
from mcpwire._bench.caller import Caller, TolerantCaller, network_link
from mcpwire._bench.link import BenchError, Link, Refused, Unspoken
from mcpwire._bench.stdio import StdioLink
from mcpwire._protocol import codes, revisions

NAMES = (
    "stdio",
    "stdio-stateless",
    "websocket",
    "websocket-stateless",
    "http",
    "http-session",
    "sse",
)
# Some servers of the session era say nothing at all to a method that they do not know.
PROBE_SECONDS, SECOND_PROBE_SECONDS = 5, 1
# These say that the server is out of reach, elsewhere, closed to us or busy, whatever it speaks.
_UNTELLING_STATUSES = (0, 301, 302, 303, 307, 308, 401, 403, 429, 502, 503, 504)
_NO_SESSIONS = (codes.METHOD_NOT_FOUND, codes.UNSUPPORTED_VERSION, codes.HEADER_MISMATCH)


class Way(NamedTuple):
    """One transport and era to try."""

    name: str
    link: Callable[[], Link]
    stateless: bool = False
    pid: int | None = None
    """The server's process, if it is ours and is not the link's own."""
    log: IO[bytes] | None = None
    prepare: Callable[[float], Awaitable[object]] | None = None
    """Readies the credentials of new links for so many seconds. Gives what stands for them."""

    @property
    def has_one_client(self) -> bool:
        return self.name.startswith("stdio")

    def caller(self) -> Caller:
        return TolerantCaller(self.link(), stateless=self.stateless)


def ways_to_url(url: str, headers: Mapping[str, str], transport: str | None = None) -> list[Way]:
    if urlsplit(url).scheme in ("ws", "wss"):
        names = ["websocket"]
    elif transport == "sse" or (not transport and urlsplit(url).path.rstrip("/").endswith("/sse")):
        names = ["sse"]
    else:
        names = ["http", "http-session"]
    return [Way(name, partial(network_link, name, url, headers), name == "http") for name in names]


@asynccontextmanager
async def ways_to_command(
    command: Sequence[str], env: Mapping[str, str], cwd: Path | None
) -> AsyncIterator[list[Way]]:
    with TemporaryFile("a+b") as log:
        link = partial(StdioLink, command, env, log, cwd)
        yield [Way("stdio", link, log=log), Way("stdio-stateless", link, True, log=log)]


@asynccontextmanager
async def ways_to_file(spec: str, headers: Mapping[str, str]) -> AsyncIterator[list[Way]]:
    """Serves the file twice: on stdio, and on a loopback port for the rest."""
    mcpwire = [sys.executable, "-m", "mcpwire"]
    token = os.environ.get("MCPWIRE_TOKEN", "").strip()  # which that server is about to demand
    if token and "authorization" not in map(str.lower, headers):
        headers = {**headers, "Authorization": f"Bearer {token}"}
    port = process.free_port()
    serve = [*mcpwire, "serve", spec, "--host", process.HOST, "--port", str(port)]
    with TemporaryFile("a+b") as log, TemporaryFile("a+b") as serve_log:
        async with process.listening(serve, port, serve_log) as pid:
            ways = [Way("stdio", partial(StdioLink, [*mcpwire, "run", spec], None, log), log=log)]
            for transport in ("websocket", "http", "sse"):
                found = ways_to_url(process.url_of(transport, port), headers)
                ways += [way._replace(pid=pid) for way in found]
            yield ways


def for_events(ways: list[Way]) -> list[Way]:
    """Events need the stateless revision, which stdio and WebSocket can carry too."""
    names = {way.name for way in ways}
    twins = [
        way._replace(name=f"{way.name}-stateless", stateless=True)
        for way in ways
        if way.name in ("stdio", "websocket") and f"{way.name}-stateless" not in names
    ]
    # With no such way, the server gets to say why it has no events.
    return twins + [way for way in ways if way.stateless] or ways


@asynccontextmanager
async def entered(way: Way) -> AsyncIterator[Caller]:
    """Raises Unspoken if the server is of the other era."""
    try:
        caller = await way.caller().open()
    except Refused as error:
        if error.code in _NO_SESSIONS:
            raise Unspoken(f"The server has no sessions ({error})") from None
        raise
    try:
        if way.stateless:
            await _check_stateless(caller)
        yield caller
    finally:
        await caller.close()


async def _check_stateless(caller: Caller) -> None:
    """A server of the session era may well answer a stateless call, by ignoring its `_meta`."""
    version = revisions.LATEST.version
    lack = f"The server does not speak {version}"
    probe = asyncio.create_task(caller.request("server/discover", {}))
    try:
        await asyncio.wait([probe], timeout=PROBE_SECONDS)
        if not probe.done():
            # It may only be slow to start. Any answer to this shows that it is up.
            with suppress(BenchError):
                await caller.request("ping", {})
            await asyncio.wait([probe], timeout=SECOND_PROBE_SECONDS)
        if not probe.done():
            raise Unspoken(f"{lack} (no answer to server/discover)")
        offered = probe.result().get("supportedVersions")
    except Refused as error:
        if error.status in _UNTELLING_STATUSES or error.code in codes.OWN:
            raise
        raise Unspoken(f"{lack} ({error})") from None
    finally:
        probe.cancel()
    if not isinstance(offered, list) or version not in offered:
        raise Unspoken(lack)
