"""What a server can do to a page that is following it."""

import json

import pytest
from playwright.async_api import expect
from pydantic import BaseModel

from mcpwire import Limits
from tests.browser.app import OPERATOR, TOKEN, Tokens, build
from tests.browser.support import EVENTS, FOLLOW, connected, entry, press, sign_in
from tests.support import serving, until

pytestmark = pytest.mark.anyio


async def test_a_change_to_a_child_or_another_spelling_rereads_what_is_followed(page):
    async with connected(page, server := build()):
        await page.evaluate(FOLLOW.replace("value://a", "value://a%20b"))
        await page.wait_for_function("seen.length")
        server.values["a b"] = 4
        server.notify_updated("value://child", parents=["value://a%20b"])
        await page.wait_for_function("seen.at(-1) === 4")
        server.values["a b"] = 5
        server.notify_updated("value://a b")
        await page.wait_for_function("seen.at(-1) === 5")


async def test_a_revoked_page_goes_on_only_if_it_has_another_token(page):
    server = build(token_verifier=Tokens())
    options = f"{{ token: () => window.token ?? {json.dumps(TOKEN)} }}"
    async with connected(page, server, options):
        await page.evaluate(FOLLOW)
        await page.wait_for_function("seen.length")
        await page.evaluate(f"window.token = '{OPERATOR}'")
        server.values["a"] = 4
        await server.revoke("ada")
        await page.wait_for_function("seen.at(-1) === 4")
        await server.revoke("olga")
        await page.wait_for_function("mcp.state === 'unauthorized' && errors.at(-1).ended")


async def test_events_go_on_with_a_new_token_when_the_old_one_fails_a_check(page):
    class Lapsing(Tokens):
        lapsed = None

        async def verify_token(self, token):
            return None if token == self.lapsed else await super().verify_token(token)

    server = build(token_verifier=(tokens := Lapsing()), limits=Limits(recheck_interval=0.1))
    options = f"{{ token: () => states.length ? '{OPERATOR}' : {json.dumps(TOKEN)} }}"
    async with connected(page, server, options):
        await page.evaluate(EVENTS, {})
        await until(lambda: server.stats()["subscriptions"])
        tokens.lapsed = TOKEN
        await page.wait_for_function("states.length > 2")
        await page.evaluate("mcp.call('count', { number: 7 })")
        await page.wait_for_function("seen.join() === '7'")


async def test_events_end_when_the_caller_loses_the_right_to_them(page):
    server, allowed = build(limits=Limits(recheck_interval=0.1)), [True]

    @server.event("guarded", on_subscribe=lambda arguments, ctx: allowed[0])
    class Guarded(BaseModel):
        number: int

    async with connected(page, server):
        await page.evaluate(EVENTS, {"name": "guarded"})
        await until(lambda: server.stats()["subscriptions"])
        allowed[0] = False
        await page.wait_for_function("errors[0]?.code === -32024 && errors[0].ended")


async def test_a_follow_that_is_lost_ends_by_its_error_with_no_notice_and_alone(page):
    server, allowed = build(limits=Limits(recheck_interval=0.1)), ["value://a", "value://b"]
    server.on_subscribe(lambda uri, ctx: uri in allowed)
    heard = []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda it: heard.append(it)))
    async with connected(page, server):
        await page.evaluate(f"{FOLLOW}; {FOLLOW.replace('://a', '://b')}")
        await page.wait_for_function("seen.length === 2")
        allowed.pop()
        await page.wait_for_function("errors[0]?.ended")
        server.values.update(a=1, b=2)
        server.notify_all_updated()
        await page.wait_for_function("seen.join() === '0,0,1' && errors.length === 1")
    assert not any("subscription_ended" in frame for frame in heard)


async def test_the_console_says_why_a_subscription_ended_and_signs_a_revoked_caller_out(page):
    server = build(console=True, token_verifier=Tokens(), limits=Limits(recheck_interval=0.1))
    allowed = {"value://a"}
    server.on_subscribe(lambda uri, ctx: uri in allowed)
    async with serving(server.asgi()) as address:
        await page.goto(f"http://{address}/")
        await sign_in(page, TOKEN)
        value = await press(await entry(page, "value://{name}", name="a"), "Follow")
        await expect(value.locator("pre")).to_have_text("0")
        allowed.clear()
        await expect(value.get_by_role("status")).to_have_text("Ended by the server")
        await expect(value.get_by_role("alert")).to_contain_text("value://a")

        await server.revoke("ada")
        await expect(page.locator("#state")).to_have_text("Not signed in")
        assert await page.locator(".entry").count() == 0


async def test_a_listen_that_loses_one_of_its_resources_ends_and_says_which(page):
    server, allowed = build(limits=Limits(recheck_interval=0.1)), ["value://a", "value://b"]
    server.on_subscribe(lambda uri, ctx: uri in allowed)
    listen = """(resourceSubscriptions) => void mcp.listen({ resourceSubscriptions },
      (method, { uri }) => seen.push([method, uri]), { onError })"""
    async with connected(page, server):
        await page.evaluate(listen, allowed)
        await until(lambda: server.stats()["subscriptions"] == 2)
        allowed.pop()
        await page.wait_for_function("errors[0]?.ended && errors[0].message.includes('value://b')")
        assert await page.evaluate("seen.length") == 1
        await until(lambda: server.stats()["subscriptions"] == 0)


async def test_the_console_names_the_revision_that_a_server_lacks(page):
    async with serving(build(console=True, revisions=["2025-11-25"]).asgi()) as address:
        await page.goto(f"http://{address}/")
        await expect(page.locator("#problem")).to_contain_text("needs MCP revision 2026-07-28")
        await expect(page.locator("#problem")).to_contain_text("2025-11-25")
        await expect(page.locator("#state")).to_have_text("Closed")
