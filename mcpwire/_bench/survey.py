"""Measures anyone's server: one request, on each way in that the server has."""

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple
from urllib.parse import urlsplit

from mcpwire._bench import process
from mcpwire._bench.caller import Caller, Message, network_link
from mcpwire._bench.link import BenchError, Link
from mcpwire._bench.load import Operation, closed_loop, fixed_rate
from mcpwire._bench.meter import Meter, Sample
from mcpwire._bench.results import Result
from mcpwire._bench.stdio import StdioLink
from mcpwire._protocol.headers import Mirrors, find_mirrors

WARM_UP = 0.3  # of a repeat's time
MAX_PAGES = 100
# For a turn's last replies, and a token whose lifetime was rounded down.
_SPARE_SECONDS = 2


class Way(NamedTuple):
    """One transport and era to try."""

    name: str
    link: Callable[[], Link]
    stateless: bool = False
    pid: int | None = None
    """The server's process, if it is ours and is not the link's own."""
    log: IO[bytes] | None = None
    prepare: Callable[[float], Awaitable[object]] | None = None
    """Readies the credentials of new links for so many seconds. Gives what stands for them."""


@dataclass(frozen=True)
class Plan:
    tool: str | None
    """None measures `tools/list`, since a tool that nobody named may have effects."""
    arguments: Callable[[Message], Message]
    """Makes them, given the tool's input schema."""
    in_flight: int
    rate: float | None
    seconds: float
    repeats: int

    def operation(self, schema: Message) -> Operation:
        if self.tool is None:
            return Operation("tools/list", {}, lambda result, _: type(result["tools"]) is list)
        params = {"name": self.tool, "arguments": self.arguments(schema)}
        return Operation("tools/call", params, _succeeded)

    def load(self) -> Callable[..., Awaitable[Sample]]:
        if self.rate:
            return partial(fixed_rate, rate=self.rate)
        return partial(closed_loop, in_flight=self.in_flight)


def _succeeded(result: Message, id: int) -> bool:
    if result.get("isError"):
        text = " ".join(block["text"] for block in result["content"] if "text" in block)
        raise BenchError(f"The tool failed: {text[:300]}")
    return type(result.get("content")) is list


def ways_to_url(url: str, headers: Mapping[str, str], transport: str | None = None) -> list[Way]:
    if urlsplit(url).scheme in ("ws", "wss"):
        names = ["websocket"]
    elif transport == "sse" or (not transport and urlsplit(url).path.rstrip("/").endswith("/sse")):
        names = ["sse"]
    else:
        names = ["http", "http-session"]
    return [Way(name, partial(network_link, name, url, headers), name == "http") for name in names]


@asynccontextmanager
async def ways_to_command(
    command: Sequence[str], env: Mapping[str, str], cwd: Path | None
) -> AsyncIterator[list[Way]]:
    with TemporaryFile("a+b") as log:
        link = partial(StdioLink, command, env, log, cwd)
        yield [Way("stdio", link, log=log), Way("stdio-stateless", link, True, log=log)]


@asynccontextmanager
async def ways_to_file(spec: str) -> AsyncIterator[list[Way]]:
    """Serves the file twice: on stdio, and on a loopback port for the rest."""
    mcpwire = [sys.executable, "-m", "mcpwire"]
    token = os.environ.get("MCPWIRE_TOKEN", "").strip()  # which that server is about to demand
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    port = process.free_port()
    serve = [*mcpwire, "serve", spec, "--host", process.HOST, "--port", str(port)]
    with TemporaryFile("a+b") as log:
        async with process.listening(serve, port, log) as pid:
            ways = [Way("stdio", partial(StdioLink, [*mcpwire, "run", spec], None, log), log=log)]
            for transport in ("websocket", "http", "sse"):
                found = ways_to_url(process.url_of(transport, port), headers)
                ways += [way._replace(pid=pid) for way in found]
            yield ways


async def survey(ways: list[Way], plan: Plan) -> list[Result]:
    """A result for each way. One that cannot be opened has an error and no samples."""
    # The target goes unnamed: results get shared, and a URL or a command can hold a secret.
    results = [Result(plan.tool or "tools/list", way.name, "target") for way in ways]
    async with AsyncExitStack() as stack:
        opened = []
        for way, result in zip(ways, results, strict=True):
            subject = _Subject(way, plan, stack)
            try:
                await subject.ready(0)
            except BenchError as error:
                result.error = f"{error} {process.last_words(way.log) if way.log else ''}".strip()
            else:
                opened.append((result, subject))
        if not opened:
            return results
        operation, load = plan.operation(opened[-1][1].schema), plan.load()
        for turn in range(1 + plan.repeats):
            seconds = plan.seconds * (1 if turn else WARM_UP)
            for result, subject in opened:
                if result.error:
                    continue
                try:
                    caller = await subject.ready(seconds)
                    sample = await load(caller, operation, subject.meter, seconds=seconds)
                    result.samples += [sample] if turn else []
                except BenchError as error:
                    result.error = str(error)
    return results


class _Subject:
    """One way's connection. It is opened again, between turns, when its token is replaced."""

    schema: Message
    meter: Meter

    def __init__(self, way: Way, plan: Plan, stack: AsyncExitStack) -> None:
        self._way, self._plan = way, plan
        self._held = AsyncExitStack()
        stack.push_async_callback(self._held.aclose)
        self._caller: Caller | None = None
        self._credentials: object = None

    async def ready(self, seconds: float) -> Caller:
        way = self._way
        credentials = await way.prepare(seconds + _SPARE_SECONDS) if way.prepare else None
        if self._caller is None or credentials != self._credentials:
            await self._held.aclose()
            link = way.link()
            caller = await self._held.enter_async_context(Caller(link, stateless=way.stateless))
            self.schema, caller.mirrors = await _look_up(caller, self._plan.tool)
            pid = link.pid if isinstance(link, StdioLink) else way.pid
            self.meter = Meter(pid) if pid else Meter()
            self._caller, self._credentials = caller, credentials
        return self._caller


async def _look_up(caller: Caller, tool: str | None) -> tuple[Message, Mirrors]:
    """The tool's input schema, and which of its arguments also go in headers."""
    names: list[str] = []
    params: Message = {}
    for _ in range(MAX_PAGES):
        page = await caller.request("tools/list", params)
        if tool is None:
            return {}, {}
        try:
            for each in page["tools"]:
                if each["name"] == tool:
                    return each["inputSchema"], find_mirrors(each["inputSchema"])
                names.append(each["name"])
        except (LookupError, TypeError, ValueError) as error:
            raise BenchError(f"The list of tools is malformed: {error!r}") from None
        if not (cursor := page.get("nextCursor")):
            break
        params = {"cursor": cursor}
    raise BenchError(f"No tool is named {tool}. There are: {', '.join(names[:20]) or 'none'}.")
