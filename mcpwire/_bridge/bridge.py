"""A server whose handlers are another server, in any language, era and transport."""

import asyncio
import contextlib
import functools
import logging
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from mcpwire._bridge.pool import Pool, capabilities_of, passable
from mcpwire._bridge.relay import Relay
from mcpwire._bridge.upstream import Upstream
from mcpwire._client.client import Client
from mcpwire._client.link import Link
from mcpwire._client.rounds import until_complete
from mcpwire._front.base import BaseServer
from mcpwire._protocol import codes
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import Mirrors, check_mirrors, find_mirrors
from mcpwire._protocol.revisions import (
    CAPABILITIES_KEY,
    LOG_LEVEL_KEY,
    SERVER_INFO_KEY,
    SUBJECTS,
)
from mcpwire._protocol.topics import LIST_TOPICS
from mcpwire._server.asking import Round
from mcpwire._server.catalog import arguments_of
from mcpwire._server.context import Context
from mcpwire.errors import ConnectionClosedError, MCPError, ResourceNotFoundError

logger = logging.getLogger("mcpwire")

_MAX_ROUNDS = 32
_URL_ELICITATION_REQUIRED = -32042
# Errors about the bridge's own request, or of another era, which would mislead its client.
_NOT_THE_CLIENTS = (codes.HEADER_MISMATCH, codes.UNSUPPORTED_VERSION)
_OWN_PARAMS = ("_meta", "inputResponses", "requestState", "task")


class Bridge(BaseServer):
    _pool: Pool

    def __init__(self, connect: Callable[[], Client], max_connections: int | None = None) -> None:
        super().__init__("bridge", lifespan=Bridge._connected)
        self._new_pool = functools.partial(
            Pool, lambda: connect()._new_remote(), max_connections, self._changed
        )
        # Calls that wait for a stateless client to come back with an answer, by ticket.
        self._parked: dict[str, tuple[Relay, asyncio.TimerHandle]] = {}
        self._mirrors: dict[str, Mirrors] | None = None
        engine = self._engine
        engine.other_methods = self._forward
        engine.other_notifications = self._pass_notification
        engine.subscription_gates.append(self._subscribe)
        engine.find_watcher = lambda uri: functools.partial(self._hold, uri)

    async def check(self) -> None:
        """Reach the server once, to learn its name or to fail before anything is served."""
        async with self._connected():
            pass

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[None]:
        self._pool = self._new_pool()
        try:
            self._impersonate(await self._pool.open())
            yield
        finally:
            for ticket in list(self._parked):
                self._expire(ticket)
            await self._pool.aclose()

    def _impersonate(self, link: Link) -> None:
        engine, said = self._engine, link.introduction
        offered = said.get("capabilities", {})
        engine.info |= said.get("serverInfo") or said.get("_meta", {}).get(SERVER_INFO_KEY) or {}
        self.name = engine.name = engine.info["name"]
        engine.instructions = said.get("instructions")
        engine.extra_capabilities = passable(offered, ("experimental", "extensions"))
        # Any method is forwarded; those in the table are also declared.
        engine.methods |= {f"{kind}/list": self._forward for kind in LIST_TOPICS if kind in offered}
        if "completions" in offered:
            engine.methods["completion/complete"] = self._forward
        if not offered.get("resources", {}).get("subscribe"):
            engine.methods.pop("resources/subscribe", None)
            engine.methods.pop("resources/unsubscribe", None)

    def _changed(self, topic: str) -> None:
        if topic == LIST_TOPICS["tools"]:
            self._mirrors = None
        self._engine.publish_here(topic)

    async def _subscribe(self, uri: str, ctx: Context[Any]) -> None:
        # From then on the watcher holds it, unless the request is refused after all.
        ctx._call.task.add_done_callback(lambda _: self._pool.unfollow(uri))
        try:
            await self._pool.follow(uri)
        except ConnectionClosedError as error:
            logger.warning("%s", error)
            raise codes.unavailable("The server behind the bridge cannot be reached") from None

    async def _hold(self, uri: str) -> AsyncGenerator[None, None]:
        """As a watcher, this lasts exactly as long as the URI has subscribers."""
        try:
            await self._pool.follow(uri)
            await asyncio.Event().wait()
            yield
        finally:
            self._pool.unfollow(uri)

    async def _pass_notification(self, ctx: Context[Any]) -> None:
        if ctx.method in ("notifications/initialized", "notifications/progress"):
            return
        shared = self._pool.link.revision.stateless and not ctx.method.startswith(
            "notifications/roots"
        )
        for upstream in self._pool.upstreams[:1] if shared else list(self._pool.upstreams):
            if shared or upstream.session is ctx._session:
                with contextlib.suppress(MCPError, OSError):
                    await (await upstream.remote.link()).notify(ctx.method, ctx.params)

    async def _forward(self, ctx: Context[Any]) -> Object:
        try:
            if ctx.method == "tools/call" and (headers := ctx._mirrored_headers) is not None:
                mirrors = (await self._known_mirrors(ctx)).get(str(ctx.params.get("name")), {})
                check_mirrors(headers, mirrors, arguments_of(ctx))
            if not ctx._revision.stateless or ctx.method not in SUBJECTS:
                result = await self._answer_live(Relay(ctx))
            elif self._pool.link.revision.stateless:
                result = await self._pass_round(ctx)
            else:
                result = await self._park_at_questions(ctx)
        except ConnectionClosedError as error:
            # The reason names a command line or an address, which is not the client's to see.
            logger.warning("%s", error)
            problem = "The server behind the bridge went away, or cannot be reached"
            raise MCPError(codes.INTERNAL_ERROR, problem) from None
        return _for_client(result, ctx)

    async def _known_mirrors(self, ctx: Context[Any]) -> dict[str, Mirrors]:
        if (mirrors := self._mirrors) is None:
            mirrors = {}
            async with self._pool.lease(Relay(ctx)) as upstream:
                for tool in (await upstream.remote.list_all("tools/list")).get("tools", ()):
                    with contextlib.suppress(ValueError):
                        mirrors[tool["name"]] = find_mirrors(tool.get("inputSchema") or {})
            self._mirrors = mirrors
        return mirrors

    async def _send(
        self, relay: Relay, extra: Object, prefer: Upstream | None = None
    ) -> tuple[Object, Upstream]:
        ctx = relay.ctx
        params = {key: value for key, value in ctx.params.items() if key not in _OWN_PARAMS}
        meta = {
            key: value
            for key, value in ctx.meta.items()
            if key != "progressToken" and not key.startswith("io.modelcontextprotocol/")
        }
        async with self._pool.lease(relay, prefer) as upstream:
            if self._pool.link.revision.stateless:
                meta[CAPABILITIES_KEY] = capabilities_of(ctx)
                heard = upstream.calls[relay] is not None or self._pool.link.has_request_streams
                if heard and ctx._log_level is not None:
                    meta[LOG_LEVEL_KEY] = ctx._log_level
            params |= extra | ({"_meta": meta} if meta else {})
            try:
                return await upstream.remote.request(ctx.method, params, relay), upstream
            except MCPError as error:
                raise _translate(error, ctx) from None

    async def _answer_live(self, relay: Relay) -> Object:
        """A session's client is asked live, whichever way the server asks."""
        last: Upstream | None = None

        async def send(extra: Object) -> Object:
            nonlocal last
            result, last = await self._send(relay, extra, last)
            return result

        return await until_complete(send, {}, relay, _MAX_ROUNDS)

    async def _pass_round(self, ctx: Context[Any]) -> Object:
        """Both ends are stateless. The server's state is sealed again, for this caller alone."""
        memo = {} if ctx._round is None else ctx._round.memo
        extra = {"requestState": memo["state"]} if memo.get("state") is not None else {}
        if "inputResponses" in ctx.params:
            extra["inputResponses"] = ctx.params["inputResponses"]
        # Each process may seal with a key of its own.
        prefer = next((each for each in self._pool.upstreams if id(each) == memo.get("at")), None)
        result, upstream = await self._send(Relay(ctx), extra, prefer)
        if result.get("resultType") != "input_required":
            return result
        memo = {"state": result.get("requestState"), "at": id(upstream)}
        return _next_round(ctx, memo, result.get("inputRequests") or {})

    async def _park_at_questions(self, ctx: Context[Any]) -> Object:
        """The server asks live, so its call stays open while the client goes round."""
        if ctx._round is None or (ticket := ctx._round.memo.get("ticket")) is None:
            relay = Relay(ctx)
            relay.task = asyncio.create_task(self._answer_live(relay))
            relay.task.add_done_callback(lambda task: task.cancelled() or task.exception())
            relay.task.add_done_callback(lambda _: relay.stirred.set())
        elif ticket in self._parked:
            relay, timer = self._parked.pop(ticket)
            timer.cancel()
            relay.ctx = ctx
            relay.answer(ctx._round.responses)
        else:
            raise codes.bad_params("The requestState was used already, or its call has ended")
        try:
            await relay.settle()
        except asyncio.CancelledError:
            relay.abandon()
            raise
        if not relay.questions:
            return relay.task.result()
        ticket, host = secrets.token_hex(16), ctx._host
        timer = host.loop.call_later(host.limits.ask_timeout, self._expire, ticket)
        self._parked[ticket] = (relay, timer)
        questions = {key: question for key, (question, _) in relay.questions.items()}
        return _next_round(ctx, {"ticket": ticket}, questions)

    def _expire(self, ticket: str) -> None:
        relay, timer = self._parked.pop(ticket)
        timer.cancel()
        relay.abandon()


def _next_round(ctx: Context[Any], memo: Object, questions: Object) -> Object:
    current = ctx._round or Round(ctx)
    current.memo = memo
    return current.input_required(questions)


def _translate(error: MCPError, ctx: Context[Any]) -> Exception:
    names_uri = isinstance(error.data, dict) and "uri" in error.data
    not_found = error.code == codes.RESOURCE_NOT_FOUND or (
        error.code == codes.INVALID_PARAMS and names_uri
    )
    if not_found and ctx.method == "resources/read":
        return ResourceNotFoundError(error.message)
    retired = (
        (codes.RESOURCE_NOT_FOUND, _URL_ELICITATION_REQUIRED) if ctx._revision.stateless else ()
    )
    if error.code in (*_NOT_THE_CLIENTS, *retired):
        return MCPError(codes.INTERNAL_ERROR, error.message, error.data)
    return error


def _for_client(result: Object, ctx: Context[Any]) -> Object:
    if meta := {k: v for k, v in (result.pop("_meta", None) or {}).items() if k != SERVER_INFO_KEY}:
        result["_meta"] = meta
    if not ctx._revision.stateless:
        for key in ("resultType", "ttlMs", "cacheScope"):
            result.pop(key, None)
    return result
