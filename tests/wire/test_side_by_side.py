"""One server, with a client of each revision on each transport at once."""

import contextlib

import pytest
from starlette.applications import Starlette
from starlette.responses import Response

from tests.behaviour import server as subject
from tests.behaviour.links import NETWORK, dial, http_client
from tests.behaviour.wire import REVISIONS, UPDATED
from tests.support import serving

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("quiet")]


async def test_one_update_from_a_web_route_reaches_every_subscriber():
    server, app = subject.build(), Starlette()

    def hook(request):
        server.notify_updated("test://text")
        return Response()

    app.add_route("/hook", hook, methods=["POST"])
    server.mount(app, "/mcp")
    async with serving(app) as address, contextlib.AsyncExitStack() as stack:
        wires = []
        for transport, target in [("memory", server), *((each, address) for each in NETWORK)]:
            for revision in REVISIONS:
                wires.append(await stack.enter_async_context(dial(transport, target, revision)))
                await stack.enter_async_context(wires[-1].following("test://text"))
        async with http_client(address) as http:
            await http.post("/hook")
        for wire in wires:
            assert (await wire.next(UPDATED))["params"]["uri"] == "test://text"
            assert wire.revision in await wire.text("whoami")
            assert wire.inbox == []
