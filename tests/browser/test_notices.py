"""What a server can do to a page's subscriptions, played by a stand-in for its socket."""

import json

import pytest
from playwright.async_api import expect

from tests.browser.app import build
from tests.browser.support import entry, load_client, press
from tests.support import serving, until

pytestmark = pytest.mark.anyio

FOLLOW = "void mcp.follow('value://a', ([{ text }]) => seen.push(+text), { onError })"
ENDED = "notifications/mcpwire/subscription_ended"
LOST = {"code": -31003, "message": "No longer yours", "data": {"uri": "value://a"}}


class Between:
    """Passes a page's frames on to the real server, and can add its own."""

    def __init__(self):
        self.listens = []

    def carry(self, socket):
        self.socket, server = socket, socket.connect_to_server()

        def sent(frame):
            if "resourceSubscriptions" in frame:
                self.listens.append(json.loads(frame)["id"])
            server.send(frame)

        socket.on_message(sent)

    def notify(self, method, **params):
        params["_meta"] = {"io.modelcontextprotocol/subscriptionId": self.listens[-1]}
        self.socket.send(json.dumps({"jsonrpc": "2.0", "method": method, "params": params}))


@pytest.fixture
async def following(page):
    server, between = build(console=True), Between()
    await page.route_web_socket("**/mcp", lambda socket: between.carry(socket))
    async with serving(server.asgi()) as between.address:
        await load_client(page, between.address)
        await page.evaluate(f"start(); {FOLLOW}")
        await page.wait_for_function("seen.length")
        yield server, between


async def test_a_notice_of_a_child_rereads_what_is_followed(page, following):
    server, between = following
    server.values["a"] = 4
    between.notify("notifications/resources/updated", uri="value://a/child")
    await page.wait_for_function("seen.at(-1) === 4")


@pytest.mark.parametrize("code", [1001, 1008])
async def test_a_closed_socket_is_replaced_and_the_value_read_again(page, following, code):
    server, between = following
    server.values["a"] = 4
    await between.socket.close(code=code, reason="Go")
    await page.wait_for_function("seen.at(-1) === 4")
    assert await page.evaluate("[states[1], errors]") == [["reconnecting", "Go"], []]


async def test_an_ended_subscription_is_reported_and_not_made_again(page, following):
    server, between = following
    between.notify(ENDED, uri="value://a", error=LOST)
    await until(lambda: server.stats()["subscriptions"] == 0)
    await between.socket.close(code=1001)
    await page.wait_for_function("states.length === 3")
    await page.evaluate("mcp.call('pid')")
    errors = "errors.map(({ code, message, data, ended }) => ({ code, message, data, ended }))"
    assert await page.evaluate(errors) == [LOST | {"ended": True}] and len(between.listens) == 1


async def test_the_console_says_that_a_subscription_has_ended(page, following):
    _, between = following
    await page.goto(f"http://{between.address}/")
    value = await press(await entry(page, "value://{name}", name="a"), "Follow")
    await expect(value.locator("pre")).to_have_text("0")
    between.notify(ENDED, uri="value://a", error=LOST)
    await expect(value.get_by_role("alert")).to_have_text("No longer yours")
    await expect(value.get_by_role("status")).to_have_text("Ended by the server")


@pytest.mark.parametrize("code", [-32600, -32601, -32602, -32022])
async def test_the_console_names_the_revision_that_a_server_lacks(page, code):
    def refuse(socket):
        reply = {"jsonrpc": "2.0", "error": {"code": code, "message": "Sessions only"}}
        socket.on_message(lambda it: socket.send(json.dumps(reply | {"id": json.loads(it)["id"]})))

    await page.route_web_socket("**/mcp", refuse)
    async with serving(build(console=True).asgi()) as address:
        await page.goto(f"http://{address}/")
        await expect(page.locator("#problem")).to_contain_text("needs MCP revision 2026-07-28")
        await expect(page.locator("#state")).to_have_text("Closed")
