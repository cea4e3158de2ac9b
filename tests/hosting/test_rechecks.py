"""What stays open is checked again: each `recheck_interval`, and when a stream reopens."""

import asyncio
import contextlib
import contextvars

import pytest
from fastapi import Depends, FastAPI, HTTPException

from mcpwire import Context, Limits, MCPError, RateLimit, Server, ToolError, lowlevel
from mcpwire.auth import AccessToken
from tests.deployment.peers import WAYS, Peer, bearer, client
from tests.hosting.app import Users, make
from tests.hosting.support import ENDED, FORBIDDEN, call, peer_of, worker
from tests.support import PATIENCE, serving, until

pytestmark = pytest.mark.anyio

OFTEN = Limits(recheck_interval=0.05)
LEDGER, ORDER = "ledger://1", "order://ada"


@contextlib.asynccontextmanager
async def shop():
    users = Users()
    server = make(users, limits=OFTEN)
    async with serving(server.asgi()) as address:
        yield server, users, address


async def some_rechecks(count):
    begun = count()
    await until(lambda: count() >= begun + 6)


@pytest.mark.parametrize("way", WAYS)
async def test_a_disabled_user_is_shut_out(way):
    async with shop() as (_, users, address), peer_of(way, address, "ada") as peer:
        await peer.subscribe(ORDER)
        users.disabled.add("ada")
        await peer.ended()
        if way.startswith("ws"):
            assert peer.socket.close_code == 1008


@pytest.mark.parametrize("way", WAYS)
async def test_a_verifier_that_is_down_revokes_nothing(way):
    async with shop() as (server, users, address), peer_of(way, address, "ada:books") as peer:
        await peer.subscribe(LEDGER)
        users.is_down = True
        await some_rechecks(lambda: users.checks)
        server.notify_updated(LEDGER)
        await peer.updated(LEDGER)


@pytest.mark.parametrize("way", ["http", "ws"])
async def test_a_listen_request_fails_when_it_loses_a_scope(way):
    async with shop() as (server, users, address), peer_of(way, address, "ada:books") as peer:
        await peer.subscribe(LEDGER, ORDER)
        users.scopes["ada"] = ""
        assert (await peer.reply(peer.listen))["error"]["data"] == {"requiredScopes": ["books"]}
        assert (peer.inbox, server.stats()["subscriptions"]) == ([], 0)


@pytest.mark.parametrize("way", ["http-session", "ws-session", "sse"])
async def test_a_subscription_ends_with_its_scope_and_the_others_stay(way):
    async with shop() as (server, users, address), peer_of(way, address, "ada:books") as peer:
        await peer.subscribe(LEDGER, ORDER)
        users.scopes["ada"] = ""
        if way == "http-session":
            await peer.ended()
            await peer.open_stream(peer.last_event_id)
        ended = (await peer.heard(ENDED))["params"]
        assert (ended["uri"], ended["error"]["data"]) == (LEDGER, {"requiredScopes": ["books"]})
        assert LEDGER in (await peer.heard("notifications/message"))["params"]["data"]
        for uri in (LEDGER, ORDER):
            server.notify_updated(uri)
        await peer.updated(ORDER)
        assert peer.updates == []
        assert (await peer.request("resources/read", {"uri": LEDGER}))["error"]["code"] == FORBIDDEN


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("uris", [[LEDGER], [ORDER, LEDGER]])
async def test_the_client_raises_when_a_subscription_is_ended(way, uris):
    async with (
        shop() as (_, users, address),
        client(way, address, headers=bearer("ada:books")) as ada,
        ada.subscribe(*uris) as updates,
    ):
        users.scopes["ada"] = ""
        with pytest.raises(MCPError, match="books"):
            async with asyncio.timeout(PATIENCE):
                async for _ in updates:
                    pass


async def test_a_stream_that_reopens_with_fewer_scopes_on_another_worker_loses_the_topic(cluster):
    first, second = await worker(cluster), await worker(cluster)
    async with peer_of("http-session", first.address, "ada:books") as peer:
        await peer.subscribe(LEDGER, ORDER)
        await peer.hang_up()
        peer.address, peer.headers = second.address, peer.headers | bearer("ada")
        await peer.open_stream()
        assert (await peer.heard(ENDED))["params"]["uri"] == LEDGER
        await peer.updated(ORDER)
        for uri in (LEDGER, ORDER):
            await call(first.address, "change", uri=uri)
        await peer.updated(ORDER)
        assert LEDGER not in peer.updates


@pytest.mark.parametrize("interval", [0.05, 60])
async def test_a_session_that_stepped_up_after_its_stream_opened_misses_nothing(interval):
    server = make(limits=Limits(recheck_interval=interval))
    async with serving(server.asgi()) as address, peer_of("http-session", address, "ada") as peer:
        await peer.open_stream()
        peer.headers |= bearer("ada:books")
        await peer.subscribe(LEDGER)
        server.notify_updated("ledger://2", parents=[LEDGER])
        await peer.ended()
        await peer.open_stream()
        await peer.updated(LEDGER)
        server.notify_updated("ledger://3", parents=[LEDGER])
        await peer.updated("ledger://3")


async def test_an_sse_stream_is_checked_with_the_token_of_its_last_post():
    async with shop() as (server, users, address), peer_of("sse", address, "ada:") as peer:
        peer.headers |= bearer("ada:books")
        await peer.subscribe(LEDGER)
        users.disabled.add("ada:")
        await some_rechecks(lambda: users.checks)
        server.notify_updated(LEDGER)
        await peer.updated(LEDGER)
        users.disabled.add("ada:books")
        await peer.ended()


async def test_a_check_that_hangs_does_not_keep_the_next_uri_from_its_own(monkeypatch):
    monkeypatch.setattr("mcpwire._runtime.rechecks._CHECK_SECONDS", 0.1)
    server = Server("shop", limits=OFTEN)

    @server.on_subscribe
    async def hook(uri, ctx):
        is_check = ctx.request_id is None
        if is_check and uri == ORDER:
            await asyncio.Event().wait()
        return not is_check

    async with serving(server.asgi()) as address, Peer("ws-session", address) as peer:
        await peer.subscribe(ORDER, LEDGER)
        assert (await peer.heard(ENDED))["params"]["uri"] == LEDGER


@pytest.mark.parametrize("way", WAYS)
async def test_a_caller_whom_an_optional_login_no_longer_names_is_shut_out(way):
    app, server, state, checks = FastAPI(), Server("shop", limits=OFTEN), ["known"], []

    async def user():
        checks.append(None)
        if state[0] == "down":
            raise HTTPException(503)
        return AccessToken(subject="ada") if state[0] == "known" else None

    server.mount(app, dependencies=[Depends(user)], identify=True)
    async with serving(app) as address, Peer(way, address) as peer:
        await peer.subscribe(ORDER)
        state[0] = "down"
        await some_rechecks(lambda: len(checks))
        server.notify_updated(ORDER)
        await peer.updated(ORDER)
        state[0] = "disabled"
        await peer.ended()


def guarded_by(kind, check):
    """A server whose subscriptions pass through `check`, which raises or returns False."""
    server = Server("shop", limits=OFTEN)

    async def guard():
        if await check() is False:
            raise HTTPException(403, "Not yours")

    async def visible(ctx):
        return await check() is not False

    options = {"guard": {"dependencies": [Depends(guard)]}, "rule": {"visible": visible}}
    server.add_resource(ORDER, lambda: "ada", **options.get(kind, {}))
    if kind in ("hook", "catch-all"):

        @server.on_subscribe
        async def hook(uri, ctx):
            return await check()

    if kind == "catch-all":
        server.exception_handler(Exception)(lambda ctx, error: "Something went wrong")
    if kind == "middleware":

        @server.middleware
        async def layer(ctx, call_next):
            if "subscri" in ctx.method and await check() is False:
                raise ToolError("Not yours")
            return await call_next(ctx)

    return server


@pytest.mark.parametrize("way", ["http", "http-session", "ws-session"])
@pytest.mark.parametrize("kind", ["hook", "guard", "rule", "middleware", "catch-all"])
async def test_a_check_that_fails_ends_nothing_and_one_that_refuses_does(way, kind):
    verdict, checks = [True], []

    async def check():
        checks.append(None)
        if verdict[0] is None:
            raise RuntimeError("The database is down")
        return verdict[0]

    server = guarded_by(kind, check)
    async with serving(server.asgi()) as address, Peer(way, address) as peer:
        await peer.subscribe(ORDER)
        verdict[0] = None
        await some_rechecks(lambda: len(checks))
        server.notify_updated(ORDER)
        await peer.updated(ORDER)
        verdict[0] = False
        said = (
            await peer.reply(peer.listen) if way == "http" else (await peer.heard(ENDED))["params"]
        )
        assert said["error"]["code"] == FORBIDDEN
        assert server.stats()["subscriptions"] == 0


@pytest.mark.parametrize("way", WAYS)
async def test_the_apps_guard_runs_again_and_what_it_set_is_there_for_hooks(way):
    app, server = FastAPI(), Server("shop", limits=OFTEN)
    tenant, seen, is_welcome = contextvars.ContextVar("tenant"), [], [True]

    async def signed_in():
        if not is_welcome[0]:
            raise HTTPException(401)
        tenant.set("acme")

    @server.on_subscribe
    async def hook(uri: str, ctx: Context):
        seen.append((tenant.get(), ctx.headers["x-team"]))

    server.mount(app, dependencies=[Depends(signed_in)], identify=True)
    async with serving(app) as address, Peer(way, address, headers={"x-team": "red"}) as peer:
        await peer.subscribe(ORDER)
        await some_rechecks(lambda: len(seen))
        is_welcome[0] = False
        await peer.ended()
    assert set(seen) == {("acme", "red")}


async def test_a_check_has_the_meta_of_the_subscription_and_uses_no_rate_limit():
    limit, seen = RateLimit("2/hour", methods=["resources/subscribe"]), []
    server = Server("shop", limits=OFTEN, middleware=[limit])
    server.on_subscribe(lambda uri, ctx: seen.append(ctx.meta.get("key")))
    async with serving(server.asgi()) as address, Peer("ws-session", address) as peer:
        params = {"uri": ORDER, "_meta": {"key": "k"}}
        await peer.request("resources/subscribe", params)
        await some_rechecks(lambda: len(seen))
        assert "result" in await peer.request("resources/subscribe", params)
    assert set(seen) == {"k"}


async def test_a_lowlevel_subscription_handler_hears_only_of_real_subscriptions():
    users, heard = Users(), []
    server = lowlevel.Server("shop", token_verifier=users, limits=OFTEN)

    @server.subscribe_resource()
    async def subscribed(uri):
        heard.append(str(uri))

    async with serving(server.asgi()) as address, peer_of("ws-session", address, "ada") as peer:
        await peer.subscribe(ORDER)
        await some_rechecks(lambda: users.checks)
        server.notify_updated(f"{ORDER}/7", parents=[ORDER])
        await peer.updated(ORDER)
    assert heard == [ORDER]
