"""The least of an MCP client that can drive a server: the opening, requests and their replies."""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

from pydantic_core import from_json

from mcpwire._bench.http import HttpLink, SseLink
from mcpwire._bench.link import Address, BenchError, Link, Refused
from mcpwire._bench.websocket import WebSocketLink
from mcpwire._protocol import revisions
from mcpwire._protocol.framing import encode
from mcpwire._protocol.headers import Mirrors, encode_value, for_request
from mcpwire._version import __version__

Message = dict[str, Any]

SESSION_VERSION = revisions.LATEST_SESSION.version
CLIENT_INFO = {"name": "mcpwire-bench", "version": __version__}
ENVELOPE = {
    revisions.VERSION_KEY: revisions.LATEST.version,
    revisions.CAPABILITIES_KEY: {},
    revisions.CLIENT_INFO_KEY: CLIENT_INFO,
}
REPLY_SECONDS = 30

# Wherever these digits appear in a request, the request's id takes their place.
ID = 7_305_918_246_130_587
# Unique across callers, so that a reply sent to the wrong client cannot pass for a right one.
_ids = itertools.count(1_000_000_000)


class Template(NamedTuple):
    """A request, encoded once and cut at each place that takes its id."""

    parts: list[bytes]
    headers: bytes


def network_link(transport: str, url: str, headers: Mapping[str, str] | None = None) -> Link:
    address = Address(url, headers or {})
    if transport == "websocket":
        return WebSocketLink(address)
    return SseLink(address) if transport == "sse" else HttpLink(address)


def result_of(reply: Message) -> Message:
    result = reply.get("result")
    if not isinstance(result, dict):
        error = reply.get("error")
        if not isinstance(error, dict):
            raise BenchError(str(reply)[:500])
        raise Refused(str(error.get("message"))[:500], error.get("code"), error.get("status"))
    return result


class Caller:
    """Once anything goes wrong, every waiting and later request fails with the reason."""

    def __init__(self, link: Link, *, stateless: bool) -> None:
        link.listener = self
        self.link, self.stateless = link, stateless
        self.pending: dict[int, Callable[[Message], None]] = {}
        self.on_notice: Callable[[Message], None] = lambda notice: None
        self.failure = ""

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def open(self) -> Self:
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                await self.link.open()
                if not self.stateless:
                    await self._initialize()
        except BaseException as error:
            self.link.abort()
            if isinstance(error, TimeoutError):
                raise BenchError(f"No answer to the opening in {REPLY_SECONDS} s.") from None
            raise
        return self

    async def _initialize(self) -> None:
        hello = {"protocolVersion": SESSION_VERSION, "capabilities": {}, "clientInfo": CLIENT_INFO}
        version = (await self.request("initialize", hello)).get("protocolVersion", SESSION_VERSION)
        if isinstance(self.link, HttpLink):
            self.link.version = f"MCP-Protocol-Version: {encode_value(version)}\r\n".encode()
        self.notify("notifications/initialized", {})
        if isinstance(self.link, HttpLink):
            await self.link.settle()  # or a request on another connection could overtake it

    async def close(self) -> None:
        try:
            with suppress(TimeoutError, BenchError):
                await asyncio.wait_for(self.link.close(), 5)
        finally:
            self.link.abort()

    def template(self, method: str, params: Message, mirrors: Mirrors | None = None) -> Template:
        headers = b""
        if self.stateless:
            params = {**params, "_meta": ENVELOPE | params.get("_meta", {})}
            fields = for_request(method, params, mirrors or {})
            headers = "".join(f"{name}: {text}\r\n" for name, text in fields.items()).encode()
        body = encode({"jsonrpc": "2.0", "id": ID, "method": method, "params": params})
        return Template(body.split(b"%d" % ID), headers)

    def start(self, template: Template, on_reply: Callable[[Message], None]) -> int:
        id = next(_ids)
        self.pending[id] = on_reply
        if self.failure:
            asyncio.get_running_loop().call_soon(self.fail, self.failure)
        else:
            self.link.send((b"%d" % id).join(template.parts), template.headers)
        return id

    async def request(
        self, method: str, params: Message, mirrors: Mirrors | None = None
    ) -> Message:
        replies: asyncio.Queue[Message] = asyncio.Queue()
        self.start(self.template(method, params, mirrors), replies.put_nowait)
        try:
            async with asyncio.timeout(REPLY_SECONDS):
                return result_of(await replies.get())
        except TimeoutError:
            raise BenchError(f"No reply to {method} in {REPLY_SECONDS} s.") from None

    def notify(self, method: str, params: Message) -> None:
        self.link.send(encode({"jsonrpc": "2.0", "method": method, "params": params}), b"")

    def cancel(self, id: int) -> None:
        """Its reply may still come, and goes where it would have."""
        if isinstance(self.link, HttpLink):
            self.link.hang_up_on(id)
            if self.stateless:
                return
        self.notify("notifications/cancelled", {"requestId": id})

    def receive(self, data: bytes) -> None:
        try:
            message = from_json(data)  # lighter than the framing, which has a server's guards
            id, method = message.get("id"), message.get("method")
            on_reply = None if method else self.pending.pop(id, None)
        except (ValueError, AttributeError, TypeError):
            self.fail(f"Not a JSON-RPC message: {data[:200]!r}")
            return
        if on_reply:
            on_reply(message)
        elif not method:
            self.stray(message)
        elif id is None:
            self.on_notice(message)
        elif method == "ping":
            self.link.send(encode({"jsonrpc": "2.0", "id": id, "result": {}}), b"")
        else:
            self.fail(f"The server asked for {method}, which a load generator cannot answer.")

    def stray(self, reply: Message) -> None:
        self.fail(f"A reply that matches no request: {str(reply)[:300]}")

    def unexpected(self, notice: Message) -> None:
        self.fail(f"An unexpected notice: {notice}")

    def survives(self, request: bytes, reason: str, status: int = 0, body: bytes = b"") -> bool:
        return False

    def refused(self, status: int, body: bytes) -> None:
        self.fail(f"HTTP {status}: {body[:300].decode(errors='replace')}")

    def fail(self, reason: str) -> None:
        self.failure = self.failure or reason
        waiting, self.pending = self.pending, {}
        for id, on_reply in waiting.items():
            on_reply({"id": id, "error": {"message": self.failure}})


class TolerantCaller(Caller):
    """For anyone's server: a failed HTTP request fails alone, and other notices are passed over."""

    def unexpected(self, notice: Message) -> None:
        pass

    def survives(self, request: bytes, reason: str, status: int = 0, body: bytes = b"") -> bool:
        # Found again from the bytes, so that requests that succeed need no bookkeeping.
        sent = from_json(request.partition(b"\r\n\r\n")[2] or b"{}")
        if "method" not in sent or "id" not in sent:
            return False
        if sent["id"] not in self.pending:
            return True
        try:
            error = from_json(body)["error"]
            code, detail = error["code"], error["message"]
        except (ValueError, LookupError, TypeError):
            code, detail = None, body[:300].decode(errors="replace")
        message = f"{reason}: {detail}" if detail else reason
        error = {"message": message, "code": code, "status": status}
        self.pending.pop(sent["id"])({"id": sent["id"], "error": error})
        return True
