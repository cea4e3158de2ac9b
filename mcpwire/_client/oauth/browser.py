"""Sends a person to the issuer's page, and takes the answer that their browser brings back."""

import asyncio
import contextlib
import inspect
import os
import secrets
import sys
import threading
import webbrowser
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import parse_qs, urlsplit

from mcpwire._client.credentials import SIGN_IN_SECONDS, OAuthFlowError, getting_a_token
from mcpwire._client.oauth.storage import Registration
from mcpwire._client.urls import is_local

_HOST, _PATH = "127.0.0.1", "/callback"
# The page repeats nothing of the request.
_PAGE = (
    b"HTTP/1.1 %b\r\nContent-Type: text/plain; charset=utf-8\r\nCache-Control: no-store\r\n"
    b"Connection: close\r\nContent-Length: %d\r\n\r\n%b"
)
_REQUEST_SECONDS = 10


def show(url: str, *, opens: bool = True) -> None:
    # On stderr, since stdout may be a host's pipe.
    print(f"To sign in, open this address in a browser:\n\n  {url}\n", file=sys.stderr, flush=True)
    # With no display, the module would start a text browser on the program's own terminal.
    has_screen = any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))
    if opens and (has_screen or sys.platform in ("darwin", "win32")):
        # Some browsers do not return until they are closed.
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()


@dataclass
class Browser:
    redirect_uri: str | None = None
    on_url: Callable[[str], object] = show
    # Gives the URL that the browser was sent back to.
    ask: Callable[[], Awaitable[str]] | None = None
    # Whether a port on this machine takes that answer too.
    listens: bool = True

    def __post_init__(self) -> None:
        if (uri := self.redirect_uri) is None:
            if not self.listens:
                raise ValueError("A callback_handler needs the redirect_uri that it answers at")
            return
        parts = urlsplit(uri)
        is_loopback = parts.scheme == "http" and is_local(uri) and parts.port != 0
        if not is_loopback and (self.listens or parts.scheme != "https"):
            other = "" if self.listens else ", or an https URL"
            raise ValueError(f"The redirect URI must be like http://localhost:8976/callback{other}")

    @contextlib.asynccontextmanager
    async def awaiting(self, known: Registration | None) -> AsyncIterator["Visit"]:
        """A registration is for one URI. One that the client made itself can be replaced."""
        last_uri = known.redirect_uri if known else None
        fixed = self.redirect_uri or (last_uri if known and known.kind == "given" else None)
        visit = Visit(self, fixed or "")
        if not self.listens:
            yield visit
            return
        parts = urlsplit(fixed or last_uri or "")
        if fixed is not None:
            try:
                server = await asyncio.start_server(visit.answer, parts.hostname, parts.port or 80)
            except OSError as error:
                reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
                raise OAuthFlowError(f"Cannot listen at {fixed}: {reason}") from None
        else:
            try:
                server = await asyncio.start_server(visit.answer, _HOST, parts.port or 0)
            except OSError:
                server = await asyncio.start_server(visit.answer, _HOST, 0)
            visit.redirect_uri = f"http://{_HOST}:{server.sockets[0].getsockname()[1]}{_PATH}"
        try:
            yield visit
        finally:
            server.close()
            visit.hang_up()


class Visit:
    """One trip to the issuer's page."""

    def __init__(self, browser: Browser, redirect_uri: str) -> None:
        self.redirect_uri = redirect_uri
        self.state = secrets.token_urlsafe(24)
        self._browser = browser
        self._came_back: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._connections: set[asyncio.StreamWriter] = set()

    async def go_to(self, url: str) -> str:
        """Returns the URL that the browser was sent back to."""
        ways = [self._came_back]
        try:
            async with asyncio.timeout(SIGN_IN_SECONDS):
                with getting_a_token():
                    if inspect.isawaitable(shown := self._browser.on_url(url)):
                        await shown
                    if self._browser.ask is not None:
                        ways.append(asyncio.ensure_future(self._browser.ask()))
                    done, _ = await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
                    return str(done.pop().result()).strip()
        except TimeoutError:
            raise OAuthFlowError(f"Nobody signed in within {SIGN_IN_SECONDS} s") from None
        finally:
            for way in ways:
                way.cancel()

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.add(writer)
        # Browsers open spare connections, and ask for icons.
        with contextlib.closing(writer), contextlib.suppress(Exception):
            async with asyncio.timeout(_REQUEST_SECONDS):
                target = (await reader.readuntil(b"\r\n\r\n")).split(b" ")[1].decode()
            said = parse_qs(urlsplit(target).query)
            status, text = b"404 Not Found", b"This is not the sign-in that is awaited here.\n"
            if said.get("state") == [self.state] and not self._came_back.done():
                self._came_back.set_result(target)
                outcome = b"You can close this tab" if "code" in said else b"The sign-in failed"
                status, text = b"200 OK", outcome + b". The program that asked says the rest.\n"
            writer.write(_PAGE % (status, len(text), text))

    def hang_up(self) -> None:
        for writer in self._connections:
            writer.close()
