"""The method that gives the console its numbers. It exists only while the console is on."""

from urllib.parse import urlsplit

from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import is_loopback
from mcpwire._runtime.runtime import Runtimes
from mcpwire._runtime.source import InsufficientScope, Source
from mcpwire._runtime.stats import snapshot
from mcpwire._server.handlers import Handlers
from mcpwire._server.request import Request

METHOD, SCOPE = "mcpwire/stats", "mcpwire:stats"
_FROM_PROXIES = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via")


async def stats(runtimes: Runtimes, handlers: Handlers, request: Request) -> Object:
    settings = runtimes.settings
    is_open = settings.verifier is None and settings.guard is None
    if not (request.has_scopes([SCOPE]) or (is_open and _is_direct(request.source))):
        raise InsufficientScope([SCOPE], settings)
    await handlers.placement.run_guards(request)
    numbers = snapshot(runtimes)
    # Less this one, or an idle server would always show a call.
    return numbers | {"calls_in_flight": max(0, numbers["calls_in_flight"] - 1)}


def _is_direct(source: Source) -> bool:
    """Whether it is from this machine. A proxy here connects from loopback too, for anyone."""
    scope, headers = source.scope or {}, source.headers
    if scope.get("http_version") == "1.0" or any(h.startswith(_FROM_PROXIES) for h in headers):
        return False
    try:
        host = urlsplit("//" + headers.get(b"host", b"").decode("latin-1"))
        port = host.port or (443 if scope.get("scheme") in ("https", "wss") else 80)
    except ValueError:
        return False
    client, server = scope.get("client") or ("", 0), scope.get("server") or ("", 0)
    return is_loopback(client[0]) and is_loopback(host.hostname or "") and port == server[1]
