"""Sends a link's HTTP requests: with its credentials, and to its own server only."""

import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self, TypeAlias

import httpx2

from mcpwire._client.credentials import HttpxAuth, Renewals, challenge_in, getting_a_token
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.failures import FAILURES, Failure, HttpStatus, NotDelivered, explain, refusal
from mcpwire._client.pools import Pools
from mcpwire._client.urls import as_http, canonical, is_local, origin, shown
from mcpwire._protocol.codes import too_large
from mcpwire._session.settings import Limits
from mcpwire.errors import ConnectionClosedError

Send: TypeAlias = Callable[[httpx2.Request], Awaitable[httpx2.Response]]

JSON, EVENTS = "application/json", "text/event-stream"
_MOST_REDIRECTS = 10
_POOL = "mcpwire.pool"
# The system then gives up in 45 s on a host that has vanished, even if a call has no stream.
_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def http_settings(url: str, endpoint: Endpoint) -> dict[str, Any]:
    """Those of any httpx client that works for this endpoint."""
    is_hosted = endpoint.app is not None and origin(url) == origin(str(endpoint.address))
    return {
        "verify": endpoint.tls or httpx2.create_ssl_context(),
        # A proxy from the environment could not reach this machine's loopback.
        "trust_env": not is_local(url),
        "transport": endpoint.app.transport() if endpoint.app and is_hosted else None,
    }


class Http:
    def __init__(self, url: str, endpoint: Endpoint, send: Send | None = None) -> None:
        """`send` takes the place of HTTP for requests to `url`, as a WebSocket's opening does."""
        self._url, self._where = as_http(url), shown(url)
        self._origin = origin(url)
        self._endpoint = endpoint
        self._credentials = endpoint.credentials
        self._send_own = send
        # Loading certificates takes tens of milliseconds, and plain HTTP needs none.
        if not (url.startswith("https") or isinstance(self._credentials, HttpxAuth)):
            endpoint = replace(endpoint, tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
        self._pools = Pools(
            headers=dict(endpoint.headers),
            timeout=httpx2.Timeout(None, connect=10),
            **http_settings(url, endpoint),
        )

    @cached_property
    def _parsed_url(self) -> httpx2.URL:
        return httpx2.URL(self._url)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pools.aclose()

    @contextlib.asynccontextmanager
    async def request(
        self,
        method: str,
        headers: Mapping[str, str],
        body: bytes | None = None,
        url: str = "",
        *,
        renews: bool = True,
    ) -> AsyncIterator[httpx2.Response]:
        """Yields a response whose body is unread. A failure of the network is raised as ours."""
        # The second tells the official SDK's `Auth` classes which server the request is for.
        extensions = {"trace": _tune, "mcp.server_url": self._url}
        request = self._pools.first.build_request(
            method, url or self._parsed_url, content=body, headers=headers, extensions=extensions
        )
        try:
            async with self._pools.with_room() as pool:
                request.extensions[_POOL] = pool
                async with contextlib.aclosing(await self._follow(request, renews)) as response:
                    yield response
        except FAILURES:
            raise
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise NotDelivered(f"Cannot connect to {self._where}: {explain(error)}") from error
        except (httpx2.HTTPError, ssl.SSLError) as error:
            problem = f"Lost the connection to {self._where}: {explain(error)}"
            raise ConnectionClosedError(problem) from error

    async def probe(self) -> None:
        """Ends when the server answers anything at all, or is found to be gone."""
        with contextlib.suppress(*FAILURES):
            async with self.request("OPTIONS", {}, renews=False):
                pass

    async def refusal(self, response: httpx2.Response) -> Failure:
        body = await read_body(response, self._endpoint.limits.max_message_bytes)
        return refusal(self._where, response.status_code, body, response.headers)

    async def _follow(self, request: httpx2.Request, renews: bool) -> httpx2.Response:
        status = 307
        for _ in range(_MOST_REDIRECTS):
            # The headers may hold a secret, so no redirect or endpoint event may lead away.
            if origin(str(request.url)) != self._origin:
                problem = f"points to another origin, {shown(str(request.url))}"
                raise HttpStatus(f"{self._where} {problem}", status)
            response = await self._authorized(request, renews)
            if not response.has_redirect_location:
                return response
            await response.aclose()
            status, moved = response.status_code, request.url.join(response.headers["location"])
            if request.method != "GET" and status not in (307, 308):
                problem = f"redirects to {shown(str(moved))} with HTTP {status}"
                raise HttpStatus(f"{self._where} {problem}, which a POST cannot follow", status)
            request.url = moved
        raise HttpStatus(f"{self._where} redirects in a circle", status)

    async def _authorized(self, request: httpx2.Request, renews: bool) -> httpx2.Response:
        if isinstance(credentials := self._credentials, HttpxAuth):
            return await self._through_flow(credentials, request)
        renewals = Renewals(credentials)
        while True:
            if (token := await credentials.token()) is not None:
                request.headers["Authorization"] = f"Bearer {token}"
            response = await self._send(request)
            if response.status_code not in (401, 403) or not renews:
                return response
            # Read now, since a sign-in may outlast the connection.
            async with contextlib.aclosing(response):
                body = await read_body(response, self._endpoint.limits.max_message_bytes)
            response = _stand_in(response, body)
            header = response.headers.get("www-authenticate")
            try:
                if not await renewals.meet(token, challenge_in(response.status_code, header)):
                    return response
            except FAILURES as error:
                error.challenge = header
                raise

    async def _through_flow(self, auth: HttpxAuth, own: httpx2.Request) -> httpx2.Response:
        """httpx would drive it too, but could neither open a WebSocket nor spare a stream."""
        async with contextlib.aclosing(auth.flow(own)) as flow:
            with auth.working(), getting_a_token():
                request = await anext(flow)
            while True:
                if not isinstance(request, httpx2.Request):
                    fields = {"headers": request.headers.raw, "content": request.read()}
                    request = httpx2.Request(request.method, str(request.url), **fields)
                is_to_server = canonical(str(request.url)) == canonical(str(own.url))
                if is_to_server and request.method == own.method:
                    response = await self._send(request)
                    # A flow may ask to read the whole response, and a stream has no end.
                    seen = response if response.is_error else _stand_in(response, b"")
                else:
                    with auth.working(), getting_a_token():
                        request.extensions.setdefault("timeout", httpx2.Timeout(30).as_dict())
                        response = seen = await self._pools.first.send(request)
                try:
                    await seen.aread()
                    with auth.working(), getting_a_token():
                        request = await flow.asend(seen)
                except StopAsyncIteration:
                    return response
                except BaseException:
                    await response.aclose()
                    raise
                await response.aclose()

    def _send(self, request: httpx2.Request) -> Awaitable[httpx2.Response]:
        if self._send_own is not None:
            return self._send_own(request)
        pool: httpx2.AsyncClient = request.extensions.get(_POOL, self._pools.first)
        return pool.send(request, stream=True)


def _stand_in(response: httpx2.Response, body: bytes) -> httpx2.Response:
    """With a body that is read already, and so is not decoded again."""
    headers = [pair for pair in response.headers.raw if pair[0].lower() != b"content-encoding"]
    status = response.status_code
    return httpx2.Response(status, headers=headers, content=body, request=response.request)


async def _tune(event: str, info: dict[str, Any]) -> None:
    """httpx takes socket options only with a transport of one's own, which ignores proxies."""
    if event == "connection.connect_tcp.complete":
        connection = info["return_value"].get_extra_info("socket")
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _TCP_KEEPALIVE.items():
                if hasattr(socket, name):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def token_in(request: httpx2.Request) -> str | None:
    return request.headers.get("authorization", "").removeprefix("Bearer ") or None


def is_stream(response: httpx2.Response) -> bool:
    content_type: str = response.headers.get("content-type", "")
    return response.is_success and content_type.lower().startswith(EVENTS)


async def read_body(response: httpx2.Response, limit: int) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > limit:
            raise too_large(limit)
    return bytes(body)


async def read_events(
    response: httpx2.Response, limits: Limits, body: AsyncIterator[bytes] | None = None
) -> AsyncIterator[httpx2.ServerSentEvent]:
    """`body` gives the response's bytes, where something watches them on the way."""
    # The format is always UTF-8, and may begin with a byte order mark.
    headers = {"content-type": f"{EVENTS}; charset=utf-8-sig"}
    content = body or response.aiter_bytes()
    text = httpx2.Response(200, headers=headers, content=content, request=response.request)
    try:
        # The limit counts an event's id and field names too.
        async for event in httpx2.EventSource(text, limits.max_message_bytes + 1024):
            yield event
    except httpx2.SSEError:
        raise too_large(limits.max_message_bytes) from None
