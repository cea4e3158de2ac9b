"""Keeps the tokens of one server fresh, together with any other process that has them."""

import asyncio
import contextlib
import functools
import time

from mcpwire._client.credentials import Challenge, Credentials, OAuthFlowError, Shared
from mcpwire._client.endpoint import Endpoint
from mcpwire._client.oauth.storage import Saved, Storage
from mcpwire._client.urls import shown
from mcpwire._log import logger

# Between tries at an early refresh, while the old token still works.
_RETRY_SECONDS = 5
# The refusals after which a refresh token is worth nothing.
_FINAL = ("invalid_grant", "invalid_client", "unauthorized_client")


class SignIn(Credentials):
    """Uses and refreshes a saved sign-in. Its subclasses can also make one."""

    def __init__(self, endpoint: Endpoint, storage: Storage) -> None:
        self.endpoint = endpoint
        self.url = str(endpoint.address)
        self.storage = storage
        self.saved: Saved | None = None
        self._is_loaded = self._is_unsaved = False
        # If it were cut short, the server might have replaced a refresh token that nobody saved.
        self._refreshing = Shared[None](ends_unheard=False)
        self._next_early_try = 0.0

    def load(self) -> Saved | None:
        # What is stored then has a refresh token that is spent.
        return self.saved if self._is_unsaved else self.storage.load(self.url)

    @property
    def current(self) -> str | None:
        return self.saved.access_token if self.saved else None

    async def token(self) -> str | None:
        if not self._is_loaded:
            self.saved, self._is_loaded = self.load(), True
        if (saved := self.saved) is not None and saved.is_due and self.can_refresh(saved):
            if saved.ends_within(0):
                await self.refresh(saved.access_token)
            elif time.monotonic() > self._next_early_try:
                self._next_early_try = time.monotonic() + _RETRY_SECONDS
                self._refreshing.start(functools.partial(self._refresh, saved.access_token))
        return self.current

    async def token_for(self, seconds: float) -> str | None:
        """One that lasts so long, if a refresh can bring that about."""
        await self.token()
        await self.settle()
        if self.saved is not None and self.saved.ends_within(seconds):
            await self.refresh(self.current)
        return self.current

    async def renew(self, refused: str | None, challenge: Challenge) -> bool:
        if challenge.steps_up:
            # `mcpwire login` may have added the scopes meanwhile.
            self.saved = self.load()
        else:
            await self.refresh(refused)
        return self.meets(refused, challenge)

    def meets(self, refused: str | None, challenge: Challenge) -> bool:
        if self.saved is None or self.current in (None, refused):
            return False
        return not challenge.steps_up or set(challenge.scopes) <= set(self.saved.scopes)

    def can_refresh(self, saved: Saved) -> bool:
        return saved.refresh_token is not None

    async def refresh(self, stale: str | None) -> None:
        with self.working():
            await self._refreshing.run(functools.partial(self._refresh, stale))

    async def _refresh(self, stale: str | None) -> None:
        self.saved = self.load()
        if not self._needs_refresh(stale):
            return
        async with self.storage.lock(self.url):
            # Another process may have refreshed it, or signed out, while this one waited.
            self.saved = self.load()
            if self.saved is not None and self._needs_refresh(stale):
                self.saved = await self.refreshed(self.saved)
                self._save()
        if self.current != stale:
            self._next_early_try = 0

    def _save(self) -> None:
        try:
            self.storage.save(self.url, self.saved)
        except Exception as error:
            logger.warning("The new tokens for %s are not saved yet: %r", shown(self.url), error)
            self._is_unsaved = True
        else:
            self._is_unsaved = False

    def _needs_refresh(self, stale: str | None) -> bool:
        if (saved := self.saved) is None or not self.can_refresh(saved):
            return False
        return saved.access_token == stale or saved.ends_within(0)

    async def refreshed(self, saved: Saved) -> Saved | None:
        from mcpwire._client.oauth import grants

        grant = {"grant_type": "refresh_token", "refresh_token": saved.refresh_token}
        try:
            return await grants.with_tokens(saved, self.endpoint, grant, self.proof(saved))
        except OAuthFlowError as refusal:
            logger.warning("Cannot refresh the sign-in to %s: %s", saved.resource, refusal)
            reason = refusal.reason if isinstance(refusal, grants.Refused) else None
        if reason == "invalid_client" and saved.client.kind == "dynamic":
            return None
        return saved.model_copy(update={"refresh_token": None}) if reason in _FINAL else saved

    def proof(self, saved: Saved) -> tuple[object, object] | None:
        """The client's secret and how to send it, if not as saved."""
        return None

    async def keep(self, saved: Saved) -> None:
        await self.settle()
        async with self.storage.lock(self.url):
            self.storage.save(self.url, saved)
        self.saved, self._is_loaded, self._is_unsaved = saved, True, False

    async def settle(self) -> None:
        if (refresh := self._refreshing.running) is not None:
            await asyncio.wait([refresh])

    async def release(self) -> None:
        await self.settle()
        if self._is_unsaved:
            self._save()

    async def sign_out(self) -> str | None:
        """Forgets the tokens and revokes them. Returns why they could not be revoked, if so."""
        from mcpwire._client.oauth import grants

        async with self.storage.lock(self.url):
            saved = None
            with contextlib.suppress(OSError):
                saved = self.load()
            self.storage.save(self.url, None)
        if saved is None or saved.revocation_endpoint is None:
            return "the authorization server offers no way to" if saved else None
        try:
            await grants.revoke(saved, saved.revocation_endpoint, self.endpoint)
        except OSError as error:
            return str(error)
        return None
