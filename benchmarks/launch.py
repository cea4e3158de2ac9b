"""Starts the servers under test and connects callers to them."""

import asyncio
import os
import shutil
import ssl
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import trustme

from benchmarks import sources
from benchmarks.issuer import issuer
from benchmarks.servers.events import TOKEN
from mcpwire._bench.caller import Caller, network_link
from mcpwire._bench.http import HttpLink
from mcpwire._bench.link import BenchError
from mcpwire._bench.meter import Meter
from mcpwire._bench.process import HOST, free_port, last_words, listening, url_of
from mcpwire._bench.stdio import StdioLink

ROOT = Path(__file__).parent.parent
NODE_MODULES = ROOT / ".tools/npm/node_modules"
NODE = shutil.which("node", path=ROOT / ".tools/node/bin") or shutil.which("node")

TRANSPORTS = {
    "stdio": "stdio",
    "stdio-stateless": "stdio, stateless",
    "websocket": "WebSocket",
    "http": "HTTP, stateless",
    "http-session": "HTTP, session",
    "sse": "SSE",
}
SERVERS = {
    "mcpwire": "mcpwire",
    "plain": "mcpwire on plain uvicorn",
    "granian": "mcpwire on Granian",
    "sdk": "Python SDK",
    "fastmcp": "FastMCP",
    "typescript": "TypeScript SDK",
    "floor": "floor",
}
# These show the ASGI server's share, and stay out of the comparisons between frameworks.
VARIANTS = {"plain": "mcpwire", "granian": "mcpwire"}


@dataclass(frozen=True)
class Setup:
    """How a server is started. Workloads with equal setups share a process."""

    tools: int = 10
    stream: bool = False
    probes: bool = False
    models: bool = False
    jwt: bool = False
    mounted: bool = False
    """In a Starlette app, under uvicorn as it comes."""
    redis: bool = False
    publisher: bool = False
    """A second process on the same Redis announces the changes."""
    connections: int = 0
    """How many the workload holds open, where the machine may not allow that."""
    session_idle_seconds: int = 0
    """0 leaves the default."""
    events: bool = False
    """The framework's other server, which has event types."""
    webhooks: bool = False
    """It asks for a token, and may post to a receiver on loopback."""
    tasks: bool = False
    """The framework's server that has a task."""
    worker: bool = False
    """That server runs none of its tasks, and `mcpwire worker` does."""

    @property
    def extension(self) -> str:
        return "events" if self.events else "tasks" if self.tasks else ""


def speaks(server: str, transport: str) -> bool:
    if server in VARIANTS:
        return not transport.startswith("stdio")
    return transport != "websocket" or server in ("mcpwire", "floor")


def streams_on_request(server: str, transport: str) -> bool:
    """Whether `Setup.stream` matters. Elsewhere a server streams when it has to."""
    if server == "typescript":
        return transport == "http-session"
    return server in ("sdk", "fastmcp") and transport.startswith("http")


def missing(server: str, setup: Setup) -> str:
    """What this server needs and the machine lacks, if anything."""
    if server == "typescript" and not (NODE and (NODE_MODULES / "@modelcontextprotocol").exists()):
        return "the TypeScript SDK (run scripts/install-peers)"
    if setup.redis and not shutil.which("redis-server"):
        return "redis-server"
    return sources.lacking(setup.connections)


def command(server: str, transport: str, port: int = 0, extension: str = "") -> list[str]:
    arguments = [transport.replace("stdio-stateless", "stdio"), str(port)]
    if server == "typescript":
        return [str(NODE), str(ROOT / "benchmarks/servers/typescript_server.cjs"), *arguments]
    if server == "granian":
        options = f"--interface asgi --loop uvloop --host {HOST} --port {port} --no-log --factory"
        app = "benchmarks.servers.mcpwire_server:create_app"
        return [sys.executable, "-m", "granian", *options.split(), app]
    module = (
        f"benchmarks.servers.{VARIANTS.get(server, server)}{extension and '_'}{extension}_server"
    )
    return [sys.executable, "-m", module, *arguments, server]


def environment(setup: Setup) -> dict[str, str]:
    # Settings from the shell would make these something other than the defaults.
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("MCPWIRE_", "FASTMCP_"))}
    return kept | {
        "PYTHONPATH": str(ROOT),
        "PYTHONDONTWRITEBYTECODE": "",
        "NODE_PATH": str(NODE_MODULES),
        "NODE_COMPILE_CACHE": str(NODE_MODULES / ".cache"),
        "BENCH_TOOLS": str(setup.tools),
        "BENCH_STREAM": "1" * setup.stream,
        "BENCH_PROBES": "1" * setup.probes,
        "BENCH_MODELS": "1" * setup.models,
        "BENCH_MOUNTED": "1" * setup.mounted,
        "MCPWIRE_SESSION_IDLE_TIMEOUT": str(setup.session_idle_seconds or ""),
    }


@dataclass(frozen=True)
class Running:
    server: str
    transport: str
    setup: Setup
    meter: Meter
    log: IO[bytes]
    port: int = 0
    publisher_port: int = 0
    pipe: Caller | None = None
    """A stdio server's only client."""
    redis_url: str = ""
    receiver_tls: ssl.SSLContext | None = None
    """Holds a certificate that the server trusts."""
    token: str = ""
    sign: Callable[[], str] | None = None
    """Makes another token that the server accepts."""

    @property
    def url(self) -> str:
        return url_of(self.transport, self.port)

    @property
    def publisher(self) -> "Running":
        """Where changes are announced: with Redis, a second process."""
        return replace(self, port=self.publisher_port or self.port)

    def caller(self) -> Caller:
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        link = network_link(self.transport, self.url, headers)
        if self.setup.connections > sources.PORTS_AN_ADDRESS:
            link = HttpLink(sources.SpreadAddress(self.url, headers))
        return Caller(link, stateless=self.transport == "http")

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Caller]:
        if self.pipe:
            yield self.pipe
        else:
            async with self.caller() as caller:
                yield caller


def pipe_to(server: str, transport: str, setup: Setup, log: IO[bytes]) -> tuple[Caller, StdioLink]:
    link = StdioLink(command(server, transport), environment(setup), log)
    return Caller(link, stateless=transport == "stdio-stateless"), link


@asynccontextmanager
async def _worker(log: IO[bytes], env: dict[str, str]) -> AsyncIterator[int]:
    arguments = ("-m", "mcpwire", "worker", "benchmarks.servers.mcpwire_tasks_server")
    worker = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env=env, stdout=asyncio.subprocess.PIPE, stderr=log
    )
    try:
        if not (worker.stdout and await worker.stdout.readline()):
            raise BenchError(f"The worker did not start. {last_words(log)}")
        yield worker.pid
    finally:
        with suppress(ProcessLookupError):
            worker.kill()
        await worker.wait()


@asynccontextmanager
async def launch(server: str, transport: str, setup: Setup) -> AsyncIterator[Running]:
    with TemporaryFile("a+b") as log:
        async with AsyncExitStack() as stack:
            if transport.startswith("stdio"):
                caller, link = pipe_to(server, transport, setup, log)
                try:
                    await stack.enter_async_context(caller)
                except BenchError as error:
                    raise BenchError(f"{error} {last_words(log)}") from None
                yield Running(server, transport, setup, Meter(link.pid), log, pipe=caller)
                return

            env, pids = environment(setup), list[int]()

            async def start(arguments: list[str], port: int) -> None:
                pids.append(await stack.enter_async_context(listening(arguments, port, log, env)))

            publisher_port, tls, token, sign = 0, None, "", None
            if setup.jwt:
                env["BENCH_JWKS_URL"], sign = await stack.enter_async_context(issuer(log))
                token = sign()
            if setup.webhooks:
                token = TOKEN
                authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                authority.issue_cert(HOST).configure_cert(tls)
                env["SSL_CERT_FILE"] = stack.enter_context(authority.cert_pem.tempfile())
                env |= {"MCPWIRE_TOKEN": TOKEN, "MCPWIRE_WEBHOOK_PRIVATE_HOSTS": HOST}
            if setup.redis:
                port = free_port()
                await start(["redis-server", "--bind", HOST, f"--port {port}", "--save", ""], port)
                env["MCPWIRE_REDIS"] = f"redis://{HOST}:{port}"
            if setup.worker:
                pids.append(await stack.enter_async_context(_worker(log, env)))
                env["MCPWIRE_RUN_TASKS"] = "0"
            if setup.publisher:
                publisher_port = free_port()
                await start(command(server, transport, publisher_port), publisher_port)
            port = free_port()
            await start(command(server, transport, port, setup.extension), port)
            running = Running(
                server, transport, setup, Meter(), log, port, publisher_port, token=token, sign=sign
            )
            async with running.connect() as caller:  # an answer shows that any worker is up
                await caller.request("tools/list", {})
            redis_url = env.get("MCPWIRE_REDIS", "")
            yield replace(running, meter=Meter(*pids), redis_url=redis_url, receiver_tls=tls)


def peak_mib(running: Running) -> float:
    """The most that the server has had resident. Only Linux keeps track."""
    if sys.platform != "linux":
        return running.meter.resident_mib()
    status = Path(f"/proc/{running.meter.processes[-1].pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024
