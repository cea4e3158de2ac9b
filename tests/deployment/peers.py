"""Clients that hide nothing: they never retry or reconnect, and show each message as it came."""

import asyncio
import contextlib
import itertools
import json
import socket
import ssl

import httpx2
import websockets

from mcpwire import Client
from tests.support import PATIENCE

# Each network transport, in each era that it has.
WAYS = ["http", "http-session", "ws", "ws-session", "sse"]
TRANSPORTS = ["http", "ws", "sse"]
UPDATED = "notifications/resources/updated"
LATEST = "2026-07-28"
META = {
    "io.modelcontextprotocol/protocolVersion": LATEST,
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}},
}
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {"elicitation": {"form": {}}},
    "clientInfo": {"name": "test", "version": "1"},
}
# Loading the system's certificates would take longer than most tests.
_NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_ids = itertools.count(1)


def http(**options):
    return httpx2.AsyncClient(timeout=PATIENCE, verify=_NO_CERTIFICATES, trust_env=False, **options)


def client(way, address, path="/mcp", **options):
    scheme = "ws" if way.startswith("ws") else "http"
    url = f"{scheme}://{address}{path}{'/sse' if way == 'sse' else ''}"
    return Client(url, mode=LATEST if way in ("http", "ws") else "legacy", **options)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def request(method, params=None):
    return {"jsonrpc": "2.0", "id": next(_ids), "method": method, "params": params or {}}


def stateless(method, params=None):
    """A request's `json` and `headers`."""
    message = request(method, {**(params or {}), "_meta": META | (params or {}).get("_meta", {})})
    headers = {"MCP-Protocol-Version": LATEST, "Mcp-Method": method}
    named = (message["params"].get(key) for key in ("name", "uri", "taskId"))
    if type(name := next(filter(None, named), None)) is str:
        headers["Mcp-Name"] = name
    return {"json": message, "headers": headers}


def text(reply):
    return reply["result"]["content"][0]["text"]


async def events(response):
    unread = ""
    async for chunk in response.aiter_text():
        *whole, unread = (unread + chunk).split("\n\n")
        for event in whole:
            lines = (line.partition(":") for line in event.split("\n"))
            yield {name or "comment": value.strip() for name, _, value in lines}


class Peer:
    """`address` and `headers` can be changed between requests."""

    def __init__(self, way, address, path="/mcp", headers=None):
        self.way, self.address, self.path = way, address, path
        self.headers = dict(headers or {})
        self.stateless = way in ("http", "ws")
        self.inbox = []
        self.last_event_id = None
        self.stream = None
        self._arrived = asyncio.Event()
        self._tasks = []

    async def __aenter__(self):
        self.http = http()
        try:
            await self._open()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def _open(self):
        if self.way.startswith("ws"):
            self.socket = await websockets.connect(
                f"ws://{self.address}{self.path}",
                additional_headers=self.headers,
                proxy=None,
                max_size=None,
            )
            self.stream = self._spawn(self._read_socket())
        elif self.way == "sse":
            self.path += "/sse"
            await self.open_stream()
            self.path = (await self.expect(lambda message: "endpoint" in message))["endpoint"]
        if not self.stateless:
            reply = await self.request("initialize", HELLO)
            assert "result" in reply, reply

    async def __aexit__(self, *_):
        if hasattr(self, "socket"):
            await self.socket.close()
        for task in self._tasks:
            await self.hang_up(task)
        await self.http.aclose()

    @property
    def url(self):
        return f"http://{self.address}{self.path}"

    def _spawn(self, work):
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]

    def _receive(self, message):
        self.inbox.append(message)
        self._arrived.set()

    async def _read_socket(self):
        with contextlib.suppress(websockets.ConnectionClosed):
            async for frame in self.socket:
                self._receive(json.loads(frame))

    async def _exchange(self, method, headers, message, started):
        """Returns whether the response ended in good order."""
        headers = {**self.headers, **headers}
        try:
            async with self.http.stream(method, self.url, headers=headers, json=message) as answer:
                started.set_result(answer)
                if session := answer.headers.get("mcp-session-id"):
                    self.headers["Mcp-Session-Id"] = session
                if "event-stream" in answer.headers.get("content-type", ""):
                    async for event in events(answer):
                        self._take(event)
                elif body := await answer.aread():
                    known = {"id": (message or {}).get("id"), "status": answer.status_code}
                    self._receive(known | json.loads(body))
        except httpx2.TransportError:
            return False
        return True

    def _take(self, event):
        self.last_event_id = event.get("id", self.last_event_id)
        if event.get("event") == "endpoint":
            self._receive({"endpoint": event["data"]})
        elif event.get("data"):
            self._receive(json.loads(event["data"]))
        else:
            self._receive(event)

    async def open_stream(self, last_event_id=None):
        started = asyncio.Future()
        headers = {"Last-Event-ID": last_event_id} if last_event_id else {}
        self.stream = self._spawn(self._exchange("GET", headers, None, started))
        return await asyncio.wait_for(started, PATIENCE)

    async def hang_up(self, task=None):
        task = task or self.stream
        while not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=0.1)

    async def ended(self):
        return await asyncio.wait_for(self.stream, PATIENCE)

    async def post(self, message):
        """For a message that has no reply of its own."""
        message = {"jsonrpc": "2.0", **message}
        if self.way.startswith("ws"):
            return await self.socket.send(json.dumps(message))
        return await self.http.post(self.url, headers=self.headers, json=message)

    async def send(self, method, params=None):
        """Returns the request's id. On HTTP, `latest` is then the task that reads its response."""
        sent = stateless(method, params) if self.stateless else {"json": request(method, params)}
        if self.way.startswith("ws"):
            await self.post(sent["json"])
        else:
            exchange = self._exchange(
                "POST", sent.get("headers", {}), sent["json"], asyncio.Future()
            )
            self.latest = self._spawn(exchange)
        return sent["json"]["id"]

    async def expect(self, wanted):
        async with asyncio.timeout(PATIENCE):
            while (found := next(filter(wanted, self.inbox), None)) is None:
                self._arrived.clear()
                await self._arrived.wait()
        self.inbox.remove(found)
        return found

    async def heard(self, method):
        return await self.expect(lambda message: message.get("method") == method)

    async def reply(self, request_id):
        return await self.expect(lambda each: each.get("id") == request_id and "method" not in each)

    async def request(self, method, params=None):
        return await self.reply(await self.send(method, params))

    async def start(self, name, **arguments):
        return await self.send("tools/call", {"name": name, "arguments": arguments})

    async def call(self, name, **arguments):
        return await self.reply(await self.start(name, **arguments))

    async def subscribe(self, *uris):
        """Returns the server's answer, which may be a refusal."""
        if self.stateless:
            wanted = {"notifications": {"resourceSubscriptions": uris}}
            self.listen = await self.send("subscriptions/listen", wanted)
            if self.way == "http":
                self.stream = self.latest
            return await self.expect(
                lambda each: each.get("id") == self.listen or "acknowl" in each.get("method", "")
            )
        if self.stream is None:
            await self.open_stream()
        for uri in uris:
            answer = await self.request("resources/subscribe", {"uri": uri})
        return answer

    async def updated(self, uri):
        await self.expect(lambda m: m.get("method") == UPDATED and m["params"]["uri"] == uri)

    @property
    def updates(self):
        return [each["params"]["uri"] for each in self.inbox if each.get("method") == UPDATED]


@contextlib.asynccontextmanager
async def stalled(way, address, uri):
    """Subscribes to `uri` on a socket with a small buffer, which it yields and no longer reads."""
    host, port = address.split(":")
    loop = asyncio.get_running_loop()
    listen = stateless("subscriptions/listen", {"notifications": {"resourceSubscriptions": [uri]}})
    subscribe = request("resources/subscribe", {"uri": uri})

    async def say(line, headers, body, until):
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        await loop.sock_sendall(
            raw, f"{line} HTTP/1.1\r\nHost: {address}\r\n{head}\r\n{body}".encode()
        )
        return await read(until)

    async def read(until):
        seen = b""
        async with asyncio.timeout(PATIENCE):
            while until not in seen:
                seen += (chunk := await loop.sock_recv(raw, 65536))
                assert chunk, seen
        return seen.decode("latin-1")

    with socket.socket() as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        raw.setblocking(False)
        await loop.sock_connect(raw, (host, int(port)))
        if way == "http":
            body = json.dumps(listen["json"])
            await say("POST /mcp", listen["headers"] | {"Content-Length": len(body)}, body, b"ackn")
        elif way == "http-session":
            async with Peer(way, address) as peer:
                await peer.post(subscribe)
            await say("GET /mcp", peer.headers, "", b"retry")
        elif way == "sse":
            seen = await say("GET /mcp/sse", {}, "", b"session_id")
            url = f"http://{address}{seen.split('data: ')[1].split()[0]}"
            async with http() as poster:
                for message in (request("initialize", HELLO), subscribe):
                    await poster.post(url, json=message)
                    await read(b"result")
        else:
            upgrade = {
                "Connection": "Upgrade",
                "Upgrade": "websocket",
                "Sec-WebSocket-Version": 13,
                "Sec-WebSocket-Key": "A" * 22 + "==",
            }
            await say("GET /mcp", upgrade, "", b"\r\n\r\n")
            message, answer = (listen["json"], b"ackn") if way == "ws" else (subscribe, b"result")
            frame = websockets.Frame(websockets.Opcode.TEXT, json.dumps(message).encode())
            await loop.sock_sendall(raw, frame.serialize(mask=True))
            await read(answer)
        yield raw
