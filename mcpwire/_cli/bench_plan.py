"""From the options of `mcpwire bench` to what it measures, and on which ways into the server."""

import os
import shlex
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext

import click

from mcpwire._bench import ways
from mcpwire._bench.link import BenchError
from mcpwire._bench.plan import LIST, Audience, Named
from mcpwire._cli.arguments import split_pairs, typed
from mcpwire._cli.targets import Target
from mcpwire._client.oauth.sign_in import SignIn
from mcpwire._client.options import SAVED, with_auth
from mcpwire._protocol.framing import Object
from mcpwire._protocol.topics import is_uri

MAX_WEIGHT = 10_000
SUBSCRIBERS = 100


def _named(name: str, pairs: Sequence[str], weight: int = 1, noun: str = "tool") -> Named:
    try:
        "".join((name, *pairs)).encode()
    except UnicodeEncodeError:
        raise click.UsageError(f"{name!r} or one of its arguments is not UTF-8") from None
    texts, made = split_pairs(pairs), list[Object]()

    def arguments(schema: Object) -> Object:
        # Once, so that every transport gets the same, and a warning is not repeated.
        if not made:
            made.append(typed(texts, schema, noun))
        return made[0]

    return Named(name, arguments if pairs else None, weight)


def _words(flag: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise click.UsageError(f"{flag} cannot split {text!r}: {error}") from None


def requests(tool: str | None, pairs: Sequence[str], mix: Sequence[str]) -> list[Named]:
    if not mix:
        # A tool that nobody named may have effects.
        return [_named(tool or LIST, pairs)]
    if tool:
        raise click.UsageError(f'With --mix, every request goes in one: --mix "1 {tool} ..."')
    found = []
    for text in mix:
        match _words("--mix", text):
            case [weight, name, *rest] if _is_weight(weight):
                found.append(_named(name, rest, int(weight)))
            case _:
                raise click.UsageError(
                    f"--mix takes a weight from 1 to {MAX_WEIGHT:,} and then a request, "
                    f'as in "3 add a=1 b=2", not {text!r}'
                )
    return found


def _is_weight(text: str) -> bool:
    return text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_WEIGHT


def audience(
    watch: str | None, event: str | None, count: int | None, *, only_stdio: bool
) -> Audience | None:
    if watch is None and event is None:
        if count:
            raise click.UsageError("--subscribers needs --watch or --event")
        return None
    if watch is not None and event is not None:
        raise click.UsageError("Give --watch or --event, not both")
    if only_stdio and count not in (None, 1):
        raise click.UsageError("stdio has one client. For more --subscribers, give a URL")
    count = 1 if only_stdio else count or SUBSCRIBERS
    if watch is not None:
        if not is_uri(watch):
            raise click.UsageError(f"--watch takes a URI, such as config://app, not {watch!r}")
        return Audience(_named(watch, ()), False, count)
    if not (words := _words("--event", event or "")):
        raise click.UsageError("--event takes the name of an event type")
    return Audience(_named(words[0], words[1:], noun="event type"), True, count)


def is_command(target: Target) -> bool:
    return not (target.file or isinstance(target.address, str))


def ways_to(target: Target) -> AbstractAsyncContextManager[list[ways.Way]]:
    if isinstance(target.address, str):
        return nullcontext(_ways_to_url(target.address, target))
    if target.file:
        return ways.ways_to_file(target.file, target.headers)
    return ways.ways_to_command(target.address, os.environ | target.env, target.cwd)


def _ways_to_url(url: str, target: Target) -> list[ways.Way]:
    headers, sign_in = dict(target.headers), with_auth(target, SAVED).credentials
    found = ways.ways_to_url(url, headers, target.transport)
    if not isinstance(sign_in, SignIn):
        return found

    async def prepare(seconds: float) -> str | None:
        try:
            token = await sign_in.token_for(seconds)
        except OSError as error:
            raise BenchError(str(error)) from None
        if token is not None:
            headers["Authorization"] = f"Bearer {token}"
        return token

    return [way._replace(prepare=prepare) for way in found]


def chosen(found: list[ways.Way], names: Sequence[str], among: Audience | None) -> list[ways.Way]:
    if among and among.is_event:
        found = ways.for_events(found)
    if among and among.count > 1:
        if any(way.has_one_client and way.name in names for way in found):
            raise click.UsageError("stdio has one client. To measure it, give --subscribers 1")
        found = [way for way in found if not way.has_one_client]
    if lacking := [name for name in names if name not in (way.name for way in found)]:
        offered = ", ".join(way.name for way in found)
        raise click.UsageError(f"This cannot be measured on {lacking[0]}, only on {offered}")
    return [way for way in found if way.name in names or not names]
