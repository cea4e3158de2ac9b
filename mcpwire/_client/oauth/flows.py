"""Makes a sign-in when a server asks for one: for a person, or for the program itself."""

import contextlib
import functools
import secrets
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from mcpwire._client.credentials import Challenge, OAuthFlowError, Shared
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.oauth import grants, registration
from mcpwire._client.oauth.browser import Browser
from mcpwire._client.oauth.discovery import Authority, checked_url, discover
from mcpwire._client.oauth.registration import Identity
from mcpwire._client.oauth.sign_in import SignIn
from mcpwire._client.oauth.storage import Registration, Saved, Storage
from mcpwire._protocol.codes import quoted

CLIENT_CREDENTIALS = "io.modelcontextprotocol/oauth-client-credentials"


class Flow(SignIn):
    def __init__(
        self, endpoint: Endpoint, storage: Storage, identity: Identity, scopes: Sequence[str] | None
    ) -> None:
        """`scopes` take the place of those that the server offers at first."""
        super().__init__(endpoint, storage)
        self.identity = identity
        self._first_scopes = scopes
        # If these were not granted, asking again would only loop.
        self._asked: set[str] = set()
        # A person may still be in the browser when the call that sent them there has timed out.
        self._renewing = Shared[bool](ends_unheard=False)

    def load(self) -> Saved | None:
        saved = super().load()
        return saved if saved is not None and self.identity.owns(saved) else None

    async def renew(self, refused: str | None, challenge: Challenge) -> bool:
        with self.working():
            while not self.meets(refused, challenge):
                is_own = self._renewing.running is None
                renewed = await self._renewing.run(
                    functools.partial(self._renew, refused, challenge)
                )
                # Another call's step-up may have been for other scopes.
                if is_own or not challenge.steps_up:
                    return renewed
            return True

    async def release(self) -> None:
        self._renewing.end_if_unheard()
        await super().release()

    async def _renew(self, refused: str | None, challenge: Challenge) -> bool:
        await self.settle()
        self.saved = saved = self.load()
        if self.meets(refused, challenge):
            return True
        if challenge.steps_up and self._asked and self._asked.issuperset(challenge.scopes):
            return False
        if saved is not None and challenge.metadata_url is None:
            challenge = challenge._replace(metadata_url=saved.metadata_url)
        # Before any refresh, since the server may have moved to another issuer.
        authority = await discover(self.endpoint, challenge, self.identity.bound_issuer(saved))
        if saved is None or not authority.gave(saved):
            saved = None
        elif not challenge.steps_up:
            await self.refresh(refused)
            if self.meets(refused, challenge):
                return True
            saved = self.saved
        await self.sign_in(authority, challenge, saved)
        return True

    async def sign_in(
        self, authority: Authority, challenge: Challenge, earlier: Saved | None
    ) -> None:
        offered = challenge.scopes or authority.scopes
        if self._first_scopes is not None:
            offered = [*self._first_scopes, *(challenge.scopes if challenge.steps_up else ())]
        scopes = [*dict.fromkeys([*(earlier.scopes if earlier else ()), *offered])]
        self.identity.bind(authority.issuer)
        await self.keep(await self.obtain(authority, scopes, earlier))
        self._asked = set(scopes)

    async def obtain(self, authority: Authority, scopes: list[str], earlier: Saved | None) -> Saved:
        raise NotImplementedError

    def url_of(self, authority: Authority, name: str) -> str:
        return checked_url(authority.metadata.get(name), f"the issuer's {name}", self.url)

    def draft(self, authority: Authority, client: Registration, scopes: list[str]) -> Saved:
        revocation = None
        with contextlib.suppress(OAuthFlowError):
            revocation = self.url_of(authority, "revocation_endpoint")
        return Saved(
            resource=authority.resource,
            metadata_url=authority.metadata_url,
            issuer=authority.issuer,
            token_endpoint=self.url_of(authority, "token_endpoint"),
            revocation_endpoint=revocation,
            client=client,
            scopes=scopes,
        )

    def proof(self, saved: Saved) -> tuple[object, object] | None:
        # It may have been rotated since the sign-in was saved.
        secret = self.identity.client_secret
        return (secret, saved.client.auth_method) if secret else None


class PersonsFlow(Flow):
    """The authorization code grant, with PKCE."""

    browser: Browser
    assumes_pkce = False

    async def obtain(self, authority: Authority, scopes: list[str], earlier: Saved | None) -> Saved:
        methods = authority.lists("code_challenge_methods_supported")
        if "S256" not in methods and (methods or not self.assumes_pkce):
            advice = "" if methods else ". If you know that it has, set assume_pkce (--assume-pkce)"
            raise OAuthFlowError(
                f"{authority.issuer} does not say that it has PKCE by S256{advice}"
            )
        if "offline_access" in authority.lists("scopes_supported"):
            scopes = [*dict.fromkeys([*scopes, "offline_access"])]
        page = self.url_of(authority, "authorization_endpoint")
        known = earlier.client if earlier else None
        async with self.browser.awaiting(known) as visit:
            client = await registration.register(
                self.identity, authority, known, visit.redirect_uri, scopes, self.endpoint
            )
            client.redirect_uri = self.browser.redirect_uri or client.redirect_uri
            draft, verifier = self.draft(authority, client, scopes), secrets.token_urlsafe(48)
            url = grants.authorization_url(page, draft, visit.redirect_uri, visit.state, verifier)
            try:
                code = _code_in(await visit.go_to(url), visit.state, authority)
            except BaseException as error:
                if client is known and not isinstance(error, grants.Refused):
                    await self._distrust_registration()
                raise
        grant = {"code": code, "code_verifier": verifier, "redirect_uri": visit.redirect_uri}
        return await grants.with_tokens(draft, self.endpoint, grant)

    async def _distrust_registration(self) -> None:
        """An issuer that has forgotten it tells only the browser. The next try registers anew."""
        async with self.storage.lock(self.url):
            if (saved := self.load()) is not None:
                saved.client.redirect_uri = None
                self.storage.save(self.url, saved)


def _code_in(url: str, state: str, authority: Authority) -> str:
    said, issuer = dict(parse_qsl(urlsplit(url).query, keep_blank_values=True)), authority.issuer
    if said.get("state") != state:
        raise OAuthFlowError("The browser's answer is not for this sign-in: its state differs")
    # Before anything else in it is believed, even an error.
    promised = authority.metadata.get("authorization_response_iss_parameter_supported") is True
    if said.get("iss", None if promised else issuer) != issuer:
        sender = quoted(said["iss"]) if "iss" in said else "no issuer"
        raise OAuthFlowError(f"The browser's answer must come from {issuer}, and names {sender}")
    if "error" in said or not said.get("code"):
        raise grants.Refused(issuer, "the sign-in", said)
    return said["code"]


class MachinesFlow(Flow):
    """The client credentials grant, with a secret or a signed JWT."""

    extensions = {CLIENT_CREDENTIALS: {}}  # noqa: RUF012
    # The key and its algorithm.
    signing: tuple[Any, str] | None = None

    async def obtain(self, authority: Authority, scopes: list[str], earlier: Saved | None) -> Saved:
        client = registration.given(self.identity, authority)
        return await self.refreshed(self.draft(authority, client, scopes))

    def can_refresh(self, saved: Saved) -> bool:
        return True

    async def refreshed(self, saved: Saved) -> Saved:
        proof = None
        if self.signing is not None:
            key, algorithm = self.signing
            proof = key, grants.signer(saved.issuer, algorithm)
        grant = {"grant_type": "client_credentials", "scope": " ".join(saved.scopes) or None}
        return await grants.with_tokens(saved, self.endpoint, grant, proof)
