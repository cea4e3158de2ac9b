"""What a user asked to have measured, and the requests that this comes to on their server."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mcpwire._bench.caller import Caller, Message
from mcpwire._bench.link import BenchError, Refused, Unspoken
from mcpwire._bench.load import Operation
from mcpwire._bench.results import PART
from mcpwire._protocol import codes
from mcpwire._protocol.headers import find_mirrors
from mcpwire._protocol.topics import is_uri

LIST = "tools/list"
MAX_PAGES = 100


@dataclass(frozen=True)
class Named:
    """A tool, a resource's URI, an event type or `tools/list`."""

    name: str
    arguments: Callable[[Message], Message] | None = None
    """Makes them, given the input schema. None if the user gave none."""
    weight: int = 1

    @property
    def label(self) -> str:
        """Results get shared, and a URI's password or query may be a secret."""
        scheme, slashes, rest = self.name.partition("?")[0].partition("://")
        authority, slash, path = rest.partition("/")
        if ":" in authority.rpartition("@")[0]:
            authority = authority.rpartition("@")[2]
        return scheme + slashes + authority + slash + path

    def arguments_for(self, schema: Message) -> Message:
        return self.arguments(schema) if self.arguments else {}


@dataclass(frozen=True)
class Audience:
    """Subscribers to a resource, or to an event type."""

    topic: Named
    is_event: bool
    count: int


@dataclass(frozen=True)
class Plan:
    requests: Sequence[Named]
    audience: Audience | None
    """If there is one, its notices are measured, and the one request causes them."""
    in_flight: int
    rate: float | None
    seconds: float
    repeats: int

    def workloads(self) -> list[str]:
        """A name for each row of a transport: the whole, and then the parts of a mix."""
        if audience := self.audience:
            kind = "event" if audience.is_event else "watch"
            return [f"{kind} {audience.topic.label} x{audience.count}"]
        labels = [request.label for request in self.requests]
        if len(labels) == 1:
            return labels
        numbers = [labels[: index + 1].count(label) for index, label in enumerate(labels)]
        parts = (f"{x} #{n}" if n > 1 else x for x, n in zip(labels, numbers, strict=True))
        return ["mix", *(PART + part for part in parts)]

    def settings(self) -> dict[str, str]:
        """What shapes the figures, beyond the names of the rows."""
        if self.audience:
            return {"trigger": self.requests[0].label}
        pace = {"rate": f"{self.rate:g}"} if self.rate else {"in-flight": str(self.in_flight)}
        if len(self.requests) == 1:
            return pace
        return pace | {"mix": ", ".join(sorted(f"{r.weight} {r.label}" for r in self.requests))}


async def operations(caller: Caller, requests: Sequence[Named]) -> list[Operation]:
    names = {request.name for request in requests} - {LIST}
    try:
        tools = await _schemas(caller, LIST, "tools", names)
    except Refused as error:
        if error.code != codes.METHOD_NOT_FOUND:
            raise
        tools = {}  # it may have only resources
    return [_operation(request, tools) for request in requests]


def _operation(request: Named, tools: dict[str, Message]) -> Operation:
    name = request.name
    if name in tools:
        try:
            mirrors = find_mirrors(tools[name])
        except ValueError as error:
            raise BenchError(f"The list of tools is malformed: {error!r}") from None
        params = {"name": name, "arguments": request.arguments_for(tools[name])}
        return Operation("tools/call", params, _succeeded, mirrors=mirrors)
    if name != LIST and not is_uri(name):
        raise BenchError(f"No tool is named {name}. There are: {_some(tools)}.")
    if request.arguments:
        raise BenchError(f"{request.label} is not a tool, so it takes no arguments.")
    if name == LIST:
        return Operation(LIST, {}, lambda result, _: type(result["tools"]) is list)
    params = {"uri": name}
    return Operation("resources/read", params, lambda result, _: type(result["contents"]) is list)


def _succeeded(result: Message, id: int) -> bool:
    if result.get("isError"):
        text = " ".join(block["text"] for block in result["content"] if "text" in block)
        raise BenchError(f"The tool failed: {text[:300]}")
    if result.get("resultType") == "input_required":
        raise BenchError("The tool asked for input, which a load generator cannot give.")
    return type(result.get("content")) is list


async def stream_params(caller: Caller, event: Named) -> Message:
    try:
        kinds = await _schemas(caller, "events/list", "events", {event.name})
    except Refused as error:
        if error.code == codes.METHOD_NOT_FOUND:
            raise Unspoken(f"The server has no events ({error})") from None
        raise
    if event.name not in kinds:
        raise BenchError(f"No event type is named {event.name}. There are: {_some(kinds)}.")
    return {"name": event.name, "arguments": event.arguments_for(kinds[event.name])}


async def _schemas(caller: Caller, method: str, key: str, wanted: set[str]) -> dict[str, Message]:
    """Input schemas by name, from as many pages as it takes to find the wanted ones."""
    found: dict[str, Message] = {}
    params: Message = {}
    for _ in range(MAX_PAGES):
        page = await caller.request(method, params)
        try:
            found |= {str(each["name"]): {**each.get("inputSchema", {})} for each in page[key]}
        except (LookupError, TypeError, AttributeError) as error:
            raise BenchError(f"The list of {key} is malformed: {error!r}") from None
        if wanted <= found.keys() or not (cursor := page.get("nextCursor")):
            break
        params = {"cursor": cursor}
    return found


def _some(names: dict[str, Message]) -> str:
    return ", ".join(list(names)[:20]) or "none"
