"""`serve` on a uvicorn whose internals have changed, and the idle sweep that leans on them."""

import asyncio
import re
import shutil
import sys
from pathlib import Path

import pytest
import uvicorn

from tests.deployment.peers import WAYS, Peer, text
from tests.support import PATIENCE, launched

pytestmark = pytest.mark.anyio

SERVE = "from tests.deployment.app import server; server.serve(port={port})"
RENAMED = [
    "httptools_impl",
    "pipeline",
    "flow",
    "cycle",
    "response_complete",
    "on_response_complete",
    "server_state",
]


@pytest.mark.parametrize("name", RENAMED)
async def test_serve_works_and_drains_when_uvicorn_renames(tmp_path, name):
    shutil.copytree(Path(uvicorn.__file__).parent, tmp_path / "uvicorn")
    renamed = 0
    for path in list(tmp_path.rglob("*.py")):
        source, count = re.subn(rf"\b{name}\b", f"new_{name}", path.read_text())
        if count:
            path.write_text(source)
        if path.stem == name:
            path.rename(path.with_stem(f"new_{name}"))
        renamed += count
    assert renamed
    # Python looks for a package in the working directory first.
    with launched(sys.executable, "-c", SERVE, cwd=tmp_path) as server:
        for way in WAYS:
            async with Peer(way, server.address) as peer:
                for _ in range(2):
                    assert text(await peer.call("pid")) == str(server.process.pid)
        async with Peer("ws", server.address) as peer:
            call = await peer.start("work", seconds=0.3)
            await peer.heard("notifications/working")
            server.process.terminate()
            assert text(await peer.reply(call)) == "worked"
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.output


async def test_the_sweep_closes_a_silent_connection_and_no_stream_or_socket():
    """This also shows that `serve` uses its own driver, since uvicorn's timer would not."""
    driver = "from mcpwire.transports._direct import connection as it"
    hurry = f"import gc; gc.disable(); {driver}; it.SWEEP_SECONDS, it.IDLE_SWEEPS = 0.5, 1"
    with launched(sys.executable, "-c", f"{hurry}; {SERVE}") as server:
        async with Peer("ws", server.address) as ws, Peer("http", server.address) as stream:
            for peer in (ws, stream):
                await peer.subscribe("item://a")
            reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
            assert await asyncio.wait_for(reader.read(), PATIENCE) == b""
            writer.close()
            await ws.call("change", uri="item://a")
            for peer in (ws, stream):
                await peer.updated("item://a")
