"""Reads the options with which a `Client` says who it is."""

import dataclasses
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypeAlias
from urllib.parse import urlsplit

from mcpwire._client.credentials import Credentials, FixedToken, HttpxAuth, TokenFunction
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.urls import canonical
from mcpwire.auth import AccessToken


class Provider:
    """Has credentials for each server, which all of its clients share."""

    def __init__(self) -> None:
        self._by_server: dict[str, Credentials] = {}

    def _new_credentials(self, endpoint: Endpoint) -> Credentials:
        raise NotImplementedError

    def _credentials_for(self, endpoint: Endpoint) -> Credentials:
        url = str(endpoint.address)
        if (server := f"{canonical(url)}?{urlsplit(url).query}") not in self._by_server:
            self._by_server[server] = self._new_credentials(endpoint)
        return self._by_server[server]


class _HasFlow(Protocol):
    def async_auth_flow(self, request: Any) -> Any: ...


Auth: TypeAlias = str | Callable[[], Awaitable[str] | str] | Provider | _HasFlow


# As `auth`: the sign-in that `mcpwire login` has saved, if the endpoint has no other credentials.
SAVED: Any = object()


def with_auth(endpoint: Endpoint, auth: Auth | None) -> Endpoint:
    if auth is None:
        return endpoint
    if auth is SAVED:
        return _with_saved_sign_in(endpoint)
    address = endpoint.address
    credentials: Credentials
    if isinstance(address, list | tuple):
        raise ValueError("auth= is for a URL. A command takes its credentials from env=")
    if has_credentials(endpoint):
        others = "an Authorization header, access_token= or a password in the URL"
        raise ValueError(f"auth= does not go with {others}")
    if isinstance(auth, str):
        credentials = FixedToken(auth)
    elif isinstance(auth, Provider) or hasattr(auth, "async_auth_flow"):
        if not isinstance(address, str):
            raise ValueError("This auth= needs HTTP. To test a Server with it, give server.asgi()")
        if isinstance(auth, Provider):
            credentials = auth._credentials_for(endpoint)  # noqa: SLF001
        else:
            credentials = HttpxAuth(auth)
    elif callable(auth):
        credentials = TokenFunction(auth)
    else:
        kinds = "a token, an async function that returns one, an httpx Auth or an OAuth provider"
        raise TypeError(f"auth takes {kinds}, not {type(auth).__name__}")
    return dataclasses.replace(endpoint, credentials=credentials)


def has_credentials(endpoint: Endpoint) -> bool:
    in_url = isinstance(endpoint.address, str) and urlsplit(endpoint.address).username
    return bool(in_url or _has_authorization(endpoint.headers) or endpoint.access_token)


def _has_authorization(headers: Mapping[str, str]) -> bool:
    return "authorization" in map(str.lower, headers)


def _with_saved_sign_in(endpoint: Endpoint) -> Endpoint:
    if not isinstance(endpoint.address, str) or has_credentials(endpoint):
        return endpoint
    from mcpwire._client.oauth.sign_in import SignIn
    from mcpwire._client.oauth.storage import users_own

    return dataclasses.replace(endpoint, credentials=SignIn(endpoint, users_own()))


def with_bearer(
    headers: Mapping[str, str], token: AccessToken | None, *, in_memory: bool
) -> Mapping[str, str]:
    if token is None:
        return headers
    if not isinstance(token, AccessToken):
        advice = 'for the text of one, write auth="..." or headers={"Authorization": "Bearer ..."}'
        raise TypeError(f"access_token takes a mcpwire.auth.AccessToken; {advice}")
    if not (token.token or in_memory):
        raise ValueError(
            "Only a Server takes a caller on trust. Anything else checks what is sent, so give "
            "headers=, or an AccessToken that has its token="
        )
    if _has_authorization(headers) or not token.token:
        return headers
    return {**headers, "Authorization": f"Bearer {token.token}"}
