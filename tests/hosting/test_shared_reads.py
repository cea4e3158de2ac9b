"""`shared=True`: one run for the reads that come together, and never a value from before."""

import asyncio
import contextlib
import contextvars
import random
from typing import Annotated

import fastapi
import pytest
from fastapi.security import HTTPBearer
from starlette.requests import Request

from mcpwire import (
    Client,
    Context,
    Depends,
    MCPError,
    ResourceNotFoundError,
    Server,
    ToolError,
    get_context,
)
from mcpwire.auth import AccessToken
from tests.deployment.peers import WAYS, client
from tests.support import serving, until

pytestmark = pytest.mark.anyio

URI = "order://7"


class Table:
    """A read takes its value at once, and returns it when the gate opens."""

    def __init__(self, server, **options):
        self.value, self.runs, self.cancelled, self.gate = 0, 0, 0, asyncio.Event()

        @server.resource("order://{number}", shared=True, **options)
        async def order(number: int) -> str:
            self.runs, value = self.runs + 1, self.value
            try:
                await self.gate.wait()
            except asyncio.CancelledError:
                self.cancelled += 1
                raise
            if number == 404:
                raise ResourceNotFoundError
            return f"{number}:{value}"


def read(reader, uri=URI):
    async def text():
        return (await reader.read_resource(uri)).contents[0].text

    return asyncio.create_task(text())


def waiting(server, count):
    return until(lambda: server.stats()["calls_in_flight"] == count)


def as_caller(server, subject, scopes=""):
    return Client(server, access_token=AccessToken(subject=subject, scopes=scopes))


@pytest.mark.parametrize("way", WAYS)
async def test_reads_that_come_together_share_a_run_and_nothing_is_kept(way):
    table = Table(server := Server("shop"))
    async with serving(server.asgi()) as address, client(way, address) as reader:
        reads = [read(reader, f"order://{number % 2}") for number in range(20)]
        await waiting(server, 20)
        table.gate.set()
        assert (await asyncio.gather(*reads), table.runs) == (["0:0", "1:0"] * 10, 2)
        table.value = 1
        assert await read(reader, "order://0") == "0:1"


@pytest.mark.parametrize("replicas", [False, True])
async def test_a_read_after_a_notice_never_joins_a_run_from_before_it(replicas):
    table = Table(server := Server("shop", stateless_http=replicas))
    async with Client(server) as reader:
        early = read(reader)
        await until(lambda: table.runs)
        table.value = 1
        # With replicas, the reader may have heard of it from another process.
        if not replicas:
            server.notify_updated(URI)
        late = [read(reader) for _ in range(10)]
        await waiting(server, 11)
        table.gate.set()
        assert (await early, await asyncio.gather(*late)) == ("7:0", ["7:1"] * 10)
        assert table.runs == 2


async def test_under_random_changes_no_read_is_older_than_its_start():
    server, chance, state = Server("shop"), random.Random(7), {"value": 0, "runs": 0}

    @server.resource(URI, shared=True)
    async def order() -> int:
        value, state["runs"] = state["value"], state["runs"] + 1
        await asyncio.sleep(chance.uniform(0, 0.005))
        return value

    async def keep_reading(reader):
        for _ in range(20):
            await asyncio.sleep(chance.uniform(0, 0.005))
            if chance.random() < 0.1:
                state["value"] += 1
                server.notify_updated(URI)
            least = state["value"]
            assert int(await read(reader)) >= least

    async with Client(server) as reader:
        await asyncio.gather(*(keep_reading(reader) for _ in range(20)))
    assert state["runs"] < 200


async def test_a_run_that_hangs_does_not_hold_up_the_reads_after_a_notice():
    table = Table(server := Server("shop"))
    async with Client(server) as reader:
        stuck = read(reader)
        await until(lambda: table.runs)
        table.gate = asyncio.Event()
        table.gate.set()
        server.notify_updated(URI)
        assert await read(reader) == "7:0"
        stuck.cancel()


async def test_the_run_outlasts_its_first_reader_and_ends_with_its_last():
    table = Table(server := Server("shop"))
    async with Client(server) as reader:
        first, second = read(reader), read(reader)
        await waiting(server, 2)
        first.cancel()
        await waiting(server, 1)
        table.gate.set()
        assert (await second, table.runs, table.cancelled) == ("7:0", 1, 0)
        table.gate.clear()
        only = read(reader)
        await until(lambda: table.runs == 2)
        only.cancel()
        await until(lambda: table.cancelled)


async def test_each_reader_gets_the_error_in_its_own_era():
    table = Table(server := Server("shop"))
    async with Client(server) as new, Client(server, mode="legacy") as old:
        reads = [read(each, "order://404") for each in (new, old)]
        await waiting(server, 2)
        table.gate.set()
        errors = await asyncio.gather(*reads, return_exceptions=True)
    assert ([each.code for each in errors], table.runs) == ([-32602, -32002], 1)


async def test_access_is_checked_for_each_caller_and_middleware_changes_only_its_own_copy():
    async def not_eve(ctx: Context, number: int):
        if ctx.access_token.subject == "eve":
            raise ToolError(f"Order {number} is not yours")

    server = Server("shop")
    table = Table(server, scopes=["orders"], dependencies=[Depends(not_eve)])

    @server.middleware
    async def sign(ctx, call_next):
        result = await call_next(ctx)
        for contents in result.get("contents", ()):
            contents["text"] += f" for {ctx.access_token.subject}"
        return result

    async with (
        as_caller(server, "ada", "orders") as ada,
        as_caller(server, "bob", "orders") as bob,
        as_caller(server, "eve", "orders") as eve,
        as_caller(server, "kim") as kim,
    ):
        reads = [read(ada), read(bob)]
        await until(lambda: table.runs)
        for refused, why in ((eve, "Order 7 is not yours"), (kim, "scopes: orders")):
            with pytest.raises(MCPError, match=why):
                await read(refused)
        await waiting(server, 2)
        table.gate.set()
        assert (await asyncio.gather(*reads), table.runs) == (["7:0 for ada", "7:0 for bob"], 1)


@pytest.mark.parametrize("marker", [Depends, fastapi.Depends])
async def test_dependencies_run_once_and_see_the_lifespan_but_nothing_of_a_caller(marker):
    tenant, log = contextvars.ContextVar("tenant", default="nobody"), []

    async def open_db(ctx: Context):
        log.append("opened")
        yield ctx.lifespan_context
        log.append("closed")

    server = Server("shop", lifespan=lambda _: contextlib.nullcontext("pool"))

    @server.middleware
    async def set_tenant(ctx, call_next):
        tenant.set("acme")
        return await call_next(ctx)

    @server.resource(URI, shared=True)
    def order(db: Annotated[str, marker(open_db)]) -> str:
        return f"{db} {tenant.get()}"

    async with Client(server) as reader:
        assert await asyncio.gather(read(reader), read(reader)) == ["pool nobody"] * 2
    assert log == ["opened", "closed"]


async def test_asking_for_the_caller_fails_the_read_and_the_log_says_why(caplog):
    server = Server("shop")
    server.add_resource(URI, lambda: get_context().access_token.subject, shared=True)
    async with as_caller(server, "ada") as ada:
        with pytest.raises(MCPError):
            await read(ada)
    assert "A shared read has no caller" in caplog.text


def by_header(who: Annotated[str, fastapi.Header()]):
    return who


@pytest.mark.parametrize(
    "hint",
    [
        Context,
        Request,
        Annotated[str, fastapi.Cookie()],
        Annotated[str, fastapi.Depends(by_header)],
        Annotated[object, fastapi.Depends(HTTPBearer())],
    ],
)
def test_a_function_that_takes_its_caller_cannot_be_shared(hint):
    def order(who: hint) -> str:
        return ""

    with pytest.raises(TypeError, match="its parameter who depends on one"):
        Server("shop").add_resource(URI, order, shared=True)
