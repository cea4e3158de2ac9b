"""What a server is, whether or not it runs, and the methods with which it tells a client so."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_params, bad_request
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import checked_level
from mcpwire._protocol.topics import LIST_TOPICS
from mcpwire._runtime.session import CLIENT, LEVEL, TOPIC
from mcpwire._server import subscriptions
from mcpwire._server.context import Context
from mcpwire._server.handlers import Handlers
from mcpwire._server.request import Request
from mcpwire._session.settings import Settings
from mcpwire.types import CacheHint

CallNext: TypeAlias = Callable[[Context[Any]], Awaitable[Object]]
Middleware: TypeAlias = Callable[[Context[Any], CallNext], Awaitable[Object]]

# It is kept for as long as the session lasts.
_MAX_CLIENT_BYTES = 256 * 1024


@dataclass(eq=False, repr=False)
class Definition:
    """It has no event loop, so any number of runtimes can share it."""

    handlers: Handlers
    info: Object
    settings: Settings
    lifespan: Callable[[], contextlib.AbstractAsyncContextManager[Any]]
    instructions: str | None = None
    pushes: bool = True
    extra_capabilities: Object = field(default_factory=dict)
    cache_hints: Mapping[str, CacheHint] = field(default_factory=dict)
    middleware: list[Middleware] = field(default_factory=list)

    def __post_init__(self) -> None:
        handlers = self.handlers
        handlers.methods |= {
            "initialize": self._initialize,
            "server/discover": self._discover,
            "ping": _ping,
            "logging/setLevel": _set_level,
            "subscriptions/listen": functools.partial(subscriptions.listen, handlers, self.pushes),
        }
        if self.pushes:
            handlers.methods |= {
                "resources/subscribe": functools.partial(subscriptions.subscribe, handlers),
                "resources/unsubscribe": subscriptions.unsubscribe,
            }

    def introduction(self) -> Object:
        handlers = self.handlers
        capabilities: Object = {"logging": {}}
        capabilities |= {kind: {"listChanged": self.pushes} for kind in handlers.lists}
        if "resources" in capabilities:
            capabilities["resources"]["subscribe"] = handlers.subscribable
        if "completion/complete" in handlers.methods:
            capabilities["completions"] = {}
        said = {} if self.instructions is None else {"instructions": self.instructions}
        return {"capabilities": capabilities | self.extra_capabilities, **said}

    async def _discover(self, request: Request) -> Object:
        introduction = self.introduction()
        capabilities = introduction["capabilities"]
        for name, declared in self.handlers.extension_capabilities.items():
            capabilities[name] = capabilities.get(name, {}) | declared
        return {"supportedVersions": list(self.settings.revisions), **introduction}

    async def _initialize(self, request: Request) -> Object:
        params, call = request.params, request.channel.call
        requested, capabilities = params.get("protocolVersion"), params.get("capabilities") or {}
        if type(requested) is not str or type(capabilities) is not dict:
            needs = 'a "protocolVersion" string and a "capabilities" object'
            raise bad_params(f"initialize needs {needs}")
        if call.reply != call.outbox.reply:
            raise bad_request("initialize cannot be part of a batch")
        offered = [name for name, each in self.settings.revisions.items() if not each.stateless]
        agreed = {"protocolVersion": requested if requested in offered else offered[0]}
        said = {**agreed, "capabilities": capabilities, "info": params.get("clientInfo")}
        if len(client := framing.encode(said)) > _MAX_CLIENT_BYTES:
            raise bad_params(f"clientInfo and capabilities are over {_MAX_CLIENT_BYTES} bytes")
        if request.channel.session.forgetful:
            return {**agreed, "serverInfo": self.info, **_without_a_session(self.introduction())}
        lists = {TOPIC + topic: "1" for topic in LIST_TOPICS.values() if self.pushes}
        await request.channel.session.update({CLIENT: client.decode(), **lists})
        return {**agreed, "serverInfo": self.info, **self.introduction()}


def _without_a_session(introduction: Object) -> Object:
    """Nothing would remember a subscription or a log level, and no stream would carry a notice."""
    capabilities = introduction["capabilities"]
    del capabilities["logging"]
    for kind in LIST_TOPICS.keys() & capabilities.keys():
        capabilities[kind] = dict.fromkeys(capabilities[kind], False)
    return introduction


async def _ping(request: Request) -> Object:
    return {}


async def _set_level(request: Request) -> Object:
    await request.channel.session.update({LEVEL: checked_level(request.params.get("level"))})
    return {}
