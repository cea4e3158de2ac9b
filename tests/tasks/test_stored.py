"""Tasks that version 1 stored open whole."""

import json
from pathlib import Path

import pytest

from tests.bridge.test_bridge import bridging
from tests.deployment.peers import bearer
from tests.deployment.test_jwt import AUDIENCE, ISSUER, issuer, sign  # noqa: F401
from tests.tasks.support import client_of, outcome

pytestmark = pytest.mark.anyio
STORED = json.loads((Path(__file__).parent / "samples/redis-v1.json").read_text())
IDS = STORED["ids"]


@pytest.fixture
def web(farm):
    db = farm.cluster.db
    for key, value in STORED["keys"].items():
        if "hash" in value:
            db.hset(key, mapping=value["hash"])
        elif "string" in value:
            db.set(key, value["string"])
        elif "list" in value:
            # A result's entry ends with the time of its expiry.
            db.rpush(key, *(f"{each}0" for each in value["list"]))
        elif "set" in value:
            db.sadd(key, *value["set"])
        else:
            # The running task's lease is over, whatever this machine's clock says.
            db.zadd(key, {k: 0 if IDS["running"] in k else v for k, v in value["zset"].items()})
    # A field of a later release.
    key = f"mcpwire:v1:jobs:{{tasks}}:task:{IDS['queued']}"
    db.hset(key, "state", json.dumps(json.loads(db.hget(key, "state")) | {"later": 1}))
    farm.open("go")
    yield farm.web(NAMES="1", MCPWIRE_TASK_TTL="1e10")
    assert json.loads(db.hget(key, "state"))["later"] == 1


async def test_results_are_read_and_unfinished_tasks_are_run(web):
    async with (
        client_of(web, headers=bearer("ada")) as ada,
        client_of(web, headers=bearer("bob")) as bob,
    ):
        found = {name: await outcome(ada.task(task_id)) for name, task_id in IDS.items()}
        assert "Task not found" in str(await outcome(bob.task(IDS["done"])))
    assert found["done"].startswith("done by") and found["failed"].code == -32021
    # This client cannot answer, so the stored answer was used.
    assert found["running"] == f"running by {web.process.pid}"
    assert found["queued"] == f"queued by {web.process.pid}"


async def test_an_id_that_a_bridge_signed(web, issuer):  # noqa: F811
    variables = {"MCPWIRE_JWKS_URL": issuer.url, "MCPWIRE_ISSUER": ISSUER}
    variables |= {"MCPWIRE_AUDIENCE": AUDIENCE, "MCPWIRE_SECRET": "a sample's"}
    with bridging(
        f"http://{web.address}/mcp", "-H", "Authorization: Bearer ada", **variables
    ) as it:
        async with client_of(it, headers=bearer(sign(sub="ada"))) as ada:
            assert (await outcome(ada.task(STORED["id_from_a_bridge"]))).startswith("done by")
