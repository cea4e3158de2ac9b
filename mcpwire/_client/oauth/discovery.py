"""Finds the authorization server of an MCP server, and checks what the two say of themselves."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import httpx2

from mcpwire._client.credentials import Challenge, OAuthFlowError
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.failures import NotDelivered, explain
from mcpwire._client.http import JSON, http_settings, read_body
from mcpwire._client.oauth.storage import Saved
from mcpwire._client.urls import canonical, covers, is_local, origin, shown
from mcpwire._protocol import framing
from mcpwire._protocol.codes import quoted
from mcpwire._protocol.framing import Object
from mcpwire._session.settings import MIB
from mcpwire.errors import MCPError

ANSWER_SECONDS = 30
_RESOURCE = "/.well-known/oauth-protected-resource"
_OAUTH, _OPENID = "/.well-known/oauth-authorization-server", "/.well-known/openid-configuration"


class Authority(NamedTuple):
    """Who issues tokens for a server."""

    # The name under which to ask for them.
    resource: str
    # The scopes that the MCP server offers.
    scopes: list[str]
    metadata: Object
    # Of the MCP server's own metadata, if a challenge gave it.
    metadata_url: str | None = None

    @property
    def issuer(self) -> str:
        return str(self.metadata["issuer"])

    def gave(self, saved: Saved) -> bool:
        return (saved.issuer, saved.resource) == (self.issuer, self.resource)

    def lists(self, name: str) -> list[str]:
        return _texts(self.metadata.get(name))


def _texts(given: Any) -> list[str]:
    return [each for each in given if type(each) is str] if type(given) is list else []


def checked_url(url: object, what: str, server: str) -> str:
    """A stranger's server must not aim the client, or its browser, at this machine or at a file."""
    with contextlib.suppress(ValueError, httpx2.InvalidURL):
        if isinstance(url, str) and url.isprintable() and httpx2.URL(url).host:
            scheme = urlsplit(url).scheme
            if is_local(url) and not is_local(server):
                raise _failure(server, f"{what} is on this machine, {quoted(url)}, and it is not")
            if scheme == "https" or (scheme == "http" and is_local(url)):
                return url
    raise _failure(server, f"{what} must be an https URL, not {quoted(url)}")


@contextlib.contextmanager
def reaching(url: str) -> Iterator[None]:
    """An outage of the authorization server may pass, so it is no OAuthFlowError."""
    try:
        yield
    except httpx2.HTTPStatusError as error:
        problem = f"{shown(url)} answered HTTP {error.response.status_code}"
        raise (NotDelivered if is_outage(error.response) else OAuthFlowError)(problem) from None
    except httpx2.InvalidURL:
        raise OAuthFlowError(f"{quoted(url)} is not a URL") from None
    except (httpx2.HTTPError, TimeoutError) as error:
        raise NotDelivered(f"Cannot reach {shown(url)}: {explain(error)}") from error


def is_outage(response: httpx2.Response) -> bool:
    return response.is_server_error or response.status_code in (408, 429)


async def fetch(
    url: str, what: str, endpoint: Endpoint, body: Object | None = None
) -> tuple[httpx2.Response, Object]:
    """A GET, or with a body a POST. The object is empty if the response holds none."""
    server = str(endpoint.address)

    async def check(request: httpx2.Request) -> None:
        if origin(str(request.url)) != origin(server):
            checked_url(str(request.url), what, server)

    if not covers(origin(server), url):
        checked_url(url, what, server)
    # None of the endpoint's headers go along, since they are the MCP server's to see.
    client = httpx2.AsyncClient(
        headers={"Accept": JSON},
        timeout=None,
        follow_redirects=body is None,
        event_hooks={"request": [check]},
        **http_settings(url, endpoint),
    )
    method = "GET" if body is None else "POST"
    with reaching(url):
        async with (
            asyncio.timeout(ANSWER_SECONDS),
            client,
            client.stream(method, url, json=body) as response,
        ):
            try:
                document = framing.decode(await read_body(response, MIB))
            except MCPError:
                document = None
    return response, document if type(document) is dict else {}


async def _first_found(urls: Sequence[str], key: str, what: str, endpoint: Endpoint) -> Object:
    """The first document that has this key. Sites answer unknown paths in all kinds of ways."""
    down = None
    for url in dict.fromkeys(urls):
        response, document = await fetch(url, what, endpoint)
        if response.is_success and key in document:
            return document
        if is_outage(response):
            down = NotDelivered(f"{shown(url)} answered HTTP {response.status_code}")
    if down is not None:
        raise down
    return {}


async def discover(endpoint: Endpoint, challenge: Challenge, wanted: str | None) -> Authority:
    """`wanted` is the only issuer that will do, if there is one."""
    server = str(endpoint.address)
    site, path = origin(server), urlsplit(server).path.rstrip("/")
    urls = [site + _RESOURCE + path, site + _RESOURCE]
    urls = [challenge.metadata_url] if challenge.metadata_url else urls
    described = await _first_found(urls, "resource", "its metadata", endpoint)
    if not described:
        return Authority(canonical(server), [], await _own_metadata(endpoint, wanted))
    resource, issuers = str(described["resource"]), _texts(described.get("authorization_servers"))
    if not covers(resource, server):
        # The token would be good at that other server, and this one would have it.
        raise _failure(server, f"its metadata is for another server, {quoted(resource)}")
    if not issuers:
        raise _failure(server, "it names no authorization server, so it needs a token given to it")
    if wanted is not None and wanted.rstrip("/") not in (each.rstrip("/") for each in issuers):
        problem = f"the client is registered with {wanted}, and it takes tokens from"
        raise _failure(server, f"{problem} {quoted(issuers)}")
    issuer = checked_url(wanted or issuers[0], "its authorization server", server)
    metadata = await _metadata_of(issuer, endpoint)
    if not metadata:
        raise _failure(server, f"its authorization server, {issuer}, publishes no metadata")
    if metadata["issuer"] != issuer:
        problem = f"it names the issuer {quoted(issuer)}, whose metadata says"
        raise _failure(server, f"{problem} {quoted(metadata['issuer'])}")
    scopes = _texts(described.get("scopes_supported"))
    return Authority(resource, scopes, metadata, challenge.metadata_url)


async def _metadata_of(issuer: str, endpoint: Endpoint) -> Object:
    site, path = origin(issuer), urlsplit(issuer).path.rstrip("/")
    urls = [site + _OAUTH + path, site + _OPENID + path, site + path + _OPENID]
    return await _first_found(urls, "issuer", "its authorization server", endpoint)


async def _own_metadata(endpoint: Endpoint, wanted: str | None) -> Object:
    """Under 2025-03-26 a server had no metadata, and its site was the authorization server."""
    server = str(endpoint.address)
    metadata = await _metadata_of(origin(server), endpoint)
    if not metadata:
        raise _failure(server, "it publishes no OAuth metadata, so it needs a token given to it")
    issuer = str(metadata["issuer"])
    if not covers(origin(server), issuer) or wanted not in (None, issuer):
        raise _failure(server, f"its metadata names another issuer, {quoted(issuer)}")
    return metadata


def _failure(server: str, problem: str) -> OAuthFlowError:
    return OAuthFlowError(f"Cannot sign in to {shown(server)}: {problem}")
