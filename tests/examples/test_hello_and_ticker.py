import json
from datetime import UTC, datetime

import pytest

from tests.examples.launch import by_cli, by_python, data, failure, text

pytestmark = pytest.mark.anyio

both_ways = pytest.mark.parametrize(
    ("start", "mode"), [(by_cli, "auto"), (by_python, "2025-11-25")]
)


@both_ways
async def test_hello_has_two_tools_a_resource_and_a_prompt(start, mode):
    before = datetime.now(UTC).replace(microsecond=0)
    async with start("hello.py", mode=mode) as client:
        assert await text(client, "greet", name="Ada") == "Hello, Ada!"
        now = datetime.fromisoformat(await text(client, "current_time"))
        assert before <= now <= datetime.now(UTC)
        for zone in ("Nowhere/Land", "../x", "Europe", ""):
            assert "no time zone" in await failure(client, "current_time", timezone=zone)
        [config] = (await client.read_resource("config://app")).contents
        assert json.loads(config.text)["name"] == "hello"
        [message] = (await client.get_prompt("code_review", {"file": "a.py"})).messages
        assert "a.py" in message.content.text


@both_ways
async def test_ticker_pushes_prices_and_buys_once_when_confirmed(start, mode):
    answers = [False, True]

    def confirm(client, question):
        assert question.message == "Buy 3 ACME?"
        return {"action": "accept", "content": {"ok": answers.pop(0)}}

    async with start("ticker.py", mode=mode, elicitation_callback=confirm) as client:
        first = await data(client, "get_quote", symbol="ACME")
        async with client.subscribe("quote://ACME") as updates:
            async for uri in updates:
                quote = json.loads((await client.read_resource(uri)).contents[0].text)
                if quote["price"] != first["price"]:
                    break
        async with client.subscribe("portfolio://holdings") as updates:
            assert await failure(client, "buy", symbol="ACME", shares=3) == "Not confirmed."
            assert "Bought 3 ACME" in await text(client, "buy", symbol="ACME", shares=3)
            [holdings] = (await client.read_resource(await anext(updates))).contents
        assert json.loads(holdings.text) == {"ACME": 3}
