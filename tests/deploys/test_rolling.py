"""A new release replaces the old one under load."""

import signal

import pytest

from tests.deploys.load import CALLS, OFFICIAL, Load
from tests.deploys.site import exits
from tests.support import until

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("kind", ["serve", "uvicorn"])
async def test_a_rolling_restart_behind_nginx_fails_no_call(site, kind):
    servers = [await site.start(kind) for _ in range(2)]
    async with Load(site, site.cluster.nginx(*servers).address).running() as load:
        site.release()
        for server in servers:
            server.process.terminate()
            await exits(server)
            await site.start(kind, server.port)
        await load.answered_by("new")
        await load.all_hear_changes()


@pytest.mark.parametrize("proxied", [False, True], ids=["direct", "behind-nginx"])
async def test_replacing_workers_at_sighup_fails_no_call(site, proxied):
    server = await site.start("workers")
    front = site.cluster.nginx(server, server) if proxied else server
    async with Load(site, front.address).running() as load:
        site.release()
        server.process.send_signal(signal.SIGHUP)
        await until(lambda: "Every worker has been replaced" in server.output)
        await load.answered_by("new")
        await load.all_hear_changes()


async def test_stateless_workers_need_no_redis_for_that(site):
    server = await site.start("workers", MCPWIRE_REDIS="", MCPWIRE_STATELESS_HTTP="1")
    kinds = ["http", "http-session", "ws", "ws-session", *OFFICIAL]
    async with Load(site, server.address, kinds, CALLS[:2], follows=False).running() as load:
        site.release()
        server.process.send_signal(signal.SIGHUP)
        await until(lambda: "Every worker has been replaced" in server.output)
        await load.answered_by("new")
