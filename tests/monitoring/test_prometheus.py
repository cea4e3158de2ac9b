"""The set-up in docs/monitoring.md, served and scraped."""

import asyncio
import contextlib
import re
import signal

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deployment.peers import Peer, http
from tests.support import MCPWIRE, PATIENCE, ROOT, free_port, launched, until

pytestmark = pytest.mark.anyio

SECTION = (ROOT / "docs/monitoring.md").read_text().partition("## Prometheus")[2]
CODE = "".join(re.findall(r"```python\n(.*?)```", SECTION, re.DOTALL))
ADDED = """
import os
for server in (single, several):
    server.tool(name="pid")(lambda: os.getpid())
    server.resource("item://{name}", name="item")(lambda name: name)
"""


async def scrape(port):
    async with http() as web:
        text = (await web.get(f"http://127.0.0.1:{port}/metrics")).text
    return [each for family in text_string_to_metric_families(text) for each in family.samples]


async def test_one_process_has_every_name_that_the_queries_use(cluster, tmp_path):
    (tmp_path / "app.py").write_text(CODE + ADDED)
    command = [*MCPWIRE, "serve", "app.py:single", "--port", "{port}", "--redis", cluster.url]
    with launched(*command, cwd=tmp_path) as server:
        async with Peer("ws", server.address) as peer:
            await peer.subscribe("item://a")
            await peer.call("pid")
            samples = await scrape(server.port)
    names = {name for each in samples for name in (each.name, *each.labels)}
    assert set(re.findall(r"\b(?:mcp|gen_ai)\w*_\w+", SECTION.partition("### Queries")[2])) <= names
    assert [each.value for each in samples if each.name == "mcpwire_subscribers"] == [1]


async def test_each_worker_has_a_port_before_and_after_a_deploy(cluster, tmp_path):
    ports = [free_port(), free_port()]
    (tmp_path / "app.py").write_text(CODE.replace("[9464, 9465]", str(ports)) + ADDED)
    command = [*MCPWIRE, "serve", "app.py:several", "--port", "{port}", "--workers", "2"]

    async def subscribers_add_up_to(count):
        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(PATIENCE):
            for _ in range(count):
                peer = await stack.enter_async_context(Peer("ws", server.address))
                await peer.subscribe("item://a")
            found = []
            while (len(found), sum(found)) != (2, count):
                await asyncio.sleep(0.05)
                with contextlib.suppress(httpx2.TransportError):
                    samples = [each for port in ports for each in await scrape(port)]
                    found = [each.value for each in samples if each.name == "mcpwire_subscribers"]

    with launched(*command, "--redis", cluster.url, cwd=tmp_path) as server:
        await until(lambda: "Serving" in server.output)
        await subscribers_add_up_to(5)
        server.process.send_signal(signal.SIGHUP)
        await until(lambda: "Every worker has been replaced" in server.output)
        await subscribers_add_up_to(7)
