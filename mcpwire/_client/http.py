"""The HTTP client under the Streamable HTTP and SSE links."""

import ssl
from collections.abc import AsyncIterator

import httpx2

from mcpwire._client.endpoint import Endpoint, is_local, shown
from mcpwire._protocol.codes import too_large
from mcpwire._session.settings import Limits
from mcpwire.errors import ConnectionClosedError

JSON, EVENTS = "application/json", "text/event-stream"


def http_client(url: str, endpoint: Endpoint) -> httpx2.AsyncClient:
    home = httpx2.URL(url)

    async def stay_home(request: httpx2.Request) -> None:
        # The headers may hold a secret, so neither a redirect nor an endpoint event may lead away.
        if (request.url.scheme, request.url.netloc) != (home.scheme, home.netloc):
            raise ConnectionClosedError(
                f"{shown(url)} points to another origin, {shown(str(request.url))}"
            )

    return httpx2.AsyncClient(
        headers=dict(endpoint.headers),
        timeout=httpx2.Timeout(None, connect=10),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=64),
        # Loading certificates takes tens of milliseconds, and plain HTTP needs none.
        verify=home.scheme == "https" or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        follow_redirects=True,
        event_hooks={"request": [stay_home]},
        trust_env=not is_local(url),
        transport=endpoint.app.transport() if endpoint.app else None,
    )


def is_stream(response: httpx2.Response) -> bool:
    content_type: str = response.headers.get("content-type", "")
    return response.is_success and content_type.lower().startswith(EVENTS)


async def read_body(response: httpx2.Response, limits: Limits) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > limits.max_message_bytes:
            raise too_large(limits.max_message_bytes)
    return bytes(body)


async def read_events(
    response: httpx2.Response, limits: Limits
) -> AsyncIterator[httpx2.ServerSentEvent]:
    try:
        # The limit counts an event's id and field names too.
        async for event in httpx2.EventSource(response, limits.max_message_bytes + 1024):
            yield event
    except httpx2.SSEError:
        raise too_large(limits.max_message_bytes) from None
