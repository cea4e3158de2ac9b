"""The bridge's connections to its server: as few as keep clients apart, and never too many."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass
from typing import Any

from mcpwire._bridge.following import Following, Publish
from mcpwire._bridge.upstream import Relay, Upstream
from mcpwire._bridge.waiting import Waiting
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.link import Link
from mcpwire._client.remote import Remote
from mcpwire._protocol import framing, tasks
from mcpwire._protocol.codes import over_limit
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import LISTS
from mcpwire._protocol.topics import changing_lists
from mcpwire._runtime.session import Session
from mcpwire._runtime.source import Source
from mcpwire._server.request import Request
from mcpwire.errors import MCPError

MAX_PROCESSES, MAX_SOCKETS = 8, 64
# A call waits this long for the floor before another connection is opened for it.
_FLOOR_SECONDS = 0.25
_FULL_SECONDS = 30
_LOOK_AGAIN_SECONDS = 1
_ASKING = ("elicitation", "sampling", "roots")
_PROXY_HEADERS = (b"x-forwarded-for", b"x-real-ip", b"forwarded", b"via")


def passable(capabilities: Object, names: tuple[str, ...]) -> Object:
    """Tasks are left out, since they pass only if both sides are stateless."""
    kept = {name: capabilities[name] for name in names if isinstance(capabilities.get(name), dict)}
    if "extensions" in kept:
        kept["extensions"] = {k: v for k, v in kept["extensions"].items() if k != tasks.EXTENSION}
    return kept


def capabilities_of(request: Request) -> Object:
    return passable(request.client_capabilities, (*_ASKING, "experimental", "extensions"))


def _peer_of(source: Source) -> Any:
    return source.scope and source.scope.get("client")


def _socket_of(source: Source) -> Hashable:
    """Names the TCP connection that brought a request. None if several clients may share it."""
    if any(name in source.headers for name in _PROXY_HEADERS):
        return None
    # A port is used again, but either driver makes one tuple for each connection.
    peer = _peer_of(source)
    return peer and (peer, id(peer))


@dataclass(frozen=True)
class _Need:
    key: Hashable
    # Who must have the floor during the call, or None if anything that it causes names it.
    holder: Hashable
    capabilities: Object
    # The client to whose life the connection is tied.
    owner: Session | None = None
    # Whether that client can be spoken to between its requests.
    in_session: bool = False
    # False if the key may never come up again.
    lasting: bool = True


class Pool:
    link: Link

    def __init__(self, endpoint: Endpoint, mode: str, limit: int | None, publish: Publish) -> None:
        self.upstreams: list[Upstream] = []
        self._endpoint = endpoint
        self._limit = limit
        self._mode = mode
        self._waiting = Waiting()
        self._closing: set[asyncio.Task[None]] = set()
        self._chores: set[asyncio.Task[None]] = set()
        self.following = Following(publish, lambda work: self._track(self._chores, work))

    async def open(self) -> Link:
        """The first connection shows the server's era and capabilities."""
        remote = self._add({}).remote
        self.link = await remote.open()
        if remote.mode == "auto":
            # Clients are kept apart by the rules of one era, so no later probe may find the other.
            revision = self.link.revision
            remote.mode = revision.version if revision.stateless else "legacy"
        self._mode = remote.mode
        for topic in changing_lists(self.link.introduction.get("capabilities", {})):
            try:
                await self.following.follow(topic)
            except MCPError:
                self.following.unfollow(topic)
        return self.link

    async def aclose(self) -> None:
        for chore in self._chores:
            chore.cancel()
        for upstream in list(self.upstreams):
            self._remove(upstream)
        await asyncio.gather(*self._closing, *self._chores, return_exceptions=True)

    def _add(self, capabilities: Object) -> Upstream:
        remote = Remote(self._endpoint, self._mode)
        remote.capabilities, remote.listens = capabilities, True
        # A session gets every log, and the bridge applies each client's level.
        remote.session_log_level = "debug"
        upstream = Upstream(remote, self.following.add_connection(remote))
        self.upstreams.append(upstream)
        return upstream

    def _remove(self, upstream: Upstream) -> None:
        if upstream in self.upstreams:
            self.upstreams.remove(upstream)
            self.following.remove_connection(upstream.remote)
            closing = self._track(self._closing, upstream.remote.aclose())
            closing.add_done_callback(lambda _: self._waiting.wake())

    def _track(self, tasks: "set[asyncio.Task[None]]", work: Any) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    def _retire(self, upstream: Upstream) -> None:
        if self.upstreams == [upstream]:
            self._track(self._chores, self._add_spare())
        self._remove(upstream)

    async def _add_spare(self) -> None:
        """Subscribers need some connection."""
        if self._closing:
            await asyncio.wait(self._closing)
        if not self.upstreams:
            self._add({})
            self._waiting.wake()

    def _need(self, relay: Relay) -> _Need:
        request, identity = relay.request, relay.request.caller.identity
        session, source = request.channel.session, request.source
        capabilities = capabilities_of(request)
        # Servers on the official Python SDK log without declaring that they do.
        wants_logs = request.log_level is not None
        if self.link.revision.stateless:
            # Its questions come back as results, so only logs can be mistaken.
            may_log = wants_logs and request.method not in LISTS
            mistakable = may_log and not self.link.has_request_streams
            # A second process would have its own events and tasks. To avoid one, this gets no logs.
            has_state = self.link.offers_events or self.link.offers_tasks
            if mistakable and self.link.is_process and has_state:
                mistakable = all(each.admits(session) for each in self.upstreams)
            return _Need("everyone", session if mistakable else None, {})
        declared = framing.encode([capabilities, request.client_info], sort_keys=True)
        if not source.mirrored:
            in_session = not request.revision.stateless
            return _Need((session, declared), session, capabilities, session, in_session)
        # A stateless HTTP client has no identity beyond what its request shows.
        address = (_peer_of(source) or ("",))[0]
        if not wants_logs and not any(name in capabilities for name in _ASKING):
            return _Need((identity, address, declared), "deaf", capabilities)
        # A server may log or ask long after a reply, so only one client may hear a connection.
        who = identity or _socket_of(source) or session
        return _Need((who, address, declared), relay, capabilities, lasting=bool(identity))

    @contextlib.asynccontextmanager
    async def lease(self, relay: Relay, prefer: Upstream | None = None) -> AsyncIterator[Upstream]:
        need = self._need(relay)
        upstream = await self._find(need, prefer)
        upstream.begin(relay, need.holder)
        lingers = False
        try:
            if relay.request.method not in LISTS:
                await upstream.mirror.caught_up()
            await upstream.room()
            yield upstream
        except asyncio.CancelledError:
            lingers = need.holder not in (None, "deaf") and need.owner is None
            if need.owner is None and self.link.is_process:
                seconds = relay.request.runtime.limits.send_timeout
                self._track(self._chores, upstream.end_if_hung(seconds, relay))
            raise
        finally:
            if lingers:
                self._track(self._chores, self._silence(upstream, relay))
            else:
                self._release(upstream, relay)

    def _release(self, upstream: Upstream, relay: Relay) -> None:
        upstream.end(relay)
        self._waiting.wake(upstream.key)

    async def _silence(self, upstream: Upstream, relay: Relay) -> None:
        """A cancelled call keeps the floor until nothing more can come of it."""
        if not self.link.revision.stateless:
            self._retire(upstream)
            return
        with contextlib.suppress(MCPError, OSError):
            async with asyncio.timeout(5):
                await upstream.remote.request("server/discover", {})
        self._release(upstream, relay)

    async def _find(self, need: _Need, prefer: Upstream | None) -> Upstream:
        limit = self._limit or (MAX_PROCESSES if self.link.is_process else MAX_SOCKETS)
        if (upstream := self._usable(need, prefer, limit, 0)) is not None:
            return upstream
        started, waited = time.monotonic(), 0.0
        with self._waiting.place(need.key) as turn:
            while waited <= _FULL_SECONDS:
                seconds = _FLOOR_SECONDS if waited < _FLOOR_SECONDS else _LOOK_AGAIN_SECONDS
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await turn.wait()
                turn.clear()
                waited = time.monotonic() - started
                if (upstream := self._usable(need, prefer, limit, waited)) is not None:
                    return upstream
        raise over_limit("Every connection to the server is busy", "max_connections", limit)

    def _usable(
        self, need: _Need, prefer: Upstream | None, limit: int, waited: float
    ) -> Upstream | None:
        own = [each for each in self.upstreams if each.key == need.key]
        bound = prefer in own
        for upstream in [prefer] if prefer and bound else own:
            if upstream.admits(need.holder):
                return upstream
        may_open = not bound and (not own or waited >= _FLOOR_SECONDS)
        return self._open_for(need, limit) if may_open else None

    def _open_for(self, need: _Need, limit: int) -> Upstream | None:
        spare = next((each for each in self.upstreams if each.key is None), None)
        if spare is None or spare.remote.capabilities != need.capabilities:
            idle = [each for each in self.upstreams if not each.calls]
            if spare is not None:
                # Some servers hold a port or a lock, so the spare goes before its successor starts.
                self._remove(spare)
                return None
            if len(self.upstreams) >= limit and idle:
                self._remove(min(idle, key=lambda each: (each.lasting, each.used_at)))
            if len(self.upstreams) + len(self._closing) >= limit:
                return None
            if self._closing and not self.upstreams:
                return None
            spare = self._add(need.capabilities)
        spare.key, spare.session = need.key, need.owner if need.in_session else None
        spare.lasting = need.lasting
        if need.owner is not None:
            self._track(self._chores, self._end_with(need.owner, spare))
        return spare

    async def _end_with(self, session: Session, upstream: Upstream) -> None:
        if not session.closed:
            await session.ended.wait()
        self._retire(upstream)
