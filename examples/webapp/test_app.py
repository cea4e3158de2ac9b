"""The app's tests, all in memory: `pytest examples/webapp`."""

import asyncio
import json

import pytest
from fastapi.testclient import TestClient

import incidents
import services
from app import app, server
from auth import current_user
from db import UserRow
from mcpwire import Client, MCPError
from mcpwire.auth import AccessToken

pytestmark = pytest.mark.anyio

API_DOWN = {"name": "api", "status": "down", "message": "No replies"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def throwaway_database(monkeypatch):
    """Without the variable, each start of the app makes a new database."""
    monkeypatch.delenv("DATABASE_URL", raising=False)


@pytest.fixture(params=["2025-11-25", "2026-07-28"])
def mode(request):
    """Clients with a session subscribe in one way, and those without in another."""
    return request.param


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture
async def acme(mode):
    async with Client(app, mode=mode, headers=bearer("demo-acme-admin")) as client:
        yield client


@pytest.fixture
async def globex(mode):
    async with Client(app, mode=mode, headers=bearer("demo-globex-admin")) as client:
        yield client


async def call(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result.content
    return result.structured_content


async def read(client, uri):
    return json.loads((await client.read_resource(uri)).contents[0].text)


async def test_each_tenant_has_its_own_board(acme, globex):
    await call(acme, "report_status", service=API_DOWN)
    await call(globex, "report_status", service={"name": "api", "status": "up"})
    assert await read(acme, "status://me") == {"tenant": "acme"}
    assert await read(acme, "status://acme/services") == [API_DOWN]
    assert [each["status"] for each in await read(globex, "status://globex/services")] == ["up"]


@pytest.mark.parametrize("path", ["services", "incidents", "incidents/1"])
async def test_another_tenant_can_neither_read_nor_follow(acme, globex, path):
    await call(acme, "open_incident", title="Fire")
    uri = f"status://acme/{path}"
    await read(acme, uri)
    with pytest.raises(MCPError, match="Not found"):
        await read(globex, uri)
    with pytest.raises(MCPError, match="Not found"):
        async with globex.subscribe(uri):
            pass


async def test_another_tenant_cannot_reach_an_incident_by_its_id(acme, globex):
    fire = await call(acme, "open_incident", title="Fire")
    assert (await globex.call_tool("resolve_incident", {"id": fire["id"]})).is_error
    with pytest.raises(MCPError, match="No incident"):
        await read(globex, f"status://globex/incidents/{fire['id']}")
    assert await read(globex, "status://globex/incidents") == []
    assert await read(acme, "status://acme/incidents") == [fire]


async def test_each_tenant_pages_through_its_own_incidents(acme, globex, monkeypatch):
    monkeypatch.setattr(incidents, "PAGE_SIZE", 2)
    for number in range(3):
        await call(acme, "open_incident", title=f"Fire {number}")
        await call(globex, "open_incident", title=f"Flood {number}")
    for client, word in [(acme, "Fire"), (globex, "Flood")]:
        assert "nextCursor" in await client.request("resources/list")
        names = [each.name for each in (await client.list_resources()).resources]
        assert names == ["me", f"{word} 0", f"{word} 1", f"{word} 2"]


async def test_a_change_is_there_to_read_when_it_is_pushed(acme):
    fire = await call(acme, "open_incident", title="Fire")
    async with acme.subscribe(f"status://acme/incidents/{fire['id']}") as updates:
        resolving = asyncio.create_task(call(acme, "resolve_incident", id=fire["id"]))
        assert (await read(acme, await anext(updates)))["resolved"]
        await resolving


async def test_reports_may_overlap_and_the_last_one_counts(acme):
    await asyncio.gather(*(call(acme, "report_status", service=API_DOWN) for _ in range(5)))
    await call(acme, "report_status", service={**API_DOWN, "status": "up"})
    assert await read(acme, "status://acme/services") == [{**API_DOWN, "status": "up"}]


async def test_a_call_that_fails_is_rolled_back(acme, monkeypatch):
    monkeypatch.setattr(services, "MAX_SERVICES", 0)
    result = await acme.call_tool("report_status", {"service": API_DOWN})
    assert result.is_error and result.content[0].text == "The board is full"
    assert await read(acme, "status://acme/services") == []


async def test_incidents_need_their_scope():
    async with Client(server, headers=bearer("demo-acme-member")) as member:
        assert [tool.name for tool in (await member.list_tools()).tools] == ["report_status"]
        with pytest.raises(MCPError, match="scopes: incidents"):
            await member.call_tool("open_incident", {"title": "Fire"})


async def test_a_test_can_stand_in_for_the_login(monkeypatch):
    monkeypatch.setitem(app.dependency_overrides, current_user, lambda: UserRow(tenant="initech"))
    token = AccessToken(subject="tester", scopes=["incidents"])
    async with Client(server, access_token=token) as client:
        jam = await call(client, "open_incident", title="Paper jam")
        assert await read(client, "status://initech/incidents") == [jam]


@pytest.mark.parametrize("path", ["/mcp", "/webhook", "/session"])
def test_a_stranger_is_refused(path):
    with TestClient(app, base_url="http://localhost") as web:
        for headers in [{}, bearer("wrong")]:
            assert web.post(path, json=API_DOWN, headers=headers).status_code == 401


def test_the_cookie_lasts_from_signing_in_to_signing_out():
    with TestClient(app) as web:
        web.post("/session", headers=bearer("demo-globex-admin"))
        assert web.get("/session").json() == {"tenant": "globex"}
        assert web.post("/webhook", json=API_DOWN).json() == API_DOWN
        web.delete("/session")
        assert web.get("/session").status_code == 401
