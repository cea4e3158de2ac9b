"""What a browser loads from below the endpoint: the JavaScript client, and the console.

These files hold nothing of the server's, so they need no token.
"""

import functools
import zlib
from pathlib import Path
from urllib.parse import quote

from mcpwire._protocol.codes import Refusal
from mcpwire._session.settings import Settings
from mcpwire.transports import _http
from mcpwire.transports._http import HttpRequest, Response, guard

CONSOLE = "/console"
_CLIENT = {"/client.js": "client.js"}
# With a client at a path of its own, since an app may have taken the other.
_SCRIPTS = [f"{name}.js" for name in ("client", "console", "dom", "entries", "forms", "numbers")]
_CONSOLE = {f"{CONSOLE}/{name}": name for name in (*_SCRIPTS, "console.css")}
_CONSOLE[CONSOLE] = "console.html"
_TYPES = {".js": b"text/javascript", ".css": b"text/css", ".html": b"text/html"}
_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    # A page must not keep the client of the release before.
    (b"cache-control", b"no-cache"),
    (b"content-security-policy", _POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
]


def routes(path: str, settings: Settings) -> dict[str, str]:
    """Each exact path, and the `suffix` of the requests to it."""
    path = path.rstrip("/")
    if not settings.console:
        return {path + suffix: suffix for suffix in _CLIENT}
    return {path + suffix: suffix for suffix in (*_CLIENT, *_CONSOLE, CONSOLE + "/")}


@functools.cache
def _load(name: str) -> tuple[bytes, bytes, bytes]:
    """A file's bytes, its type and its ETag."""
    file = Path(__file__).with_name("static") / name
    data = file.read_bytes()
    return data, _TYPES[file.suffix] + b"; charset=utf-8", b'"%x"' % zlib.crc32(data)


class Files:
    """What a driver calls for these routes, in place of `Rules`."""

    def __init__(self, settings: Settings, path: str) -> None:
        self._settings = settings
        self._path = path.rstrip("/")

    async def answer(self, request: HttpRequest) -> Response:
        try:
            guard.check(request, self._settings)
        except Refusal as error:
            return _http.refusal(error)
        if (name := (_CLIENT | _CONSOLE).get(request.suffix)) is None:
            # Any other way in leads to the one path at which the page's relative URLs hold.
            console = request.location().root.rstrip("/") + self._path + CONSOLE
            return Response(307, headers=[(b"location", quote(console).encode())])
        data, kind, tag = _load(name)
        origin = request.headers.get(b"origin")
        sharing = guard.cors(origin) if origin else [(b"vary", b"Origin")]
        headers = [*_HEADERS, (b"etag", tag), *sharing]
        if tag in request.headers.get(b"if-none-match", b""):
            return Response(304, headers=headers)
        return Response(200, data, headers, content_type=(b"content-type", kind))
