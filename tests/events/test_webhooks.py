"""Webhooks, delivered only to a receiver of our own on loopback."""

import asyncio
import base64
import contextlib
import re
import time
from datetime import datetime

import httpx2
import pytest
from standardwebhooks import Webhook, WebhookVerificationError
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse

from mcpwire import Client, Context, Depends, Limits, Server
from mcpwire._events.webhooks.addresses import is_allowed
from mcpwire.auth import AccessToken, StaticToken
from mcpwire.events import new_webhook_secret
from tests.events import app
from tests.events.support import (
    NAME,
    SECRET,
    bearer,
    drain,
    numbers,
    order,
    poll,
    receiving_app,
    refusal,
)
from tests.support import PATIENCE, free_port, serving, until

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def shop(storage=(), server=None, **limits):
    """The server, and clients signed in as ada and as bob."""
    limits = Limits(**{"webhook_retry_delay": 0.002} | limits)
    server = server or app.make(token_verifier=app.Names(), limits=limits, **dict(storage))
    async with (
        serving(server.asgi()) as address,
        Client(f"http://{address}/mcp", headers=bearer("ada")) as ada,
        Client(f"http://{address}/mcp", headers=bearer("bob")) as bob,
    ):
        yield server, ada, bob


async def subscribe(client, params):
    return await client.request("events/subscribe", params)


async def refreshed_until(client, params, condition):
    async with asyncio.timeout(PATIENCE):
        while not condition(result := await subscribe(client, params)):
            await asyncio.sleep(0.02)
    return result


def seconds_left(result):
    return datetime.fromisoformat(result["refreshBefore"]).timestamp() - time.time()


async def test_a_subscription_is_verified_signed_refreshed_and_ended(receiver, storage):
    params = receiver.params("/hook?team=a#never-sent", arguments={"customer": "ada"})
    async with shop(storage) as (server, ada, _):
        assert (await ada.list_events()).events[0].delivery == ["poll", "push", "webhook"]
        first = await subscribe(ada, params)
        [challenge] = receiver.posts
        assert challenge.verify()["type"] == "verification"
        assert re.fullmatch(r"msg_verification_\w{32}", challenge.headers["webhook-id"])
        await server.emit(order(0, "bob"))
        await server.emit(order(1, note="é\u2028"), event_id="evt 1\r\n")
        await server.emit(order(2, "bob"))
        await receiver.has([1])
        post = receiver.posts[1]
        assert post.verify()["eventId"] == "evt 1\r\n" and post.path == "/hook"
        assert post.headers["x-mcp-subscription-id"] == first["id"]
        assert post.headers["content-type"] == "application/json"
        assert re.fullmatch(r"msg_\w{32}", post.headers["webhook-id"])
        assert numbers((await drain(ada, post.body["cursor"]))[0]) == [2]

        end = (await poll(ada))["cursor"]
        params["cursor"] = first["cursor"]
        again = await refreshed_until(ada, params, lambda result: result["cursor"] == end)
        assert (again["id"], again["truncated"]) == (first["id"], False)
        status = again["deliveryStatus"]
        assert status["active"] and status["lastError"] is None and status["lastDeliveryAt"]

        assert (await ada.request("events/unsubscribe", params))["resultType"] == "complete"
        error = await refusal(ada.request("events/unsubscribe", params))
        assert (error.code, error.data) == (-32023, {"kind": "subscription"})
        await subscribe(ada, receiver.params("/other"))
        await server.emit(order(3))
        await receiver.has([3], "/other")
        assert receiver.accepted("/hook") == [1]


async def test_a_user_whom_the_app_names_owns_their_webhook(receiver, storage):
    def signed_in(ctx: Context):
        return AccessToken(subject=ctx.headers["authorization"])

    web, server = Starlette(), app.make(**storage)
    server.mount(web, dependencies=[Depends(signed_in)])
    async with (
        serving(web) as address,
        Client(f"http://{address}/mcp", headers=bearer("ada")) as ada,
        Client(f"http://{address}/mcp", headers=bearer("bob")) as bob,
    ):
        await subscribe(ada, receiver.params())
        assert (await refusal(bob.request("events/unsubscribe", receiver.params()))).code == -32023
        await server.emit(order(1))
        await receiver.has([1])
        await ada.request("events/unsubscribe", receiver.params())


async def test_the_key_is_the_principal_the_url_and_the_arguments(receiver):
    both = {"customer": "ada", "number": 1}
    async with shop() as (server, ada, bob):
        own = await subscribe(ada, receiver.params(arguments=both))
        same = await subscribe(ada, receiver.params(arguments={"number": 1.0, "customer": "ada"}))
        wider = await subscribe(ada, receiver.params())
        assert len(receiver.of_type("verification")) == 1
        assert (await refusal(bob.request("events/unsubscribe", receiver.params()))).code == -32023
        theirs = await subscribe(bob, receiver.params(arguments=both))
        assert len(receiver.of_type("verification")) == 2
        assert own["id"] == same["id"] and len({own["id"], wider["id"], theirs["id"]}) == 3
        await server.emit(order(1))
        await until(lambda: receiver.accepted() == [1, 1, 1])
    assert len({post.headers["webhook-id"] for post in receiver.posts}) == 5


async def test_a_webhook_needs_a_principal(receiver):
    async with Client(app.make()) as nobody:
        for method in ("events/subscribe", "events/unsubscribe"):
            assert (await refusal(nobody.request(method, receiver.params()))).code == -32024
    async with (
        serving(app.make(token_verifier=StaticToken("t")).asgi()) as address,
        Client(f"http://{address}/mcp", headers=bearer("t")) as holder,
    ):
        assert (await subscribe(holder, receiver.params()))["id"].startswith("sub_")


async def test_a_bad_delivery_is_refused_before_anything_is_sent(receiver):
    def secret(size):
        return "whsec_" + base64.b64encode(b"k" * size).decode()

    url = receiver.url
    urls = [url.replace("https", "http"), url.replace("//", "//user:pass@"), url + "/" + "x" * 3000]
    urls += [
        url + "/\r\nX: 1",
        url + "99999",
        "https://",
        "https:///x",
        "https://[::1",
        "",
        5,
        None,
    ]
    secrets = [secret(23), secret(65), secret(32)[6:], "whsec_" + "!" * 44, "whsec_é", "", 5, None]
    good = receiver.params()["delivery"]
    wrong = [good | {"url": each} for each in urls] + [good | {"secret": each} for each in secrets]
    async with shop() as (_, ada, _):
        for delivery in (*wrong, None, []):
            error = await refusal(subscribe(ada, receiver.params(delivery=delivery)))
            assert error.code == -32602, delivery
        error = await refusal(subscribe(ada, receiver.params(delivery=good | {"mode": "push"})))
        assert (error.code, receiver.posts) == (-32026, [])
        for fine in (secret(24), secret(64), secret(32).rstrip("=")):
            await subscribe(ada, receiver.params(secret=fine))


@pytest.mark.parametrize(
    "answer",
    [
        200,
        404,
        500,
        JSONResponse({"challenge": "a secret page"}),
        JSONResponse({"challenge": "é"}),
        JSONResponse({"challenge": 5}),
        JSONResponse(["x" * 100_000]),
        RedirectResponse("/elsewhere", 307),
    ],
)
async def test_an_endpoint_that_does_not_echo_gets_nothing(receiver, answer):
    receiver.echoes, receiver.answer = False, lambda post: answer
    async with shop() as (_, ada, _):
        error = await refusal(subscribe(ada, receiver.params()))
        assert (error.code, error.data) == (-32027, {"reason": "challenge_failed"})
        assert "secret page" not in error.message
        assert (await refusal(ada.request("events/unsubscribe", receiver.params()))).code == -32023
    assert [post.path for post in receiver.posts] == ["/hook"]


async def test_an_endpoint_that_cannot_be_reached_is_told_by_category(receiver, monkeypatch):
    async def reason(url):
        params = receiver.params()
        params["delivery"]["url"] = url
        return (await refusal(subscribe(ada, params))).data["reason"]

    async def say_nothing(reader, writer):
        with contextlib.closing(writer):
            await reader.read()
            hung_up.set()

    hung_up = asyncio.Event()
    monkeypatch.delenv("SSL_CERT_FILE")
    async with shop() as (_, ada, _), await asyncio.start_server(say_nothing, "127.0.0.1") as mute:
        assert await reason(f"https://127.0.0.1:{free_port()}") == "connection_refused"
        assert await reason(receiver.url) == "tls_error"
        assert await reason(f"https://127.0.0.1:{mute.sockets[0].getsockname()[1]}") == "timeout"
        await asyncio.wait_for(hung_up.wait(), 5)


async def test_loopback_is_refused_unless_its_host_is_listed(https, monkeypatch, caplog):
    def note(reader, writer):
        callers.append(writer)
        writer.close()

    callers = []
    monkeypatch.setenv("MCPWIRE_WEBHOOK_PRIVATE_HOSTS", "another.example")
    async with shop() as (_, ada, _), await asyncio.start_server(note, "127.0.0.1") as canary:
        literals, names = ["127.0.0.1", "[::ffff:127.0.0.1]"], ["localhost", "127.1", "2130706433"]
        for host in (*literals, *names):
            url = f"https://{host}:{canary.sockets[0].getsockname()[1]}/"
            params = {"name": NAME, "delivery": {"url": url, "secret": SECRET}}
            error = await refusal(subscribe(ada, params))
            assert error.code == (-32602 if host in literals else -32027)
    assert not callers and "MCPWIRE_WEBHOOK_PRIVATE_HOSTS" in caplog.text


PUBLIC = "8.8.8.8 1.1.1.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808"
PRIVATE = """127.0.0.1 127.9.9.9 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 100.64.0.1 ::1
    fd12::1 ::ffff:10.0.0.1 ::ffff:127.0.0.1 64:ff9b::a00:1"""
NEVER = """0.0.0.0 0.1.2.3 169.254.169.254 ::ffff:169.254.169.254 168.63.129.16 192.0.0.192
    192.0.2.1 192.88.99.1 198.18.0.1 198.51.100.1 203.0.113.1 224.0.0.1 240.0.0.1 255.255.255.255
    :: ::7f00:1 fe80::1 fe80::1%eth0 fec0::1 ff02::1 ff0e::1 2001::1 2001:db8::1 2002:7f00:1::
    3fff::1 5f00::1 100::1 64:ff9b:1::1 64:ff9b::a9fe:a9fe 100.100.100.200 fd00:ec2::254"""


@pytest.mark.parametrize(
    ("addresses", "unlisted", "listed"),
    [(PUBLIC, True, True), (PRIVATE, False, True), (NEVER, False, False)],
    ids=["public", "private", "never"],
)
def test_the_address_check(addresses, unlisted, listed):
    for address in addresses.split():
        assert is_allowed(address, "hooks.example", ["other.example"]) == unlisted, address
        assert is_allowed(address, "hooks.example", ["Hooks.Example"]) == listed, address


async def test_a_new_secret_is_used_beside_the_old(receiver, storage):
    new = new_webhook_secret()
    async with shop(storage) as (server, ada, _):
        for secret in (SECRET, new, new):
            await subscribe(ada, receiver.params(secret=secret))
        await server.emit(order(1))
        await receiver.has([1])
    post = receiver.posts[-1]
    assert post.verify(new) == post.verify(SECRET)
    assert len(post.headers["webhook-signature"].split()) == 2
    with pytest.raises(WebhookVerificationError):
        post.verify(new_webhook_secret())


async def test_the_ttl_is_clamped_and_a_lapsed_subscription_resumes_by_cursor(receiver, storage):
    longest = 3600 if storage else 900
    async with shop(storage) as (server, ada, _):
        for asked, granted in ((None, longest), (10**20, longest), (60_000, 60), (-5, 1)):
            result = await subscribe(ada, receiver.params(ttlMs=asked))
            assert granted - 5 < seconds_left(result) <= granted
        await subscribe(ada, receiver.params("/other"))
        await asyncio.sleep(seconds_left(result) + 0.1)
        await server.emit(order(1))
        await receiver.has([1], "/other")
        assert receiver.accepted("/hook") == []
        again = await subscribe(ada, receiver.params(cursor=result["cursor"]))
        assert (again["id"], again["truncated"]) == (result["id"], False)
        await receiver.has([1], "/hook")


async def test_a_gap_at_the_start_is_told_until_the_client_has_moved_on(receiver):
    async with shop(max_logged_events=2) as (server, ada, _):
        start = (await poll(ada))["cursor"]
        for number in range(4):
            await server.emit(order(number))
        for _ in range(2):
            result = await subscribe(ada, receiver.params(cursor=start))
            assert result["truncated"]
        assert not (await subscribe(ada, receiver.params(cursor=result["cursor"])))["truncated"]
        await receiver.has([2, 3])


async def test_a_failing_event_holds_the_watermark_and_no_other_event(receiver, storage):
    failing = {1}
    receiver.answer = lambda post: 503 if post.body["data"]["number"] in failing else 200
    async with shop(storage, webhook_retry_delay=0.5) as (server, ada, _):
        await subscribe(ada, receiver.params())
        for number in range(1, 201):
            await server.emit(order(number))
        await receiver.has(range(2, 201))
        status = await subscribe(ada, receiver.params())
        cursors = {post.body["cursor"] for post in receiver.of_type(None) if post.status == 200}
        for cursor in cursors | {status["cursor"]}:
            assert numbers((await poll(ada, cursor))["events"])[0] == 1
        failing.clear()
        await receiver.has([1])
    tries = [post for post in receiver.of_type(None) if post.verify()["data"]["number"] == 1]
    assert len(tries) > 1 and len({post.headers["webhook-id"] for post in tries}) == 1
    assert receiver.accepted() == list(range(1, 201))


async def test_what_is_given_up_is_told_as_a_gap_unless_it_was_declined(receiver):
    statuses = {1: 410, 2: 413, 3: 500}
    receiver.answer = lambda post: statuses.get(post.body.get("data", {}).get("number"), 200)
    async with shop() as (server, ada, _):
        await subscribe(ada, receiver.params())
        for number, gaps in ((1, 0), (2, 1), (3, 2)):
            await server.emit(order(number))
            await server.emit(order(10 * number))
            await receiver.has([10 * number])
            await until(lambda gaps=gaps: len(receiver.of_type("gap")) == gaps)
        end = (await poll(ada))["cursor"]
        result = await refreshed_until(ada, receiver.params(), lambda r: r["cursor"] == end)
    assert sorted(numbers(p.body for p in receiver.of_type(None))) == [1, 2, *[3] * 5, 10, 20, 30]
    gap = receiver.of_type("gap")[0]
    assert gap.headers["webhook-id"].startswith("msg_gap_") and [*gap.verify()] == [
        "type",
        "cursor",
    ]
    assert not result["truncated"]


async def test_a_gap_that_the_endpoint_refuses_holds_the_cursor_until_a_refresh(receiver, storage):
    receiver.answer = lambda post: 200 if post.body.get("data", {}).get("number") == 2 else 413
    async with shop(storage) as (server, ada, _):
        start = (await subscribe(ada, receiver.params()))["cursor"]
        await server.emit(order(1))
        await until(lambda: receiver.of_type("gap"))
        await server.emit(order(2))
        await receiver.has([2])
        assert receiver.posts[-1].body["cursor"] == start
        old = receiver.params(cursor=start)
        await refreshed_until(ada, old, lambda result: result["truncated"])
        # As if that answer had been lost.
        told = await subscribe(ada, old)
        assert told["truncated"] and told["cursor"] != start
        assert not (await subscribe(ada, receiver.params(cursor=told["cursor"])))["truncated"]


async def test_a_loss_after_a_gap_message_went_out_gets_another(receiver):
    release = asyncio.Event()

    async def answer(post):
        if "data" in post.body:
            return 413
        await release.wait()
        return 200

    receiver.answer = answer
    async with shop() as (server, ada, _):
        await subscribe(ada, receiver.params())
        await server.emit(order(1))
        await until(lambda: receiver.of_type("gap"))
        await server.emit(order(2))
        await until(lambda: receiver.posts[-1].status == 413)
        await subscribe(ada, receiver.params())
        release.set()
        await until(lambda: len(receiver.of_type("gap")) == 2)


async def test_a_refresh_during_the_retries_does_not_cost_the_event(receiver):
    receiver.answer = lambda post: 503
    async with shop(webhook_retry_delay=0.01) as (server, ada, _):
        await subscribe(ada, receiver.params())
        await server.emit(order(1))
        await until(lambda: len(receiver.posts) > 2)
        await subscribe(ada, receiver.params())
        await until(lambda: sum(post.status == 503 for post in receiver.posts) == 5)
        receiver.answer = lambda post: 200
        await refreshed_until(ada, receiver.params(), lambda _: receiver.accepted() == [1])
    assert not receiver.of_type("gap")


async def test_a_failing_endpoint_holds_about_a_mebibyte_of_events(receiver):
    receiver.answer = lambda post: 503
    async with shop() as (server, ada, _):
        await subscribe(ada, receiver.params())
        for number in range(20):
            await server.emit(order(number, note="x" * 250_000))
        await until(lambda: len(receiver.posts) > 25)
    assert set(numbers(post.body for post in receiver.of_type(None))) == set(range(5))


async def test_a_replacement_s_match_applies_to_a_webhook_at_once(receiver):
    async with shop() as (server, ada, _):
        await subscribe(ada, receiver.params())
        options = {"filters": ["customer", "number"], "match": lambda event: event.number > 1}
        server.event(NAME, replace=True, **options)(app.Order)
        for number in (1, 2):
            await server.emit(order(number))
        end = (await poll(ada))["cursor"]
        await refreshed_until(ada, receiver.params(), lambda result: result["cursor"] == end)
    assert receiver.accepted() == [2]


async def test_an_endpoint_that_is_down_is_suspended_and_loses_nothing(receiver, storage):
    receiver.answer = lambda post: RedirectResponse("/elsewhere", 307)
    async with shop(storage) as (server, ada, _):
        first = await subscribe(ada, receiver.params())
        for number in range(100):
            await server.emit(order(number))
        await until(lambda: sum(post.status == 307 for post in receiver.posts) == 64 * 5)
        # Time for an attempt too many, and for the last answers to be read.
        await asyncio.sleep(1)
        assert len(receiver.posts) == 1 + 64 * 5
        receiver.answer = lambda post: 200
        result = await subscribe(ada, receiver.params())
        status = result["deliveryStatus"]
        assert (status["active"], status["lastError"]) == (False, "http_4xx")
        assert status["failedSince"] and result["cursor"] == first["cursor"]
        await receiver.has(range(100))
    assert {post.path for post in receiver.posts} == {"/hook"} and not receiver.of_type("gap")


async def test_a_slow_endpoint_that_the_log_outruns_is_sent_a_gap_and_delays_no_other(receiver):
    release = asyncio.Event()

    async def answer(post):
        if post.path != "/quick":
            await release.wait()
        return 200

    receiver.answer = answer
    async with shop(max_logged_events=10, max_event_bytes=2**20) as (server, ada, _):
        for path in ("/slow", "/quick"):
            await subscribe(ada, receiver.params(path))
        for number in range(100):
            await server.emit(order(number, note="x" * 100_000 * (number >= 64)))
            await until(lambda number=number: number in receiver.accepted("/quick")[-1:])
        assert receiver.accepted("/slow") == []
        release.set()
        await receiver.has([*range(64), *range(90, 100)], "/slow")
        await until(lambda: receiver.of_type("gap"))
    assert [post.path for post in receiver.of_type("gap")] == ["/slow"]


async def test_the_subscriptions_of_a_principal_are_bounded(receiver, storage):
    async with shop(storage, max_webhooks=3) as (_, ada, bob):
        attempts = (subscribe(ada, receiver.params(arguments={"number": n})) for n in range(6))
        outcomes = await asyncio.gather(*attempts, return_exceptions=True)
        refused = [each.data for each in outcomes if isinstance(each, Exception)]
        assert refused == [{"limit": "subscriptions", "max": 3}] * 3
        assert (await refusal(subscribe(ada, receiver.params("/new")))).code == -32025
        assert len(receiver.posts) == 1
        held = next(n for n, each in enumerate(outcomes) if not isinstance(each, Exception))
        await subscribe(ada, receiver.params(arguments={"number": held}))
        await subscribe(bob, receiver.params())
        await ada.request("events/unsubscribe", receiver.params(arguments={"number": held}))
        await subscribe(ada, receiver.params("/new"))


async def test_the_failed_verifications_of_a_host_are_bounded(receiver, storage):
    async def codes(client, count):
        attempts = (refusal(subscribe(client, receiver.params(f"/{n}"))) for n in range(count))
        return sorted(error.code for error in await asyncio.gather(*attempts))

    async with shop(storage, max_failed_verifications=5) as (_, ada, bob):
        await asyncio.gather(*(subscribe(ada, receiver.params(f"/good{n}")) for n in range(20)))
        receiver.echoes = False
        assert await codes(ada, 10) == [-32027] * 3 + [-32025] * 7
        assert await codes(bob, 10) == [-32027] * 2 + [-32025] * 8
    assert len(receiver.posts) == 25


async def test_a_removed_type_terminates_its_webhooks(receiver, storage):
    async with shop(storage) as (server, ada, _):
        await subscribe(ada, receiver.params())
        server.remove_event(NAME)
        await until(lambda: receiver.of_type("terminated"))
        error = receiver.posts[-1].verify()["error"]
        assert (error["code"], error["data"]) == (-32023, {"kind": "event"})
        assert (await refusal(subscribe(ada, receiver.params()))).code == -32023
        await ada.call_tool("restore")
        assert "deliveryStatus" not in await subscribe(ada, receiver.params())
        await server.emit(order(1))
        await receiver.has([1])


async def test_a_webhook_is_confined_and_checked_again_at_each_refresh(receiver):
    server, teams = Server("shop", token_verifier=app.Names()), {"ada": "red"}
    server.event(
        NAME,
        confine=lambda ctx: {"customer": teams[ctx.access_token.subject]},
        on_subscribe=lambda arguments, ctx: ctx.access_token.subject in teams,
    )(app.Order)
    async with shop(server=server) as (_, ada, _):
        for first, team in ((0, "red"), (2, "blue")):
            teams["ada"] = team
            await subscribe(ada, receiver.params())
            await server.emit(order(first, "red"))
            await server.emit(order(first + 1, "blue"))
            await receiver.has([first + (team == "blue")])
            end = (await poll(ada))["cursor"]
            await refreshed_until(ada, receiver.params(), lambda r, end=end: r["cursor"] == end)
        teams.clear()
        assert (await refusal(subscribe(ada, receiver.params()))).code == -32024
        await until(lambda: receiver.of_type("terminated"))
    assert receiver.accepted() == [0, 3]


async def test_the_client_keeps_a_webhook_alive_for_a_fastapi_route(https):
    deliveries, gaps = [], []
    async with https(receiving_app(deliveries)) as address, shop() as (server, ada, _):
        options = {"url": f"https://{address}/hook", "secret": SECRET, "ttl": 2}
        async with ada.webhook(
            NAME, cursor="lost", on_gap=lambda: gaps.append(1), **options
        ) as hook:
            await asyncio.sleep(2.2)
            await server.emit(order(1))
            await until(lambda: deliveries[-1].event)
            assert deliveries[-1].subscription_id == hook.id and gaps == [1]
            assert deliveries[-1].event.data["number"] == 1
            await until(lambda: hook.cursor == deliveries[-1].cursor and hook.status["active"])
        gone = ada.request(
            "events/unsubscribe", {"name": NAME, "delivery": {"url": options["url"]}}
        )
        assert (await refusal(gone)).code == -32023
        async with ada.webhook(NAME, **options) as hook:
            server.remove_event(NAME)
            assert (await refusal(hook.wait())).code == -32023
            await until(lambda: deliveries[-1].error and deliveries[-1].error.code == -32023)


async def test_the_helper_takes_only_what_is_genuine():
    def signed(body, secret=SECRET, age=0):
        when = datetime.fromtimestamp(time.time() - age).astimezone()
        signature = "v1a,other " + Webhook(secret).sign("msg_1", when, body)
        headers = {"webhook-id": "msg_1", "webhook-timestamp": str(int(when.timestamp()))}
        return {"content": body, "headers": headers | {"webhook-signature": signature}}

    deliveries, gap = [], '{"type": "gap", "cursor": "c"}'
    cases = [
        (signed(gap, new_webhook_secret()), 401),
        (signed(gap, age=400), 401),
        (signed(gap, age=-400), 401),
        (signed(gap) | {"content": gap + " "}, 401),
        ({"content": gap}, 401),
        (signed("[1]"), 400),
        (signed('{"name": 5}'), 400),
        (signed("x" * (2**20 + 1)), 413),
        (signed(gap), 200),
    ]
    async with serving(receiving_app(deliveries)) as address, httpx2.AsyncClient() as http:
        for sent, status in cases:
            assert (await http.post(f"http://{address}/hook", **sent)).status_code == status
    assert [(each.gap, each.cursor, each.event) for each in deliveries] == [(True, "c", None)]
