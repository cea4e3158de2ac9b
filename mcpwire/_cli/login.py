"""`mcpwire login` and `mcpwire logout`."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import sys
from typing import Any

import click
from click.core import ParameterSource

from mcpwire._cli import targets
from mcpwire._cli.output import fail, one_line, say
from mcpwire._cli.talking import run_to_end
from mcpwire._client.credentials import Challenge, Credentials, challenge_of
from mcpwire._client.failures import FAILURES, is_denial
from mcpwire._client.oauth import browser
from mcpwire._client.oauth.discovery import discover
from mcpwire._client.oauth.flows import PersonsFlow
from mcpwire._client.oauth.registration import Identity
from mcpwire._client.oauth.sign_in import SignIn
from mcpwire._client.oauth.storage import users_own
from mcpwire._client.options import has_credentials
from mcpwire._client.remote import Remote
from mcpwire._client.urls import server_of
from mcpwire.transports._stdio.pipes import in_thread


@click.command(epilog=targets.HELP)
@targets.target_options
@click.option("--scope", "scopes", multiple=True, help="Ask for these, not all that are offered.")
@click.option("--client-id", help="The id of a client that you registered with the issuer.")
@click.option(
    "--client-secret", envvar="MCPWIRE_CLIENT_SECRET", show_envvar=True, help="Its secret, if any."
)
@click.option("--issuer", metavar="URL", help="Sign in with this issuer only.")
@click.option("--client-metadata-url", metavar="URL", help="A client ID metadata document.")
@click.option(
    "--redirect-uri", metavar="URL", help="The registered one, like http://localhost:8976/callback."
)
@click.option("--assume-pkce", is_flag=True, help="For an issuer whose metadata leaves PKCE out.")
@click.option("--no-browser", is_flag=True, help="Only print the address to open.")
def login(
    target: targets.Target,
    scopes: tuple[str, ...],
    redirect_uri: str | None,
    assume_pkce: bool,
    no_browser: bool,
    **client: Any,
) -> None:
    """Sign in to a server through the browser.

    The other commands then use the sign-in, and refresh it. If the browser is on another machine,
    paste the address that it ends up at.
    """
    url = _url_of(target)
    if has_credentials(target):
        raise fail(
            f"{server_of(url)} is given an Authorization header, which a sign-in cannot replace"
        )
    source = click.get_current_context().get_parameter_source("client_secret")
    # The variable may be meant for another server's client.
    is_stray = source == ParameterSource.ENVIRONMENT and not client["client_id"]
    secret = None if is_stray else client["client_secret"]
    try:
        identity = Identity(
            client["client_id"], secret, client["issuer"], client["client_metadata_url"]
        )
        show = functools.partial(_show, opens=not no_browser)
        visits = browser.Browser(redirect_uri, show, _pasted)
    except ValueError as error:
        raise fail(error) from None
    wanted = " ".join(scopes).replace(",", " ").split() if scopes else None
    flow = PersonsFlow(target, users_own(), identity, wanted)
    flow.browser, flow.assumes_pkce = visits, assume_pkce
    run_to_end(_sign_in(flow))
    say(f"Signed in to {server_of(url)}")
    if flow.saved and flow.saved.expires_at and not flow.saved.refresh_token:
        minutes = (flow.saved.expires_at - flow.saved.issued_at) / 60
        say(f"The issuer gave no refresh token, so this lasts {minutes:.0f} min.", err=True)


async def _sign_in(flow: PersonsFlow) -> None:
    challenge = Challenge()
    try:
        await _visit(flow, Credentials())
    except FAILURES as error:
        if not is_denial(error):
            raise
        challenge = challenge_of(error) or challenge
    earlier = flow.load()
    authority = await discover(flow.endpoint, challenge, flow.identity.bound_issuer(earlier))
    await flow.sign_in(
        authority, challenge, earlier if earlier and authority.gave(earlier) else None
    )
    try:
        await _visit(flow, SignIn(flow.endpoint, flow.storage))
    except FAILURES as error:
        if is_denial(error):
            raise fail(f"The sign-in is saved, but the server refuses its token: {error}") from None
        raise


async def _visit(flow: PersonsFlow, credentials: Credentials) -> None:
    remote = Remote(dataclasses.replace(flow.endpoint, credentials=credentials), "auto")
    try:
        await remote.open()
    finally:
        await remote.aclose()


def _show(url: str, *, opens: bool) -> None:
    browser.show(url, opens=opens)
    say("If the browser is on another machine, paste the address that it ends up at.", err=True)


async def _pasted() -> str:
    """The first line of input that could be the browser's answer. Without one, it never ends."""
    typed = b""
    while _is_in_background():
        await asyncio.sleep(0.5)
    with contextlib.suppress(OSError):
        # Not through sys.stdin, whose lock a waiting thread would hold as the process exits.
        while more := await in_thread(os.read, 0, 65536):
            *lines, typed = (typed + bytes(more)).split(b"\n")
            for line in filter(bytes.strip, lines):
                if b"state=" in line:
                    return line.decode(errors="replace").strip().strip("\"'<>")
                say("That is not it. It has code= and state= in it.", err=True)
    return typed.decode(errors="replace") if b"state=" in typed else await asyncio.Future[str]()


def _is_in_background() -> bool:
    """A shell stops such a job when it reads the terminal."""
    with contextlib.suppress(OSError):
        return sys.platform != "win32" and os.tcgetpgrp(0) != os.getpgrp()
    return False


@click.command(epilog=targets.HELP)
@targets.target_options
def logout(target: targets.Target) -> None:
    """Forget the sign-in to a server, and have its issuer revoke the tokens."""
    url, storage = _url_of(target), users_own()
    if not storage.has(url):
        return say(f"Not signed in to {server_of(url)}")

    async def sign_out() -> None:
        if problem := await SignIn(target, storage).sign_out():
            say(one_line(f"Warning: the tokens were not revoked: {problem}"), err=True)

    run_to_end(sign_out())
    return say(f"Signed out of {server_of(url)}")


def _url_of(target: targets.Target) -> str:
    if not isinstance(target.address, str):
        raise fail("Only a URL has a sign-in. A command takes its credentials from the environment")
    return target.address
