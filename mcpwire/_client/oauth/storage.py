"""Keeps sign-ins: in a mapping, or in a folder that only the user can read."""

import asyncio
import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, MutableMapping
from pathlib import Path
from typing import Literal
from weakref import WeakValueDictionary

import click
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mcpwire._client.credentials import OAuthFlowError
from mcpwire._client.failures import NotDelivered
from mcpwire._client.urls import covers, server_of
from mcpwire._log import logger

# Longer than a request to the token endpoint may take.
_LOCK_SECONDS = 45
_MOST_AHEAD_SECONDS = 60


class _Stored(BaseModel):
    # What a later release adds survives a refresh by this one.
    model_config = ConfigDict(extra="allow", defer_build=True)


class Registration(_Stored):
    """The client, as one authorization server knows it."""

    kind: Literal["given", "document", "dynamic"]
    client_id: str
    client_secret: str | None = Field(default=None, repr=False)
    auth_method: str = "none"
    # What it is good for. With no `scopes`, it may ask for any.
    redirect_uri: str | None = None
    scopes: list[str] | None = None
    expires_at: float | None = None


class Saved(_Stored):
    """One sign-in. Version 1 of the format."""

    version: Literal[1] = 1
    resource: str
    # Where the server has its metadata, which a refusal on a socket does not say.
    metadata_url: str | None = None
    issuer: str
    token_endpoint: str
    revocation_endpoint: str | None = None
    client: Registration
    # Those that were asked for, which a step-up adds to.
    scopes: list[str] = []
    access_token: str | None = Field(default=None, repr=False)
    refresh_token: str | None = Field(default=None, repr=False)
    issued_at: float = 0
    expires_at: float | None = None

    def ends_within(self, seconds: float) -> bool:
        return self.expires_at is not None and self.expires_at - time.time() <= seconds

    @property
    def is_due(self) -> bool:
        """In the last quarter of its life, and the last minute."""
        life = (self.expires_at or 0) - self.issued_at
        return self.ends_within(min(life / 4, _MOST_AHEAD_SECONDS))


class Storage:
    def __init__(self, texts: MutableMapping[str, str]) -> None:
        self._texts = texts
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    def _read(self, key: str) -> str | bytes | None:
        return self._texts.get(key)

    def _write(self, key: str, text: str | None) -> None:
        if text is None:
            self._texts.pop(key, None)
        else:
            self._texts[key] = text

    def place_of(self, url: str) -> str:
        return f"the saved sign-in to {server_of(url)}"

    def has(self, url: str) -> bool:
        return self._read(server_of(url)) is not None

    def load(self, url: str) -> Saved | None:
        if (text := self._read(server_of(url))) is None:
            return None
        try:
            saved = Saved.model_validate_json(text)
        except ValidationError as error:
            if any(each["loc"] == ("version",) for each in error.errors()):
                problem = f"A later release of mcpwire wrote {self.place_of(url)}"
                raise OAuthFlowError(f"{problem}; upgrade, or sign out first") from None
            logger.warning("Ignored %s, which is damaged", self.place_of(url))
            return None
        return saved if covers(saved.resource, url) else None

    def save(self, url: str, saved: Saved | None) -> None:
        self._write(server_of(url), saved.model_dump_json(indent=2) if saved else None)

    def lock(self, url: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Held from loading to saving. A refresh token that is used twice may be revoked."""
        return self._locks.setdefault(server_of(url), asyncio.Lock())


class Folder(Storage):
    """A file for each server, which any number of processes may share."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def _file(self, key: str) -> Path:
        return self._path / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"

    def place_of(self, url: str) -> str:
        return str(self._file(server_of(url)))

    def _read(self, key: str) -> bytes | None:
        try:
            return self._file(key).read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            # The server may need no sign-in at all.
            logger.warning("Cannot read %s: %s", self._file(key), error.strerror)
            return None

    def _write(self, key: str, text: str | None) -> None:
        with self._writing():
            if text is None:
                self._file(key).unlink(missing_ok=True)
                return
            # Only its owner can open such a file, and a reader sees all of it or none.
            handle, draft = tempfile.mkstemp(dir=self._path, suffix=".tmp")
            try:
                with open(handle, "w", encoding="utf-8") as file:
                    file.write(text + "\n")
                    file.flush()
                    os.fsync(handle)
                os.replace(draft, self._file(key))
            finally:
                Path(draft).unlink(missing_ok=True)

    @contextlib.asynccontextmanager
    async def lock(self, url: str) -> AsyncIterator[None]:
        import filelock

        path = self._file(server_of(url)).with_suffix(".lock")
        lock = filelock.AsyncFileLock(path, _LOCK_SECONDS, mode=0o600, run_in_executor=False)
        with self._writing():
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                await lock.acquire()
            except filelock.Timeout:
                raise NotDelivered(f"Another process holds {path}") from None
        try:
            yield
        finally:
            await lock.release()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except NotDelivered:
            raise
        except OSError as error:
            problem = f"Cannot save a sign-in in {self._path}: {error.strerror}"
            raise OAuthFlowError(problem) from None


def users_own() -> Folder:
    """Where `mcpwire login` saves."""
    given = os.environ.get("MCPWIRE_SIGN_INS", "").strip()
    return Folder(Path(given or Path(click.get_app_dir("mcpwire"), "sign-ins")).expanduser())
