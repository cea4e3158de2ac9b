"""Coming back to a session's stream with Last-Event-ID."""

import pytest

from tests.behaviour.wire import BATCHING, SESSION, message, text_of, tool, unique
from tests.wire.requests import call, limit_of, limited, next_message, open_session, rest_of, stream

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("quiet")]


def posting(http, session, name, /, **arguments):
    params = tool(name, **arguments) | {"_meta": {"progressToken": 1}}
    return stream(http, "POST", json=message("tools/call", params, unique()), headers=session)


def resuming(http, session, event_id):
    return stream(http, "GET", headers=session | {"Last-Event-ID": event_id})


async def broken_off(http, session, **arguments):
    """Start a call and hang up after its first step. Returns its key and that event's id."""
    async with posting(http, session, "steps", key=(key := unique()), **arguments) as found:
        return key, (await next_message(found))[0]


async def finish(http, key):
    await call(http, "mark", name=key)
    await call(http, "wait", name=f"{key} finished")


def summary(messages):
    return [m["params"]["progress"] if "params" in m else text_of(m["result"]) for m in messages]


@pytest.mark.parametrize("revision", [BATCHING, SESSION])
async def test_each_stream_resumes_with_its_own_missed_events(http, revision):
    session = await open_session(http, revision)
    calls = [await broken_off(http, session, count=3) for _ in range(2)]
    assert calls[0][1] != calls[1][1]
    for key, _ in calls:
        await finish(http, key)
    for key, event_id in calls * 2:
        async with resuming(http, session, event_id) as found:
            assert summary(await rest_of(found)) == [2, 3, key]


@pytest.mark.parametrize(("revision", "primed"), [("2025-06-18", False), (SESSION, True)])
async def test_only_a_client_that_can_take_an_empty_event_is_primed(http, revision, primed):
    session = await open_session(http, revision)
    async with posting(http, session, "count", values=[1]) as found:
        seen = [event async for event in found]
    assert [bool(event["data"]) for event in seen] == [False] * primed + [True, True]
    assert ("retry" in seen[0]) == primed
    assert len({event["id"] for event in seen}) == len(seen)
    response = await http.get("/mcp", headers=session | {"Last-Event-ID": seen[-1]["id"]})
    assert response.status_code == 204


async def test_a_resumption_takes_over_a_running_stream(http):
    session, key = await open_session(http), unique()
    async with posting(http, session, "steps", key=key, count=2) as first:
        event_id, _ = await next_message(first)
        async with resuming(http, session, event_id) as second:
            assert await rest_of(first) == []
            async with resuming(http, session, event_id) as third:
                assert await rest_of(second) == []
                await finish(http, key)
                assert summary(await rest_of(third)) == [2, key]


async def test_a_handler_can_free_the_connection_and_be_resumed(http):
    session, key = await open_session(http), unique()
    async with posting(http, session, "steps", key=key, count=2, detach=True) as found:
        primer, *_ = [event async for event in found]
    async with resuming(http, session, primer["id"]) as found:
        await finish(http, key)
        assert summary(await rest_of(found)) == [1, 2, key]


async def test_a_question_lost_with_its_stream_comes_again(http):
    session = await open_session(http)
    async with posting(http, session, "roots") as found:
        primer = await anext(found)
    async with resuming(http, session, primer["id"]) as found:
        _, question = await next_message(found)
        answer = {
            "jsonrpc": "2.0",
            "id": question["id"],
            "result": {"roots": [{"uri": "file:///a"}]},
        }
        await http.post("/mcp", json=answer, headers=session)
        assert summary(await rest_of(found)) == ["file:///a"]


async def test_a_gap_is_refused_and_names_the_limit():
    async with limited(max_replay_bytes=4000) as http:
        session = await open_session(http)
        key, event_id = await broken_off(http, session, count=10, size=1000)
        await finish(http, key)
        response = await http.get("/mcp", headers=session | {"Last-Event-ID": event_id})
        assert (response.status_code, limit_of(response.json())) == (410, "max_replay_bytes")


async def test_a_connected_reader_loses_nothing_to_a_small_log():
    async with limited(max_replay_bytes=4000) as http:
        session, key = await open_session(http), unique()
        async with posting(http, session, "steps", key=key, count=10, size=5000) as found:
            await finish(http, key)
            assert summary(await rest_of(found)) == [*range(1, 11), key]


async def test_an_id_from_elsewhere_gets_nothing(http):
    session, other = await open_session(http), await open_session(http)
    key, event_id = await broken_off(http, session, count=2)
    await finish(http, key)
    for headers, last, status in [
        (other, event_id, 410),
        (session, event_id + "99", 410),
        (session, "not an id", 400),
    ]:
        assert (
            await http.get("/mcp", headers=headers | {"Last-Event-ID": last})
        ).status_code == status


async def test_the_get_stream_repeats_only_the_notices_that_may_be_lost(http):
    session = await open_session(http)
    heard, lost, missed, last = uris = [f"item://{unique()}" for _ in range(4)]
    for uri in uris:
        await http.post(
            "/mcp", json=message("resources/subscribe", {"uri": uri}, 1), headers=session
        )
    async with stream(http, "GET", headers=session) as found:
        await call(http, "touch", uri=heard)
        event_id, _ = await next_message(found)
        await call(http, "touch", uri=lost)
        await next_message(found)
    await call(http, "touch", uri=missed)
    async with resuming(http, session, event_id) as found:
        assert {(await next_message(found))[1]["params"]["uri"] for _ in range(2)} == {lost, missed}
        await call(http, "touch", uri=last)
        assert (await next_message(found))[1]["params"]["uri"] == last
