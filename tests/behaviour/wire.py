"""A raw client that shares no code with mcpwire. It checks every message that it receives."""

import asyncio
import contextlib
import itertools
import json
import uuid

from tests.behaviour import schema
from tests.support import PATIENCE

REVISIONS = ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28"]
BATCHING, SESSION, STATELESS = "2025-03-26", "2025-11-25", "2026-07-28"
PREFIX = "io.modelcontextprotocol/"
CAPABILITIES = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}
CLIENT = {"name": "raw", "version": "1"}
UPDATED = "notifications/resources/updated"


def unique():
    return uuid.uuid4().hex


def message(method, params=None, id=None, revision=SESSION, capabilities=CAPABILITIES):
    params = dict(params or {})
    if revision == STATELESS and id is not None:
        params["_meta"] = {
            PREFIX + "protocolVersion": revision,
            PREFIX + "clientCapabilities": capabilities,
            PREFIX + "clientInfo": CLIENT,
            **params.get("_meta", {}),
        }
    return {"jsonrpc": "2.0", **({} if id is None else {"id": id}), "method": method} | (
        {"params": params} if params else {}
    )


def hello(revision=SESSION, capabilities=CAPABILITIES):
    return {"protocolVersion": revision, "capabilities": capabilities, "clientInfo": CLIENT}


def tool(name, /, **arguments):
    return {"name": name, "arguments": arguments}


def text_of(result):
    return "".join(block["text"] for block in result["content"])


def as_list(value):
    return value if isinstance(value, list) else [value]


class Wire:
    """A subclass for each transport supplies `write`, and calls `received`."""

    transport = None

    def __init__(self, revision, capabilities=CAPABILITIES):
        self.revision = revision
        self.stateless = revision == STATELESS
        self.capabilities = capabilities
        self.inbox = []
        self.problems = []
        self.last_frame = b""
        # The method and revision of each request that may still be answered, by id.
        self.asked = {}
        self._ids = itertools.count(1000)
        self._arrived = asyncio.Event()

    async def write(self, data, sent):
        raise NotImplementedError

    def received(self, data):
        self.last_frame = data
        try:
            text = data.decode()
            assert len(text.splitlines()) == 1, "A message holds a line break"
            parsed = json.loads(text)
            self.inbox.append(parsed)
            for each in as_list(parsed):
                self._check(each)
        except (AssertionError, ValueError) as problem:
            self.problems.append(f"{problem}: {data[:300]}")
        self._arrived.set()

    def _check(self, received):
        method, revision = None, self.revision
        if "method" not in received and "id" in received:
            assert self.asked.get(received["id"]), "A reply that no request awaits"
            method, revision = self.asked[received["id"]].pop()
        schema.check(revision, received, method)

    async def send(self, sent, revision=None):
        """Takes a message, a batch, or any bytes."""
        data = sent if isinstance(sent, bytes) else json.dumps(sent).encode()
        with contextlib.suppress(ValueError, RecursionError):
            sent = json.loads(data)
        for each in as_list(sent):
            is_request = isinstance(each, dict) and not each.keys() & {"result", "error"}
            if is_request and type(each.get("id")) in (int, str):
                expected = (each.get("method"), revision or self.revision)
                self.asked.setdefault(each["id"], []).append(expected)
        await self.write(data, sent)

    async def take(self, wanted):
        async with asyncio.timeout(PATIENCE):
            while True:
                assert not self.problems
                for index, each in enumerate(self.inbox):
                    if wanted(each):
                        return self.inbox.pop(index)
                self._arrived.clear()
                await self._arrived.wait()

    async def reply(self, id):
        """With None, the error that answers a message whose id could not be read."""
        return await self.take(
            lambda m: type(m) is dict and "method" not in m and m.get("id") == id
        )

    async def next(self, method):
        return await self.take(lambda m: type(m) is dict and m.get("method") == method)

    def drain(self, method):
        """The params of each notification of this kind that has come so far."""
        found = [each for each in self.inbox if each.get("method") == method]
        self.inbox = [each for each in self.inbox if each.get("method") != method]
        return [each["params"] for each in found]

    def build(self, method, params=None, id=None, revision=None):
        id = next(self._ids) if id is None else id
        return message(method, params, id, revision or self.revision, self.capabilities)

    async def start(self, method, params=None, id=None, revision=None):
        request = self.build(method, params, id, revision)
        await self.send(request, revision)
        return request["id"]

    async def request(self, method, params=None, **options):
        return await self.reply(await self.start(method, params, **options))

    async def result(self, method, params=None, **options):
        reply = await self.request(method, params, **options)
        assert "result" in reply, reply
        return reply["result"]

    async def error(self, method, params=None, **options):
        reply = await self.request(method, params, **options)
        assert "error" in reply, reply
        return reply["error"]

    async def call(self, name, /, **arguments):
        return await self.result("tools/call", tool(name, **arguments))

    async def text(self, name, /, **arguments):
        result = await self.call(name, **arguments)
        assert not result.get("isError"), result
        return text_of(result)

    async def notify(self, method, params=None):
        await self.send(message(method, params))

    async def cancel(self, id):
        await self.notify("notifications/cancelled", {"requestId": id})

    async def open(self):
        if not self.stateless:
            self.greeting = await self.result("initialize", hello(self.revision, self.capabilities))
            await self.notify("notifications/initialized")

    async def assert_served(self):
        assert await self.text("echo", text="still here") == "still here"

    async def hold(self, id=None):
        """Start a call that runs until `mark` is called with its key. Returns its id and key."""
        key = unique()
        id = await self.start("tools/call", tool("hold", key=key), id)
        await self.call("wait", name=f"{key} started")
        return id, key

    async def converse(self, method, params, answer):
        """The reply to a request, after `answer(question)` has met each of its questions."""
        id = await self.start(method, params)
        while True:
            got = await self.take(lambda m, id=id: "id" in m and ("method" in m or m["id"] == id))
            if "method" in got:
                await self.send({"jsonrpc": "2.0", "id": got["id"], "result": answer(got)})
            elif (result := got.get("result", {})).get("resultType") == "input_required":
                answers = {key: answer(each) for key, each in result["inputRequests"].items()}
                retry = {"inputResponses": answers, "requestState": result["requestState"]}
                id = await self.start(method, params | retry)
            else:
                return got

    @contextlib.asynccontextmanager
    async def following(self, *uris, lists=()):
        """Subscribe in the way of this era. Yields the subscription's id, if it has one."""
        if self.stateless:
            wanted = {"resourceSubscriptions": uris} | {f"{k}ListChanged": True for k in lists}
            id = await self.start("subscriptions/listen", {"notifications": wanted})
            await self.next("notifications/subscriptions/acknowledged")
            yield id
            await self.cancel(id)
        else:
            for uri in uris:
                await self.result("resources/subscribe", {"uri": uri})
            yield None
            for uri in uris:
                await self.result("resources/unsubscribe", {"uri": uri})
