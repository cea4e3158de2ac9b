"""Measurements of requests and their replies. Each takes a running server and a time."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from time import perf_counter

import orjson

from benchmarks import servers
from benchmarks.launch import Running, peak_mib, pipe_to
from mcpwire._bench.caller import ID, Caller, Message, result_of
from mcpwire._bench.link import BenchError
from mcpwire._bench.load import Operation, closed_loop, fixed_rate
from mcpwire._bench.meter import Meter, Sample, measuring

Measure = Callable[[Running, float], Awaitable[Sample]]

WARM_UP = 0.25  # of the measured time, before each repeat
ID_DIGITS = 10
TOKENS_A_SECOND = 800  # of a turn
LINE = 'Text from tools has "quotes" and line ends, and each of them needs an escape in JSON.\n'


def echo(size: int = 100, tool: str = "echo", progress: int = 0) -> Operation:
    """The text ends in the request's id, so no reply can pass for another."""
    padding = (LINE * (size // len(LINE) + 1))[: size - ID_DIGITS]

    def check(result: Message, id: int) -> bool:
        [content] = result["content"]
        # A structured copy would be work that the other servers are spared.
        return content["text"] == f"{padding}{id}" and "structuredContent" not in result

    params: Message = {"name": tool, "arguments": {"text": f"{padding}{ID}"}}
    if progress:
        params["_meta"] = {"progressToken": ID}
    return Operation("tools/call", params, check, progress)


def place_order() -> Operation:
    """An order of five items goes in, and comes back inside a receipt, as structure and as text."""
    address = {"street": "1 Main Street", "city": "Springfield", "country": "US"}
    items = [
        {"sku": f"sku-{count}", "quantity": count, "cents": 250, "tags": ["new", "boxed"]}
        for count in range(1, 6)
    ]
    customer = {"name": "A customer", "address": address, "note": "Ring twice."}
    order = {"shipping": "express", "customer": customer, "items": items}

    def check(result: Message, id: int) -> bool:
        [content] = result["content"]
        receipt = {"order": order | {"reference": str(id)}, "total_cents": 3750}
        return bool(result["structuredContent"] == receipt == orjson.loads(content["text"]))

    arguments = {"order": order | {"reference": str(ID)}}
    return Operation("tools/call", {"name": "place_order", "arguments": arguments}, check)


def list_tools(count: int) -> Operation:
    return Operation("tools/list", {}, lambda result, _: len(result["tools"]) == count)


def read() -> Operation:
    def check(result: Message, _: int) -> bool:
        return [each["text"] for each in result["contents"]] == [servers.DOCUMENT]

    return Operation("resources/read", {"uri": servers.DOCUMENT_URI}, check)


def repeat(operation: Operation, in_flight: int) -> Measure:
    async def measure(running: Running, seconds: float) -> Sample:
        async with running.connect() as caller:
            for time in (seconds * WARM_UP, seconds):
                sample = await closed_loop(
                    caller, operation, running.meter, in_flight=in_flight, seconds=time
                )
        return sample

    return measure


def paced(rate: int) -> Measure:
    async def measure(running: Running, seconds: float) -> Sample:
        async with running.connect() as caller:
            await closed_loop(caller, echo(), running.meter, in_flight=4, seconds=seconds * WARM_UP)
            # Twice as long, for a 99th percentile to have something to stand on.
            return await fixed_rate(caller, echo(), running.meter, rate=rate, seconds=2 * seconds)

    return measure


def large(mib: int) -> Measure:
    """Also how far the process grew, which needs one that has served nothing large before."""

    async def measure(running: Running, seconds: float) -> Sample:
        before = running.meter.resident_mib()
        sample = await repeat(echo(mib << 20), 1)(running, seconds * max(1, mib / 5))
        return sample | {"growth_mib": peak_mib(running) - before}

    return measure


def with_new_tokens(in_flight: int) -> Measure:
    """Each echo has a JWT of its own, so a server gains nothing by remembering tokens."""
    operation = echo()

    async def work(caller: Caller, tokens: list[str], latencies: list[float]) -> None:
        template = caller.template(operation.method, operation.params)
        replies: asyncio.Queue[Message] = asyncio.Queue()
        while tokens:
            headers = template.headers + f"Authorization: Bearer {tokens.pop()}\r\n".encode()
            begin = perf_counter()
            id = caller.start(template._replace(headers=headers), replies.put_nowait)
            if not operation.check(result_of(reply := await replies.get()), id):
                raise BenchError(f"Wrong reply: {reply}")
            latencies.append(perf_counter() - begin)

    async def measure(running: Running, seconds: float) -> Sample:
        assert running.sign
        async with replace(running, token="").connect() as caller:
            for count in (in_flight, in_flight + round(seconds * TOKENS_A_SECOND)):
                # Signed beforehand, since that costs more than a call does.
                tokens, latencies = [running.sign() for _ in range(count)], list[float]()
                with measuring(running.meter, latencies) as sample:
                    await asyncio.gather(
                        *(work(caller, tokens, latencies) for _ in range(in_flight))
                    )
        return sample

    return measure


async def connect(running: Running, seconds: float) -> Sample:
    """Connect, open as the era requires, make one call and leave."""
    operation = echo()
    latencies: list[float] = []
    with measuring(running.meter, latencies) as sample:
        end = perf_counter() + seconds
        while (begin := perf_counter()) < end:
            async with running.connect() as caller:
                replies: asyncio.Queue[Message] = asyncio.Queue()
                template = caller.template(operation.method, operation.params)
                id = caller.start(template, replies.put_nowait)
                reply = await replies.get()
                latencies.append(perf_counter() - begin)
            if "result" not in reply or not operation.check(reply["result"], id):
                raise BenchError(f"Wrong reply: {reply}")
    return sample


async def cold_start(running: Running, seconds: float) -> Sample:
    """From spawning to the first list. `running` has warmed the file and bytecode caches."""
    caller, link = pipe_to(running.server, running.transport, running.setup, running.log)
    begin = perf_counter()
    async with caller:
        result = await caller.request("tools/list", {})
        elapsed, meter = perf_counter() - begin, Meter(link.pid)
        if running.server != "floor" and len(result["tools"]) != running.setup.tools:
            raise BenchError(f"Wrong list: {result}")
        cpu = meter.cpu_seconds()
        return {"p50_ms": elapsed * 1e3, "cpu_us": cpu * 1e6, "resident_mib": meter.resident_mib()}
