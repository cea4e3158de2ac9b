"""Prints what sessions and updates cost Redis: `python -m tests.deployment.measure`.

Costs are processor time, so other work on the machine changes them little.
"""

import asyncio
import contextlib
import socket

import psutil

from mcpwire import Server
from tests.deployment.cluster import Cluster
from tests.deployment.peers import HELLO, Peer

SESSIONS, REQUESTS, MESSAGES = 2000, 4000, 2000


@contextlib.contextmanager
def cost(cluster, what, count, worker=None):
    def used():
        info = cluster.db.info("cpu")
        in_worker = sum(psutil.Process(worker.process.pid).cpu_times()[:2]) if worker else 0
        return info["used_cpu_sys"] + info["used_cpu_user"], in_worker

    before = used()
    yield
    in_redis, in_worker = ((a - b) / count * 1e6 for a, b in zip(used(), before, strict=True))
    print(
        f"{what}: {in_redis:.0f} µs in Redis" + f", {in_worker:.0f} µs in a worker" * bool(worker)
    )


async def sessions(cluster, worker):
    async with Peer("http-session", worker.address) as peer:
        with cost(cluster, "A request in a session", REQUESTS):
            for _ in range(REQUESTS):
                await peer.request("ping")
        before = cluster.db.info("memory")["used_memory"]
        with cost(cluster, "Opening a session and subscribing", SESSIONS):
            for number in range(SESSIONS):
                await peer.request("initialize", HELLO)
                await peer.request("resources/subscribe", {"uri": f"quote://{number:08}"})
        grown = cluster.db.info("memory")["used_memory"] - before
        print(f"A session with one subscription: {grown / SESSIONS:.0f} bytes in Redis")


def updates(cluster, worker, processes, burst):
    """One real worker listens. Plain sockets stand for the other processes."""
    publisher = Server("shop", redis=cluster.url)
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", cluster.port)
        others = [
            stack.enter_context(socket.create_connection(address)) for _ in range(1, processes)
        ]
        for other in others:
            other.sendall(b"SUBSCRIBE mcpwire:v1:shop:db0:all\r\n")
            other.recv(4096)
        with cost(cluster, f"A burst of {burst} to {processes} processes", MESSAGES, worker):
            for _ in range(MESSAGES):
                for number in range(burst):
                    publisher.notify_updated(f"quote://{number:08}")
                publisher.flush()
                for other in others:
                    other.recv(65536)


if __name__ == "__main__":
    with Cluster() as cluster:
        cluster.start_redis()
        print("Redis", cluster.db.info("server")["redis_version"])
        worker = cluster.worker()
        asyncio.run(sessions(cluster, worker))
        for processes, burst in ((1, 1), (10, 1), (100, 1), (100, 100)):
            updates(cluster, worker, processes, burst)
