"""Spans, histograms and instruments, as OpenTelemetry's SDK exports them."""

import asyncio
import hashlib
import json
import subprocess
import sys

import pytest

from tests.deployment.peers import HELLO, LATEST, WAYS, Peer, client, http, stateless
from tests.support import PATIENCE, ROOT, launched

pytestmark = pytest.mark.anyio

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
META = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
BUCKETS = [0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300]
OPERATIONS, SESSIONS = "mcp.server.operation.duration", "mcp.server.session.duration"
UVICORN = [sys.executable, "-m", "uvicorn", "--port", "{port}", "tests.monitoring.traced:app"]


class Exported:
    def __init__(self, address):
        self.address = address

    async def get(self, path, wanted=lambda found: True):
        async with http() as web, asyncio.timeout(PATIENCE):
            while not wanted(found := (await web.get(f"http://{self.address}{path}")).json()):
                await asyncio.sleep(0.02)
        return found

    async def span(self, name):
        spans = await self.get("/spans", lambda found: name in [each["name"] for each in found])
        return next(each for each in reversed(spans) if each["name"] == name)

    async def points(self, name, **attributes):
        points = (await self.get("/metrics")).get(name, {"data": {"data_points": []}})
        wanted = {f"mcpwire.{key}": value for key, value in attributes.items()}.items()
        return [p for p in points["data"]["data_points"] if wanted <= p["attributes"].items()]


@pytest.fixture(scope="module")
def traced():
    with launched(*UVICORN) as server:
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
async def exported(traced):
    await (exported := Exported(traced.address)).get("/spans?clear")
    return exported


def call(name, **arguments):
    return "tools/call", {"name": name, "arguments": arguments, "_meta": META}


@pytest.mark.parametrize("way", WAYS)
async def test_a_request_gives_a_span_under_the_trace_context_in_its_meta(exported, way):
    async with Peer(way, exported.address) as peer:
        reply = await peer.request(*call("fine", password="hunter2"))
    span = await exported.span("tools/call fine")
    assert (span["context"]["trace_id"], span["parent_id"]) == (f"0x{TRACE}", f"0x{PARENT}")
    assert (span["kind"], span["status"]) == ("SpanKind.SERVER", {"status_code": "UNSET"})
    assert (await exported.span("query"))["parent_id"] == span["context"]["span_id"]
    attributes = span["attributes"]
    assert attributes.pop("client.port") > 0
    if not peer.stateless:
        session = attributes.pop("mcp.session.id")
        if real := peer.headers.get("Mcp-Session-Id") or peer.path.partition("session_id=")[2]:
            assert session == hashlib.sha256(real.encode()).hexdigest()[:32]
            assert real not in json.dumps(await exported.get("/spans"))
        assert (await exported.span("initialize"))["attributes"]["mcp.session.id"] == session
    if not way.startswith("ws"):
        assert attributes.pop("network.protocol.version") == "1.1"
    assert attributes == {
        "mcpwire.server": "shop",
        "mcp.method.name": "tools/call",
        "mcp.protocol.version": LATEST if peer.stateless else "2025-11-25",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "fine",
        "jsonrpc.request.id": str(reply["id"]),
        "network.transport": "tcp",
        "network.protocol.name": "websocket" if way.startswith("ws") else "http",
        "client.address": "127.0.0.1",
    }


async def test_the_http_span_is_the_parent_or_else_a_link(exported):
    async with http(headers={"X-Traced": "1"}) as web:
        url = f"http://{exported.address}/mcp"
        await web.post(url, **stateless("tools/list"))
        outer = await exported.span("POST")
        assert (await exported.span("tools/list"))["parent_id"] == outer["context"]["span_id"]
        await exported.get("/spans?clear")
        await web.post(url, **stateless(*call("fine", password="")))
    outer, span = await exported.span("POST"), await exported.span("tools/call fine")
    assert span["parent_id"] == f"0x{PARENT}"
    assert [link["context"]["span_id"] for link in span["links"]] == [outer["context"]["span_id"]]


async def test_failures_are_marked_and_no_argument_is_exported(exported):
    async with Peer("ws", exported.address) as peer:
        for name in ("fine", "broken", "invented"):
            await peer.request(*call(name, password="hunter2"))
        await peer.call("relay")
        await peer.request("invented/method")
    spans = await exported.get("/spans")
    outcomes = {
        span["name"]: (
            span["status"]["status_code"],
            *map(span["attributes"].get, ("error.type", "rpc.status_code")),
        )
        for span in spans
    }
    assert outcomes["tools/call broken"] == ("ERROR", "tool_error", None)
    assert outcomes["tools/call relay"] == ("ERROR", "-31001", "-31001")
    # By the conventions, a caller's mistake has its code and is no error of the server.
    assert outcomes["tools/call"] == ("UNSET", None, "-32602")
    assert outcomes["_OTHER"] == ("UNSET", None, "-32601")
    assert "hunter2" not in json.dumps([spans, await exported.get("/metrics")])


async def test_prompts_resources_notifications_and_cancelled_calls_have_spans(exported):
    async with Peer("ws-session", exported.address) as peer:
        await peer.post({"method": "notifications/initialized"})
        await peer.request("prompts/get", {"name": "welcome"})
        await peer.request("resources/read", {"uri": "item://ada:hunter2@bolts?key=hunter2#x"})
        working = await peer.start("work")
        await peer.heard("notifications/working")
        await peer.post({"method": "notifications/cancelled", "params": {"requestId": working}})
        assert (await exported.span("tools/call work"))["status"] == {"status_code": "UNSET"}
    names = ("prompts/get welcome", "resources/read", "notifications/initialized")
    prompt, read, notice = [(await exported.span(name))["attributes"] for name in names]
    assert (prompt["gen_ai.prompt.name"], read["mcp.resource.uri"]) == ("welcome", "item://bolts")
    assert "gen_ai.operation.name" not in prompt
    assert "jsonrpc.request.id" not in notice


async def test_the_run_of_a_task_has_a_span_and_a_histogram_of_its_own(exported):
    async with client("http", exported.address) as caller:
        await caller.call_tool("job", {"size": 1}, meta=META)
    spans = [each for each in await exported.get("/spans") if each["name"] == "tools/call job"]
    assert sorted(each["kind"] for each in spans) == ["SpanKind.INTERNAL", "SpanKind.SERVER"]
    assert {each["context"]["trace_id"] for each in spans} == {f"0x{TRACE}"}
    for name in (OPERATIONS, "mcpwire.task.duration"):
        points = await exported.points(name)
        assert [p["count"] for p in points if p["attributes"].get("gen_ai.tool.name") == "job"] == [
            1
        ]


async def test_durations_are_recorded_under_labels_that_a_client_cannot_invent(exported):
    async with Peer("ws-session", exported.address) as peer:
        for name in ("fine", "broken", "invented"):
            await peer.request(*call(name, password=""))
        await peer.request("invented/method")
        await peer.post({"method": "notifications/invented"})
        await peer.request("prompts/get", {"name": "invented"})
        await peer.request("resources/read", {"uri": "item://invented"})
        await peer.request("initialize", {"protocolVersion": "invented"})
        await peer.request(
            "ping", {"_meta": {"io.modelcontextprotocol/protocolVersion": "invented"}}
        )
    metrics = await exported.get("/metrics", lambda found: SESSIONS in found)
    assert "invented" not in json.dumps(metrics)
    points = await exported.points(OPERATIONS)
    assert {each["attributes"].get("gen_ai.tool.name") for each in points} >= {
        "fine",
        "broken",
        None,
    }
    for name in (OPERATIONS, SESSIONS):
        assert metrics[name]["unit"] == "s"
        assert all(each["explicit_bounds"] == BUCKETS for each in await exported.points(name))


async def test_a_server_that_answers_any_name_has_a_bounded_number_of_labels():
    with launched(*UVICORN) as server:
        async with client("ws", server.address) as caller:
            await caller.call_tool("make_up_names")
        assert json.dumps(await Exported(server.address).get("/metrics")).count("made-up") == 1000


async def test_a_session_is_timed_once_and_one_that_ends_under_a_call_is_an_error(exported):
    def ended(metrics, error):
        points = metrics[SESSIONS]["data"]["data_points"] if SESSIONS in metrics else []
        alike = [p for p in points if p["attributes"]["mcp.protocol.version"] == "2025-06-18"]
        return sum(p["count"] for p in alike if p["attributes"].get("error.type") == error)

    for error in (None, "connection_closed"):
        async with Peer("ws", exported.address) as peer:
            peer.stateless = False
            await peer.request("initialize", HELLO | {"protocolVersion": "2025-06-18"})
            if error:
                await peer.start("work")
                await peer.heard("notifications/working")
        metrics = await exported.get("/metrics", lambda found, error=error: ended(found, error))
        assert (ended(metrics, None), ended(metrics, error)) == (1, 1)


async def test_the_instruments_have_the_numbers_of_stats(cluster):
    with launched(*UVICORN, MCPWIRE_REDIS=cluster.url, MCPWIRE_SHUTDOWN_GRACE="0.1") as server:
        exported = Exported(server.address)

        async def value(name, **attributes):
            [point] = await exported.points(f"mcpwire.{name}", server="shop", **attributes)
            return point["value"]

        async with Peer("ws-session", server.address) as peer, client("http", server.address) as it:
            assert await value("refusals", limit="max_subscriptions") == 0
            await peer.subscribe("item://a", "item://b", "item://c")
            await it.start_tool("job")
            await peer.start("work")
            await peer.heard("notifications/working")
            stats = await exported.get("/stats", lambda found: found["tasks"]["running"])
            assert await value("refusals", limit="max_subscriptions") == 1
            assert await value("drops", reason="stalled_reader") == 0
            assert await value("connections", transport="websocket") == 1
            for name, ours, wanted in (
                ("sessions", stats["sessions"], 1),
                ("subscribers", stats["subscribers"], 1),
                ("subscriptions", stats["subscriptions"], 2),
                ("calls.in_flight", stats["calls_in_flight"], 1),
                ("queued", stats["queued_bytes"], 0),
                ("subscriber.lag", stats["lag_seconds"], 0),
                ("webhook.failures", stats["webhook_failures"], 0),
                ("tasks.running", stats["tasks"]["running"], 1),
                ("tasks.queued", stats["tasks"]["queued"], 0),
                ("redis.up", stats["redis"] == "up", 1),
            ):
                assert await value(name) == ours == wanted, name
            with cluster.outage("killed"):
                await exported.get("/stats", lambda found: found["redis"] == "down")
                assert await value("redis.up") == 0


async def test_a_total_does_not_fall_when_a_server_is_replaced_by_one_of_its_name(exported):
    totals = [0]
    async with Peer("ws", exported.address) as peer:
        for _ in range(3):
            await peer.call("replace_twin")
            [point] = await exported.points("mcpwire.refusals", server="twin", limit="rate")
            totals.append(point["value"])
    assert totals == [0, 1, 2, 3]


@pytest.mark.parametrize("before", ["", "import opentelemetry.trace, opentelemetry.metrics"])
def test_without_a_provider_a_call_passes_through_no_telemetry(before):
    code = f"""
import asyncio, sys, traceback
{before}
from mcpwire import Client, Server
server = Server("bare")
@server.tool
async def stack() -> None:
    traceback.print_stack(file=sys.stdout)
async def main():
    async with Client(server) as client:
        await client.call_tool("stack")
asyncio.run(main())
print("opentelemetry" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert "dispatch.py" in output
    assert "telemetry.py" not in output
    assert output.endswith(f"{bool(before)}\n")
