"""What is stored of a webhook subscription. A later release may add fields, never change one."""

import base64
import time
from collections.abc import Sequence
from typing import Any, Literal

from cryptography.fernet import InvalidToken
from pydantic import BaseModel, ValidationError

from mcpwire._log import logger
from mcpwire._protocol.events import iso_time
from mcpwire._protocol.framing import Object
from mcpwire._runtime.source import Caller
from mcpwire._server.sealing import cipher_for

# How long deliveries are also signed with a secret that was replaced.
_ROTATION_SECONDS = 300
_PURPOSE = "webhook secret"


def webhooks_table(event_name: str) -> str:
    return f"webhooks:{event_name}"


def progress_table(event_name: str) -> str:
    return f"progress:{event_name}"


class Webhook(BaseModel):
    """Written by whichever process takes the subscribe request."""

    version: Literal[1] = 1
    id: str
    name: str
    arguments: Object
    url: str
    # Of the caller, as their verifier gave them. A subject may be a database's number.
    subject: Any
    client_id: Any
    scopes: list[str] = []
    # The fields and values that the author confined it to.
    confined: Object = {}
    expires: float = 0
    # When its caller last asked for it. One that lacks this is older than any revocation.
    refreshed: float = 0
    # Random. A subscription that lapses and is made again has the same id, but not this.
    generation: str
    # The cursor from which it began, and the client's own if there was a gap between the two.
    start: str
    skipped_from: str | None = None
    # Sealed: the current key and, after a rotation, the one before.
    sealed_keys: str = ""
    rotated: float = 0

    @property
    def principal(self) -> str:
        return Caller(self.subject, self.client_id, signed_in=True).identity

    def keys(self, secrets: Sequence[str]) -> list[bytes]:
        """Empty if the server no longer has the secret that sealed them."""
        try:
            plain = cipher_for(_PURPOSE, secrets).decrypt(self.sealed_keys.encode())
        except InvalidToken:
            return []
        return [base64.b64decode(each) for each in plain.split()]

    def in_use(self, keys: list[bytes]) -> list[bytes]:
        return keys if time.time() < self.rotated + _ROTATION_SECONDS else keys[:1]

    def set_key(self, key: bytes, secrets: Sequence[str]) -> None:
        keys = self.keys(secrets)
        if keys[:1] != [key]:
            keys, self.rotated = [key, *keys[:1]], time.time()
        plain = b" ".join(map(base64.b64encode, self.in_use(keys)))
        self.sealed_keys = cipher_for(_PURPOSE, secrets).encrypt(plain).decode()


class Progress(BaseModel):
    """Written by the process that delivers."""

    version: Literal[1] = 1
    generation: str
    # The watermark: each event up to it was acknowledged or given up.
    cursor: str
    # The cursor before a gap that the endpoint did not take. Deliveries carry no later one until
    # a refresh has told the gap.
    untold_gap: str | None = None
    # The client's cursor in the last refresh that told a gap.
    skipped_from: str | None = None
    active: bool = True
    delivered_at: float | None = None
    error: str | None = None
    failed_since: float | None = None

    def status(self) -> Object:
        times = {"lastDeliveryAt": self.delivered_at, "failedSince": self.failed_since}
        known = {name: iso_time(moment) for name, moment in times.items() if moment}
        return {"active": self.active, "lastError": self.error, **known}


def read_webhook(stored: bytes | None) -> Webhook | None:
    webhook: Webhook | None = _read(Webhook, stored)
    return webhook


def progress_of(webhook: Webhook, stored: bytes | None) -> Progress:
    progress: Progress | None = _read(Progress, stored)
    if progress is None or progress.generation != webhook.generation:
        return Progress(
            generation=webhook.generation, cursor=webhook.start, skipped_from=webhook.skipped_from
        )
    return progress


def _read(model: type[BaseModel], stored: bytes | None) -> Any:
    try:
        return model.model_validate_json(stored) if stored else None
    except ValidationError:
        logger.warning("Left alone a stored %s that this release cannot read", model.__name__)
        return None
