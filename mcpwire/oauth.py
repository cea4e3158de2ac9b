"""Signing in by OAuth, for `Client(url, auth=...)`."""

import os
from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

from authlib.oauth2.auth import ClientAuth

from mcpwire._client.credentials import OAuthFlowError
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.oauth import grants
from mcpwire._client.oauth.browser import Browser, show
from mcpwire._client.oauth.flows import MachinesFlow, PersonsFlow
from mcpwire._client.oauth.registration import Identity
from mcpwire._client.oauth.storage import Folder, Storage
from mcpwire._client.options import Provider

__all__ = ["ClientCredentialsOAuthProvider", "OAuthClientProvider", "OAuthFlowError"]


class OAuthClientProvider(Provider):
    """Signs a person in through their browser when a server asks, and refreshes the token.

    One provider stands for one person. It may serve many clients, and keeps each server's tokens
    apart.
    """

    def __init__(
        self,
        *,
        scope: str | Sequence[str] | None = None,
        storage: str | os.PathLike[str] | MutableMapping[str, str] | None = None,
        client_id: str | None = None,
        client_secret: str | None = None,
        issuer: str | None = None,
        client_metadata_url: str | None = None,
        client_name: str = "mcpwire",
        redirect_uri: str | None = None,
        redirect_handler: Callable[[str], object] | None = None,
        callback_handler: Callable[[], Awaitable[str]] | None = None,
        assume_pkce: bool = False,
    ) -> None:
        super().__init__()
        self._scopes = _scopes(scope)
        if isinstance(storage, str | os.PathLike):
            self._storage: Storage = Folder(Path(storage).expanduser().absolute())
        else:
            self._storage = Storage({} if storage is None else storage)
        self._identity = Identity(
            client_id or None, client_secret or None, issuer, client_metadata_url, client_name
        )
        listens = callback_handler is None
        self._browser = Browser(redirect_uri, redirect_handler or show, callback_handler, listens)
        self._assumes_pkce = assume_pkce

    def _new_credentials(self, endpoint: Endpoint) -> PersonsFlow:
        flow = PersonsFlow(endpoint, self._storage, self._identity, self._scopes)
        flow.browser, flow.assumes_pkce = self._browser, self._assumes_pkce
        return flow


class ClientCredentialsOAuthProvider(Provider):
    """Signs the program itself in, with a secret or with a JWT that it signs.

    `private_key` is PEM text, or a JWK as a dict.
    """

    def __init__(
        self,
        client_id: str,
        client_secret: str | None = None,
        *,
        private_key: str | bytes | Mapping[str, Any] | None = None,
        algorithm: str = "RS256",
        scope: str | Sequence[str] | None = None,
        issuer: str | None = None,
    ) -> None:
        super().__init__()
        if not client_id or bool(client_secret) == bool(private_key):
            raise ValueError("Give a client_id, and either a client_secret or a private_key")
        self._signing = None
        if private_key:
            key = dict(private_key) if isinstance(private_key, Mapping) else private_key
            try:
                grants.signer("", algorithm).sign(ClientAuth(client_id, key), "")
            except Exception as error:
                problem = f"private_key is not a private key for the algorithm {algorithm}"
                raise ValueError(f"{problem} ({type(error).__name__})") from None
            self._signing = key, algorithm
        self._scopes = _scopes(scope)
        self._identity = Identity(client_id, client_secret, issuer)

    def _new_credentials(self, endpoint: Endpoint) -> MachinesFlow:
        flow = MachinesFlow(endpoint, Storage({}), self._identity, self._scopes)
        flow.signing = self._signing
        return flow


def _scopes(given: str | Sequence[str] | None) -> list[str] | None:
    return None if given is None else (given if isinstance(given, str) else " ".join(given)).split()
