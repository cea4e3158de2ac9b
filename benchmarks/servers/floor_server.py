"""The floor: orjson on the same pipe or uvicorn, with no validation, dispatch, task or guard.

It looks at a message only as far as it must for the same generator to drive and check it.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
import uvloop

from benchmarks import servers

Json = dict[str, Any]
Receive = Callable[[], Awaitable[Json]]
Send = Callable[[Json], Awaitable[None]]

JSON = (b"content-type", b"application/json")
EVENTS = (b"content-type", b"text/event-stream")
streams: list[Send] = []  # HTTP+SSE clients, by the number in their POST address
listeners: dict[Send, Any] = {}  # each with its subscription's id
sockets: set[Send] = set()


def answer(request: Json) -> bytes:
    arguments = request["params"].get("arguments")
    result = {"content": [{"type": "text", "text": arguments.popitem()[1]}]} if arguments else {}
    return orjson.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})


def event(data: bytes, name: bytes = b"message") -> Json:
    body = b"event: %b\ndata: %b\n\n" % (name, data)
    return {"type": "http.response.body", "body": body, "more_body": True}


def notice(method: str, params: Json, id: int | None = None) -> bytes:
    if id is not None:
        params["_meta"] = {"io.modelcontextprotocol/subscriptionId": id}
    return orjson.dumps({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params})


async def publish(uri: str) -> None:
    for send, id in list(listeners.items()):
        await send(event(notice("resources/updated", {"uri": uri}, id)))
    text = notice("resources/updated", {"uri": uri}).decode()
    for send in list(sockets):
        await send({"type": "websocket.send", "text": text})


async def stream(receive: Receive, send: Send, first: Json) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [EVENTS]})
    await send(first)
    while (await receive())["type"] != "http.disconnect":
        pass


async def post(query: bytes, receive: Receive, send: Send) -> None:
    chunks = [await receive()]
    while chunks[-1].get("more_body"):
        chunks.append(await receive())
    request = orjson.loads(b"".join([chunk["body"] for chunk in chunks]))
    if request["method"] == "subscriptions/listen":
        listeners[send] = id = request["id"]
        await stream(receive, send, event(notice("subscriptions/acknowledged", {}, id)))
        del listeners[send]
        return
    if request["params"].get("name") == "publish":
        await publish(request["params"]["arguments"]["uri"])
    body = answer(request) if "id" in request else b""
    if body and query:
        await streams[int(query)](event(body))
        body = b""
    headers = [JSON, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200 if body else 202, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def websocket(receive: Receive, send: Send) -> None:
    await receive()
    await send({"type": "websocket.accept", "subprotocol": "mcp"})
    try:
        while text := (await receive()).get("text"):
            request = orjson.loads(text)
            if request["method"] == "resources/subscribe":
                sockets.add(send)
            elif request["params"].get("name") == "publish":
                await publish(request["params"]["arguments"]["uri"])
            if "id" in request:
                await send({"type": "websocket.send", "text": answer(request).decode()})
    finally:
        sockets.discard(send)


async def app(scope: Json, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await websocket(receive, send)
    elif scope.get("method") == "POST":
        await post(scope["query_string"], receive, send)
    elif scope.get("method") == "GET":
        streams.append(send)
        await stream(receive, send, event(b"/mcp?%d" % (len(streams) - 1), b"endpoint"))


async def stdio() -> None:
    reader = asyncio.StreamReader(limit=1 << 26)
    loop = asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
    writer, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout)
    async for line in reader:
        if "id" in (request := orjson.loads(line)):
            writer.write(answer(request) + b"\n")


if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        uvloop.run(stdio())
    else:
        servers.serve(app, sys.argv[2])
