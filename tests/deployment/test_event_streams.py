"""Seeded property tests of the SSE reader, on what the server writes and on any bytes."""

import asyncio
import contextlib
import itertools

import httpx2
from hypothesis import given
from hypothesis import strategies as st

from mcpwire import Limits
from mcpwire._client.http import read_events
from mcpwire._protocol import framing
from mcpwire.transports._http import KEEPALIVE, events
from tests.wire.test_properties import seeded, values

cuts = st.lists(st.integers(0, 300))
PIECES = [b"data:", b"id:", b"event:", b"retry:", b"\n", b"\r", b":", b"1", "\u2028é".encode()]


def read(data, cuts=()):
    async def chunks():
        for start, end in itertools.pairwise([0, *sorted(cuts), None]):
            yield data[start:end]

    async def collect():
        headers = {"content-type": "text/event-stream"}
        async with contextlib.aclosing(chunks()) as content:
            response = httpx2.Response(200, headers=headers, content=content)
            response.request = httpx2.Request("GET", "http://127.0.0.1/mcp")
            return [(each.event, each.data) async for each in read_events(response, Limits())]

    return asyncio.run(collect())


@seeded
@given(st.lists(values, max_size=4), cuts)
def test_messages_survive_wherever_chunks_end(messages, cuts):
    data = KEEPALIVE.join(events([framing.encode(each)]) for each in messages)
    assert [framing.decode(text.encode()) for _, text in read(data, cuts)] == messages


@seeded
@given(st.lists(st.sampled_from(PIECES) | st.binary(max_size=3), max_size=60).map(b"".join), cuts)
def test_any_bytes_give_the_same_events_wherever_chunks_end(data, cuts):
    data += b"\n\n"
    assert read(data, cuts) == read(data)
