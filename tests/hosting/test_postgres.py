"""The recipe of docs/postgres.md, on two workers, PostgreSQL and Redis."""

import asyncio
import contextlib
import glob
import json
import os
import re
import shutil
import subprocess
import tempfile
import time

import asyncpg
import pytest

from tests.deployment.peers import WAYS, bearer, client
from tests.deployment.test_jwt import AUDIENCE, ISSUER, issuer, sign  # noqa: F401
from tests.hosting.support import FORBIDDEN, peer_of
from tests.support import MCPWIRE, PATIENCE, ROOT, free_port, launched, need, until

pytestmark = pytest.mark.anyio

RECIPE = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/postgres.md").read_text(), re.S))
ORDER = "order://ada/7"


class Postgres:
    def __init__(self, folder):
        # Debian keeps the server's programs off the PATH.
        self._control = max(glob.glob("/usr/lib/postgresql/*/bin/pg_ctl") or [need("pg_ctl")])
        self._folder, port = folder, free_port()
        self._user = "nobody" if os.getuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        self.url = f"postgresql://shop@127.0.0.1:{port}/postgres"
        self._settings = (
            f"-p {port} -k {folder} -h 127.0.0.1 -c shared_preload_libraries=pg_stat_statements"
        )
        self.control("initdb", "-o", "--username shop --auth trust --no-sync")

    def control(self, *arguments):
        command = [self._control, "--pgdata", f"{self._folder}/data", "--silent", *arguments]
        subprocess.run(command, user=self._user, cwd=self._folder, check=True, timeout=PATIENCE)

    def start(self):
        self.control("start", "-o", self._settings, "--log", f"{self._folder}/log")

    async def run(self, *statements):
        """Returns the last one's value."""
        connection = await asyncpg.connect(self.url)
        try:
            for statement in statements[:-1]:
                await connection.execute(statement)
            return await connection.fetchval(statements[-1])
        finally:
            await connection.close()


@pytest.fixture
async def postgres():
    with tempfile.TemporaryDirectory() as folder:
        postgres = Postgres(folder)
        postgres.start()
        try:
            first = "insert into orders values (7, 'ada', 'new')"
            await postgres.run("create extension pg_stat_statements", RECIPE["sql"], first)
            yield postgres
        finally:
            postgres.control("stop", "--mode", "immediate")


async def listeners(postgres, count):
    query = "select count(*) from pg_stat_activity where query = 'select 1'"
    async with asyncio.timeout(PATIENCE):
        while await postgres.run(query) < count:
            await asyncio.sleep(0.1)


@pytest.fixture
async def address(postgres, cluster, issuer, tmp_path):  # noqa: F811
    (tmp_path / "orders.py").write_text(RECIPE["python"])
    flags = ["--port", "{port}", "--workers", "2", "--redis", cluster.url]
    tokens = {
        "MCPWIRE_JWKS_URL": issuer.url,
        "MCPWIRE_ISSUER": ISSUER,
        "MCPWIRE_AUDIENCE": AUDIENCE,
    }
    with launched(
        *MCPWIRE, "serve", tmp_path / "orders.py", *flags, DATABASE_URL=postgres.url, **tokens
    ) as served:
        await listeners(postgres, 2)
        yield served.address
        # The driver logs tracebacks of its own while the database is down.
        assert "/mcpwire/" not in served.output


async def status_in(peer):
    reply = await peer.request("resources/read", {"uri": ORDER})
    return json.loads(reply["result"]["contents"][0]["text"])["status"]


async def test_one_change_costs_500_subscribers_a_few_queries(postgres, address):
    async def read_after_the_notice(peer):
        await peer.updated(ORDER)
        return await status_in(peer)

    async with contextlib.AsyncExitStack() as stack:
        peers, token = [], sign()
        for _ in range(500):
            peers.append(await stack.enter_async_context(peer_of("ws", address, token)))
            await peers[-1].subscribe(ORDER)
        reading = asyncio.gather(*map(read_after_the_notice, peers))
        await postgres.run("select pg_stat_statements_reset()", "update orders set status = 'paid'")
        assert await reading == ["paid"] * 500
    counted = "select sum(calls) from pg_stat_statements where query like 'select number, status%'"
    queries = await postgres.run(counted)
    print(f"{queries} queries")
    assert queries <= 50


async def test_followers_hear_of_new_orders_outlast_a_restart_and_can_be_signed_out(
    postgres, address
):
    async with contextlib.AsyncExitStack() as stack:
        token = sign(iat=int(time.time()))
        peers = [await stack.enter_async_context(peer_of(way, address, token)) for way in WAYS]
        for peer in peers:
            assert (await peer.subscribe("order://bob"))["error"]["message"].endswith("not yours")
            await peer.subscribe("order://ada")
        await postgres.run("insert into orders values (8, 'bob', 'new'), (9, 'ada', 'new')")
        for peer in peers:
            await peer.updated("order://ada/9")
            assert "order://bob/8" not in peer.updates
            peer.inbox.clear()

        postgres.control("stop", "--mode", "fast")
        postgres.start()
        await postgres.run("update orders set status = 'sent'")
        await until(lambda: all("order://ada" in peer.updates for peer in peers))
        assert [await status_in(peer) for peer in peers] == ["sent"] * len(WAYS)

        for peer in peers:
            peer.inbox.clear()
        await postgres.run("truncate orders")
        await until(lambda: all("order://ada" in peer.updates for peer in peers))

        async with client("http", address, headers=bearer(sign(sub="kim", scope="staff"))) as staff:
            await staff.call_tool("sign_out", {"customer": "ada"})
        for peer in peers:
            await peer.ended()
        assert (await peers[0].request("resources/read", {"uri": ORDER}))["error"][
            "code"
        ] == FORBIDDEN
