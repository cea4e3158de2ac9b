"""Where a server is, and what it takes to reach it. The client and the bridge both start here."""

import os
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from mcpwire._client.credentials import Credentials
from mcpwire._session.settings import MIB, Limits
from mcpwire.auth import AccessToken

if TYPE_CHECKING:
    from mcpwire._client.asgi import HostedApp
    from mcpwire._runtime.runtime import Runtimes

RETRY_SECONDS = 10.0


@dataclass(frozen=True)
class Endpoint:
    # A URL, a command, or a server in this process.
    address: "str | Sequence[str | os.PathLike[str]] | Runtimes"
    transport: Literal["http", "sse"] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | os.PathLike[str] | None = None
    limits: Limits = field(default_factory=lambda: client_limits(64 * MIB))
    # Who calls a server in this process.
    access_token: AccessToken | None = None
    # What answers for the URL, in place of the network.
    app: "HostedApp | None" = None
    credentials: Credentials = field(default_factory=Credentials)
    # None trusts what the system does.
    tls: ssl.SSLContext | None = None
    inherit_env: bool = True
    # How long something that did not get through is tried again.
    retry_seconds: float = RETRY_SECONDS


def client_limits(max_message_bytes: int) -> Limits:
    return Limits(max_message_bytes=max_message_bytes, max_depth=512)


def tls_context(verify: bool | str | os.PathLike[str] | ssl.SSLContext) -> ssl.SSLContext | None:
    if isinstance(verify, ssl.SSLContext):
        return verify
    if verify is True:
        return None
    if verify is False:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        return context
    try:
        # An empty name, as from an unset variable, would fall back to the system's.
        return ssl.create_default_context(cafile=os.path.abspath(verify))
    except OSError as error:
        raise ValueError(f"verify must name a file of certificates; {verify}: {error}") from None
