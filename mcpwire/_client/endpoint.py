"""Where a server is, and what it takes to reach it. The client and the bridge both start here."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from mcpwire._session.settings import MIB, Limits

if TYPE_CHECKING:
    from mcpwire._runtime.runtime import Runtimes


@dataclass(frozen=True)
class Endpoint:
    # A URL, a command, or a server in this process.
    address: "str | Sequence[str | os.PathLike[str]] | Runtimes"
    transport: Literal["http", "sse"] | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | os.PathLike[str] | None = None
    limits: Limits = field(default_factory=lambda: client_limits(64 * MIB))


def client_limits(max_message_bytes: int) -> Limits:
    return Limits(max_message_bytes=max_message_bytes, max_depth=512)
