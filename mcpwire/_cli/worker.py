"""`mcpwire worker`."""

import asyncio
import contextlib
import signal

import click

from mcpwire._cli import options
from mcpwire._cli.hosting import check_redis
from mcpwire._cli.loading import Source
from mcpwire._runtime import process
from mcpwire._runtime.runtime import Runtimes


@click.command()
@click.argument("source", metavar="FILE.py[:NAME]|MODULE:NAME")
@click.option("--redis", metavar="URL", help="The Redis or Valkey that holds the tasks.")
@options.tool_filters
def worker(
    source: str, redis: str | None, allowed_tools: options.Names, disallowed_tools: options.Names
) -> None:
    """Run a server's tasks, and listen on no port.

    NAME is the variable that holds the server, if there are several. If the server is mounted in
    an app, that app's lifespan runs too.
    """
    runtimes = Source.parse(source).load()
    settings = runtimes.settings
    if not runtimes.has_tasks:
        raise click.ClickException(f"{runtimes.name} has no tool with task=True")
    settings.redis = redis or settings.redis
    if not settings.redis:
        raise click.ClickException(
            "A worker gets its tasks from Redis. Give --redis URL, or set MCPWIRE_REDIS"
        )
    check_redis(settings.redis)
    settings.narrow_tools(allowed_tools, disallowed_tools)
    settings.run_tasks = True
    process.run(_work(runtimes))


async def _work(runtimes: Runtimes) -> None:
    async with contextlib.AsyncExitStack() as stack:
        if (app := runtimes.settings.mounted_in) is not None:
            await stack.enter_async_context(app.router.lifespan_context(app))
        runtime = await stack.enter_async_context(runtimes.running())
        stopping = asyncio.Event()

        async def stop(grace: float) -> None:
            stopping.set()

        runtime.on_drain.append(stop)
        with process.draining_at(runtime, signal.SIGTERM):
            with process.draining_at(runtime, signal.SIGINT):
                print(f"Running the tasks of {runtimes.name}", flush=True)
                await stopping.wait()
            # From here on, Ctrl-C ends it at once.
            await asyncio.wait([runtime.drain()])
    if runtime.failure is not None:
        raise RuntimeError(f"The lifespan of {runtime.name} failed")
