"""A server as a client sees it: one link at a time, and a new one when that is lost."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from mcpwire._client.endpoint import Endpoint, HttpStatus
from mcpwire._client.follow import Follower, Followers
from mcpwire._client.link import Ear, Link, NotDelivered
from mcpwire._client.opening import envelope, introduce
from mcpwire._log import logger
from mcpwire._protocol import tasks
from mcpwire._protocol.codes import FORBIDDEN, HEADER_MISMATCH, INTERNAL_ERROR, UNAVAILABLE, quoted
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import find_mirrors
from mcpwire._protocol.methods import CUSTOM, KNOWN_METHODS
from mcpwire._protocol.revisions import LOG_LEVEL_KEY
from mcpwire._version import __version__
from mcpwire.errors import ConnectionClosedError, MCPError

Dial: TypeAlias = Callable[[], Link]

_CONNECT_SECONDS = 60


class Remote(Ear):
    def __init__(self, endpoint: Endpoint, mode: str, info: Object | None = None) -> None:
        self.capabilities: Object = {}
        # What a session is told once, and what each stateless request says.
        self.session_log_level: str | None = None
        self.request_log_level: str | None = None
        # Hears what belongs to no request and no subscription.
        self.ear = Ear()
        # Whether that is wanted, which on Streamable HTTP takes a stream of its own.
        self.listens = False
        self.current: Link | None = None
        self.closed = False
        self._dials = dials(endpoint)
        self.mode = mode
        self._info = info or {"name": "mcpwire", "version": __version__}
        self._followers = Followers()
        self._links: set[Link] = set()
        self._connecting: asyncio.Task[Link] | None = None

    async def link(self) -> Link:
        if self.closed:
            raise ConnectionClosedError("The client is not open; use it in `async with`")
        if self.current is not None and not self.current.lost.is_set():
            return self.current
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
            # Its callers may all have given up by the time that it fails.
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        connecting = self._connecting
        await asyncio.wait([connecting])
        if connecting.cancelled():
            raise ConnectionClosedError("The client was closed")
        return connecting.result()

    async def _connect(self) -> Link:
        first: Exception | None = None
        for dial in self._dials:
            link = dial()
            try:
                self.current = await self._open(link, dial)
            except (MCPError, ConnectionClosedError) as error:
                first = first or error
                if not _may_be_another_transport(link, error):
                    break
            else:
                self._dials = [dial]
                return self.current
        assert first is not None
        raise first

    async def _open(self, link: Link, dial: Dial) -> Link:
        try:
            return await self._open_in(self.mode, link)
        except ConnectionClosedError:
            crashed = link.may_die_of_probe and link.last_opening == "server/discover"
            if self.mode != "auto" or not crashed:
                raise
        # Some older servers die of a method that they do not know.
        link = await self._open_in("legacy", dial())
        self.mode = "legacy"
        return link

    async def _open_in(self, mode: str, link: Link) -> Link:
        link.ear, link.on_gap = self, self._followers.gap
        self._links = {each for each in self._links if each.life and not each.life.done()} | {link}
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await link.open()
                await introduce(link, mode, self._info, self.capabilities)
                if not link.revision.stateless:
                    if self.listens:
                        await link.open_push()
                    level = self.session_log_level
                    if level and "logging" in link.introduction.get("capabilities", {}):
                        # Some servers declare logging and have no levels.
                        with contextlib.suppress(MCPError):
                            await link.call("logging/setLevel", {"level": level})
        except BaseException as error:
            link.close()
            if isinstance(error, TimeoutError):
                problem = f"{link.where} did not answer within {_CONNECT_SECONDS} s"
                raise ConnectionClosedError(problem) from None
            raise
        return link

    def notified(self, method: str, params: Object) -> None:
        if not self._followers.notified(method, params):
            self.ear.notified(method, params)

    async def asked(self, method: str, params: Object) -> Object:
        return await self.ear.asked(method, params)

    async def request(self, method: str, params: Object, ear: Ear | None = None) -> Object:
        """Sends a request again only where the server has said that it did not run it."""
        try:
            return await self._request(method, params, ear)
        except NotDelivered:
            pass
        except MCPError as error:
            if not await self._learn_from(error, method):
                raise
        return await self._request(method, params, ear)

    async def _learn_from(self, error: MCPError, method: str) -> bool:
        """Whether the request was refused for something that a second one will have."""
        if (link := self.current) is None or not link.revision.stateless:
            return False
        if tasks.asks_to_declare(error) and self._takes_tasks and not link.offers_tasks:
            link.wants_tasks = True
            return True
        # Where no headers mirror the body, the code is the server's own and means anything.
        listing = KNOWN_METHODS.get(method, CUSTOM).mirrors_from or ""
        if is_stale := error.code == HEADER_MISMATCH and _lists_mirrors(link, listing):
            await self.list_all(listing)
        return is_stale

    @property
    def _takes_tasks(self) -> bool:
        """A program that names its own extensions has those alone."""
        return "extensions" not in self.capabilities

    async def _request(self, method: str, params: Object, ear: Ear | None) -> Object:
        link = await self.link()
        result = await link.call(method, self.stamped(link, params), ear)
        if _lists_mirrors(link, method):
            key = str(KNOWN_METHODS[method].entries)
            result[key] = [entry for entry in result.get(key, ()) if _learn(link, method, entry)]
        return result

    def stamped(self, link: Link, params: Object) -> Object:
        if not link.revision.stateless:
            return params
        capabilities = self.capabilities
        if link.offers_tasks and self._takes_tasks:
            capabilities = capabilities | tasks.CAPABILITY
        meta = envelope(link.revision, self._info, capabilities)
        if self.request_log_level:
            meta[LOG_LEVEL_KEY] = self.request_log_level
        return {**params, "_meta": meta | params.get("_meta", {})}

    async def list_all(self, method: str) -> Object:
        key, seen = str(KNOWN_METHODS[method].entries), set()
        result = await self.request(method, {})
        while (cursor := result.pop("nextCursor", None)) is not None:
            if str(cursor) in seen:
                raise MCPError(INTERNAL_ERROR, f"{method} gave the cursor {quoted(cursor)} twice")
            seen.add(str(cursor))
            page = await self.request(method, {"cursor": cursor})
            result[key].extend(page.get(key, ()))
            result = page | {key: result[key]}
        return result

    async def check_link(self, seconds: float) -> None:
        """Gives up a socket that no longer answers, since every new request would use it."""
        if (link := self.current) is None or link.has_request_streams or link.is_process:
            return
        try:
            async with asyncio.timeout(seconds):
                await link.call("server/discover", self.stamped(link, {}))
        except TimeoutError:
            link.close(f"{link.where} has stopped answering")

    def follow(self, topic: str) -> Follower:
        return Follower(self, self._followers, topic)

    async def aclose(self) -> None:
        self.closed = True
        tasks: list[asyncio.Task[Any]] = self._followers.stop_all()
        if self._connecting is not None:
            self._connecting.cancel()
            await asyncio.wait([self._connecting])
        for link in self._links:
            link.close()
        if tasks := tasks + [link.life for link in self._links if link.life]:
            await asyncio.wait(tasks)


def _lists_mirrors(link: Link, method: str) -> bool:
    is_list = method == "tools/list" or (method == "events/list" and link.offers_events)
    return is_list and link.revision.stateless and link.has_request_streams


def _may_be_another_transport(link: Link, error: Exception) -> bool:
    if isinstance(error, HttpStatus):
        return error.status in (200, 400, 404, 405)
    if not isinstance(error, MCPError) or error.code in (FORBIDDEN, UNAVAILABLE):
        return False
    return link.last_status in (400, 404, 405) or not link.last_opening


def _learn(link: Link, listing: str, entry: Object) -> bool:
    try:
        link.mirrors[listing, entry["name"]] = find_mirrors(entry.get("inputSchema") or {})
    except ValueError as error:
        noun = "tool" if listing == "tools/list" else "event type"
        logger.warning("Left out the %s %s: %s", noun, quoted(entry["name"]), error)
        return False
    return True


def dials(endpoint: Endpoint) -> list[Dial]:
    target: Any = endpoint.address
    if hasattr(target, "running"):
        from mcpwire._client.memory import MemoryLink

        return [functools.partial(MemoryLink, target, endpoint)]
    if isinstance(target, Sequence) and target and not isinstance(target, str | bytes):
        from mcpwire._client.stdio import StdioLink

        return [functools.partial(StdioLink, [str(part) for part in target], endpoint)]
    url = urlsplit(target if isinstance(target, str) else "")
    if url.scheme not in ("http", "https", "ws", "wss") or not url.hostname:
        raise ValueError(
            f"Client takes an http(s) or ws(s) URL, a command as a list, a Server or an ASGI app, "
            f"not {target!r}"
        )
    if url.scheme in ("ws", "wss"):
        from mcpwire._client.websocket import WebSocketLink

        return [functools.partial(WebSocketLink, url.geturl(), endpoint)]
    from mcpwire._client.sse import SseLink
    from mcpwire._client.streamable import StreamableLink

    choices: dict[str, Dial] = {
        "http": functools.partial(StreamableLink, url.geturl(), endpoint),
        "sse": functools.partial(SseLink, url.geturl(), endpoint),
    }
    if (transport := endpoint.transport) is None:
        order = ("sse", "http") if url.path.rstrip("/").endswith("/sse") else ("http", "sse")
        return [choices[name] for name in order]
    if transport not in choices:
        raise ValueError(f"transport must be 'http' or 'sse', not {transport!r}")
    return [choices[transport]]


async def until_complete(
    send: Callable[[Object], Awaitable[Object]],
    params: Object,
    ear: Ear,
    max_rounds: int,
    may_be_task: bool,
) -> Object:
    result = await send(params)
    rounds = 0
    while (kind := result.get("resultType", "complete")) != "complete":
        if kind == "task" and may_be_task:
            break
        if kind != "input_required":
            raise MCPError(INTERNAL_ERROR, f"The result has an unknown resultType, {quoted(kind)}")
        if (rounds := rounds + 1) > max_rounds:
            raise MCPError(INTERNAL_ERROR, f"The server still asks after {max_rounds} rounds")
        retry = dict(params)
        if questions := result.get("inputRequests"):
            # In turn, since a person may be the one to answer.
            retry["inputResponses"] = {
                key: await ear.asked(question["method"], question.get("params") or {})
                for key, question in questions.items()
            }
        else:
            # Nothing is asked, so the server wants time.
            await asyncio.sleep(min(0.05 * 2**rounds, 1))
        if "requestState" in result:
            retry["requestState"] = result["requestState"]
        result = await send(retry)
    return result
