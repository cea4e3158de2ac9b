"""The rounds of 2026-07-28, driven by hand over HTTP."""

import base64
import contextlib
from pathlib import Path

import httpx2
import pytest
from pydantic import BaseModel

from mcpwire import Context, Limits, Server
from mcpwire.auth import AccessToken
from tests.features.common import STATELESS
from tests.support import serving

pytestmark = pytest.mark.anyio


class Reply(BaseModel):
    text: str


class AnyoneByName:
    async def verify_token(self, token):
        return AccessToken(token=token, client_id="host", subject=token, scopes=[])


async def order(item: str, ctx: Context, count: str = "1") -> str:
    first = await ctx.elicit("Name?", Reply, key="name")
    second = await ctx.elicit("Street?", Reply, key="street")
    return f"{item} for {first.data.text}, {second.data.text}"


def answer(**texts):
    return {key: {"action": "accept", "content": {"text": text}} for key, text in texts.items()}


@contextlib.asynccontextmanager
async def shop(name="shop", **options):
    """Yields a function that sends one request, and returns its result or its error."""
    server = Server(name, token_verifier=AnyoneByName(), **options)
    server.tool(server.prompt(order))
    server.add_tool(order, name="other")

    async def send(state=None, responses=None, *, method="tools/call", caller="ada", **changes):
        meta = {
            "io.modelcontextprotocol/protocolVersion": STATELESS,
            "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
        }
        params = {"name": "order", "arguments": {"item": "tea", "count": "2"}, "_meta": meta}
        retry = {"requestState": state, "inputResponses": responses}
        params |= changes | {key: value for key, value in retry.items() if value is not None}
        headers = {
            "Accept": "application/json",
            "Authorization": f"Bearer {caller}",
            "MCP-Protocol-Version": STATELESS,
            "Mcp-Method": method,
            "Mcp-Name": params["name"],
        }
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = (await http.post(f"http://{address}/mcp", json=body, headers=headers)).json()
        return reply.get("result") or reply["error"]

    async with (
        serving(server.asgi()) as address,
        httpx2.AsyncClient(trust_env=False, timeout=None) as http,
    ):
        yield send


@pytest.fixture(scope="module")
async def send():
    async with shop() as send:
        yield send


async def halfway(send):
    """The state once the first question is answered."""
    return (await send((await send())["requestState"], answer(name="Lovelace")))["requestState"]


async def finish(send, state, **changes):
    reply = await send(state, answer(street="Elm"), **changes)
    if "content" in reply:
        return reply["content"][0]["text"]
    assert reply["code"] == -32602
    return reply["message"]


async def test_the_state_carries_earlier_answers_unreadably(send):
    first = await send()
    assert (first["resultType"], list(first["inputRequests"])) == ("input_required", ["name"])
    state = await halfway(send)
    assert b"Lovelace" not in base64.urlsafe_b64decode(state.removeprefix("v1."))
    reordered = {"count": "2", "item": "tea"}
    assert await finish(send, state, arguments=reordered) == "tea for Lovelace, Elm"


async def test_a_retry_cannot_skip_change_or_anticipate_an_answer(send):
    state = (await send())["requestState"]
    assert list((await send(state, answer(other="x")))["inputRequests"]) == ["name"]
    assert list((await send(state, answer(name="x", street="y")))["inputRequests"]) == ["street"]
    done = await send(await halfway(send), answer(name="Other", street="Elm"))
    assert done["content"][0]["text"] == "tea for Lovelace, Elm"


@pytest.mark.parametrize("responses", ["x", {"name": 5}, {"name": {"action": "maybe"}}])
async def test_a_malformed_answer_is_refused(send, responses):
    assert (await send((await send())["requestState"], responses))["code"] == -32602


async def test_altered_state_is_refused(send):
    state = await halfway(send)
    flipped = state[:50] + ("A" if state[50] != "A" else "B") + state[51:]
    for altered in (flipped, state[:-8], state + "x", state + "\n", state + "é", "v1."):
        assert "altered" in await finish(send, altered)
    for foreign in ("", "v2" + state[2:], 5, {}):
        assert "not issued" in await finish(send, foreign)


@pytest.mark.parametrize(
    "change",
    [
        {"caller": "bob"},
        {"name": "other"},
        {"method": "prompts/get"},
        {"arguments": {"item": "tea", "count": "200"}},
    ],
)
async def test_state_is_bound_to_its_caller_and_request(send, change):
    assert "another" in await finish(send, await halfway(send), **change)


async def test_state_expires():
    async with shop(limits=Limits(ask_timeout=1e-6)) as send:
        assert "expired" in await finish(send, (await send())["requestState"])


@pytest.mark.parametrize("options", [{}, {"secret": ""}])
async def test_without_a_secret_no_other_server_can_read_the_state(options):
    async with shop(**options) as one, shop(**options) as other:
        assert "another key" in await finish(other, await halfway(one))


async def test_the_first_secret_seals_and_every_secret_opens(monkeypatch):
    async with contextlib.AsyncExitStack() as stack:

        async def start(secret, name="shop"):
            monkeypatch.setenv("MCPWIRE_SECRET", secret)
            return await stack.enter_async_context(shop(name))

        old, both, new = await start("old"), await start("new, old"), await start("new")
        assert "Lovelace" in await finish(both, await halfway(old))
        assert "Lovelace" in await finish(new, await halfway(both))
        assert "another key" in await finish(new, await halfway(old))
        assert "another" in await finish(await start("new", "bank"), await halfway(new))


async def test_state_sealed_in_format_v1_still_opens():
    """A rolling upgrade depends on this. The file was sealed with a lifetime of a century."""
    state = Path(__file__).with_name("request_state_v1.txt").read_text().strip()
    async with shop(secret="a secret for this test only") as send:
        assert await finish(send, state) == "tea for Lovelace, Elm"
