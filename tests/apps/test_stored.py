"""What was stored with or without the app's user opens for that user alone."""

import json
from pathlib import Path

import pytest

from mcpwire import Context
from tests.apps.test_errors import limited, passed, signed_in
from tests.apps.test_fastapi import Yes, identified, shop
from tests.deployment.cluster import Cluster
from tests.deployment.peers import Peer, bearer, http, request
from tests.support import serving

pytestmark = pytest.mark.anyio
STORED = json.loads(Path(__file__).with_name("stored-v1.json").read_text())


def paying(**options):
    server = shop(secret="a sample's", **options)

    @server.tool
    async def pay(ctx: Context) -> str:
        return (await ctx.elicit("Sure?", Yes, key="sure")).action

    return server


@pytest.mark.parametrize(("sample", "first"), [("anonymous", "bob"), ("ada", "ada")])
async def test_a_session(sample, first):
    with Cluster() as cluster:
        cluster.start_redis()
        cluster.db.hset("mcpwire:v1:shop:session:stored", mapping=STORED["session"][sample])
        app = identified("dependency", shop(redis=cluster.url))
        async with serving(app) as address, http(base_url=f"http://{address}") as web:
            statuses = {}
            for name in ("bob", "ada"):
                headers = {"Mcp-Session-Id": "stored"} | bearer(name)
                answer = await web.post("/mcp", json=request("ping"), headers=headers)
                statuses[name] = answer.status_code
        assert statuses == {"ada": 404, "bob": 404} | {first: 200}
        assert first in cluster.db.hget("mcpwire:v1:shop:session:stored", "user")


@pytest.mark.parametrize(
    ("sample", "name", "opens"),
    [("anonymous", "bob", True), ("ada", "ada", True), ("ada", "bob", False)],
)
async def test_request_state(sample, name, opens):
    answers = {"sure": {"action": "accept", "content": {"ok": True}}}
    again = {"name": "pay", "requestState": STORED["state"][sample], "inputResponses": answers}
    app = identified("dependency", paying())
    async with serving(app) as address, Peer("http", address, headers=bearer(name)) as peer:
        reply = await peer.request("tools/call", again)
    assert ("accept" if opens else "another caller") in json.dumps(reply)
    assert ("result" in reply) == opens


async def test_a_rate_limits_count():
    with Cluster() as cluster:
        cluster.start_redis()
        for key, count in STORED["rate"].items():
            cluster.db.set(key, count, ex=3600)
        server = limited("3/day", redis=cluster.url)
        async with signed_in(server, "ada") as ada, signed_in(server, "bob") as bob:
            assert [await passed(ada, 5), await passed(bob, 5)] == [1, 3]
