"""A server as a client sees it: one link at a time, and a new one when that is lost."""

import asyncio
import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from mcpwire._client import paging
from mcpwire._client.attempts import Attempts
from mcpwire._client.credentials import Shared
from mcpwire._client.dialing import Dial, dials, may_be_another_transport
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.failures import FAILURES, after_running, is_denial
from mcpwire._client.follow import Follower, Followers
from mcpwire._client.link import Ear, Link
from mcpwire._client.opening import envelope, introduce
from mcpwire._log import logger
from mcpwire._protocol import tasks
from mcpwire._protocol.codes import HEADER_MISMATCH, INTERNAL_ERROR, quoted
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import find_mirrors
from mcpwire._protocol.methods import CUSTOM, KNOWN_METHODS, LISTS
from mcpwire._protocol.revisions import CAPABILITIES_KEY, LOG_LEVEL_KEY, TRACE_KEYS
from mcpwire._version import __version__
from mcpwire.errors import ConnectionClosedError, MCPError

T = TypeVar("T")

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
        self.endpoint = endpoint
        self._dials = dials(endpoint)
        self.mode = mode
        self._info = info or {"name": "mcpwire", "version": __version__}
        self._followers = Followers()
        self._links: set[Link] = set()
        self._connecting = Shared[Link](ends_unheard=False)

    async def open(self) -> Link:
        """The first link. A server that is busy is waited for, and one that is absent is not."""

        async def opened(link: Link) -> Link:
            return link

        return await self._insist(opened)

    async def link(self) -> Link:
        if self.closed:
            raise ConnectionClosedError("The client is not open; use it in `async with`")
        if self.current is not None and not self.current.lost.is_set():
            return self.current
        connecting = self._connecting.start(self._connect)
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
            except FAILURES as error:
                # Whatever became of the opening, the call that waits for it was never sent.
                error.may_have_run = False
                first = error if first is None or is_denial(error) else first
                if not may_be_another_transport(link, error):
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
        link.on_deafness = self._followers.deafened
        self._links = {each for each in self._links if each.life and not each.life.done()} | {link}
        try:
            async with self.endpoint.credentials.timeout(_CONNECT_SECONDS):
                await link.open()
                await introduce(link, mode, self._info, self._declared(self.capabilities))
                if not link.revision.stateless:
                    if self.listens:
                        # It goes on trying by itself, and calls need not wait for that.
                        with contextlib.suppress(*FAILURES):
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

    async def request(
        self, method: str, params: Object, ear: Ear | None = None, seconds: float | None = None
    ) -> Object:
        """Sends a request again only if it is known not to have run, for at most `seconds`."""
        return await self._insist(
            lambda link: self._request(link, method, params, ear), method, seconds
        )

    async def notify(self, method: str, params: Object | None) -> None:
        await self._insist(lambda link: link.notify(method, params))

    async def _insist(
        self, send: Callable[[Link], Awaitable[T]], method: str = "", seconds: float | None = None
    ) -> T:
        attempts, link = None, None
        while True:
            try:
                link = await self.link()
                return await send(link)
            except FAILURES as error:
                attempts = attempts or Attempts(self, seconds)
                if not await attempts.go_on_after(error, link, method):
                    raise

    async def learn_from(self, error: MCPError, method: str) -> bool:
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

    async def _request(self, link: Link, method: str, params: Object, ear: Ear | None) -> Object:
        result = await link.call(method, self.stamped(link, _with_trace(params)), ear)
        mirrors = _lists_mirrors(link, method)
        if mirrors or method in LISTS:
            key = str(KNOWN_METHODS[method].entries)
            # Go writes null for an empty list.
            if type(entries := result.get(key) or []) is not list:
                raise MCPError(INTERNAL_ERROR, f"The server's {key} are not a list")
            result[key] = [e for e in entries if _learn(link, method, e)] if mirrors else entries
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
        meta |= params.get("_meta", {})
        meta[CAPABILITIES_KEY] = self._declared(meta[CAPABILITIES_KEY])
        return {**params, "_meta": meta}

    def _declared(self, capabilities: Object) -> Object:
        if not (implied := self.endpoint.credentials.extensions):
            return capabilities
        return capabilities | {"extensions": implied | capabilities.get("extensions", {})}

    async def list_all(self, method: str, seconds: float | None = None) -> Object:
        async def page(params: Object) -> Object:
            result = await self.request(method, params, seconds=seconds)
            return result | {key: result.get(key) or []}

        key = str(KNOWN_METHODS[method].entries)
        return await paging.all_pages(page, method, self.endpoint.limits.max_message_bytes)

    async def check_link(self, seconds: float) -> None:
        """Gives up a socket that no longer answers, since every new request would use it."""
        if (link := self.current) is None or link.has_request_streams or link.is_process:
            return
        try:
            async with asyncio.timeout(seconds):
                await link.call("server/discover", self.stamped(link, {}))
        except TimeoutError:
            link.close(f"{link.where} has stopped answering")

    def follow(self, *topics: str) -> Follower:
        return Follower(self, self._followers, topics)

    async def aclose(self) -> None:
        self.closed = True
        tasks: list[asyncio.Task[Any]] = self._followers.end_all(
            ConnectionClosedError("The client was closed")
        )
        if (connecting := self._connecting.running) is not None:
            connecting.cancel()
            await asyncio.wait([connecting])
        for link in self._links:
            link.close()
        if tasks := tasks + [link.life for link in self._links if link.life]:
            await asyncio.wait(tasks)
        await self.endpoint.credentials.release()


def _with_trace(params: Object) -> Object:
    """A program that traces has imported the API by now. Others pay nothing for it."""
    if "opentelemetry.trace" not in sys.modules:
        return params
    from opentelemetry import propagate

    carrier: Object = {}
    propagate.inject(carrier)
    meta = params.get("_meta", {})
    if "traceparent" not in carrier or "traceparent" in meta:
        return params
    return params | {"_meta": {key: carrier[key] for key in TRACE_KEYS if key in carrier} | meta}


def _lists_mirrors(link: Link, method: str) -> bool:
    is_list = method == "tools/list" or (method == "events/list" and link.offers_events)
    return is_list and link.revision.stateless and link.has_request_streams


def _learn(link: Link, listing: str, entry: Any) -> bool:
    if type(entry) is not dict or type(entry.get("name")) is not str:
        # Whoever reads the list says what is wrong with it.
        return True
    try:
        link.mirrors[listing, entry["name"]] = find_mirrors(entry.get("inputSchema") or {})
    except ValueError as error:
        noun = "tool" if listing == "tools/list" else "event type"
        logger.warning("Left out the %s %s: %s", noun, quoted(entry["name"]), error)
        return False
    return True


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
        with after_running():
            result = await send(retry)
    return result
