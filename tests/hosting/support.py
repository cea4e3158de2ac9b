import sys

from tests.deployment.cluster import kill
from tests.deployment.peers import Peer, bearer, http
from tests.support import launched

ENDED = "notifications/mcpwire/subscription_ended"
FORBIDDEN = -31003


async def worker(cluster, **variables):
    command = [sys.executable, "-m", "tests.hosting.app", "{port}"]
    started = cluster.enter_context(launched(*command, MCPWIRE_REDIS=cluster.url, **variables))
    cluster.callback(kill, started)
    async with http() as probe:
        await probe.get(f"http://{started.address}/health")
    return started


def peer_of(way, address, token):
    return Peer(way, address, headers=bearer(token))


async def call(address, name, **arguments):
    async with peer_of("http", address, "operator") as peer:
        result = (await peer.call(name, **arguments))["result"]
    assert not result.get("isError"), result
