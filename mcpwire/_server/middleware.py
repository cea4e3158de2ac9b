"""Wraps the method table in the user's middleware and in what the settings ask for."""

import functools
import sys
from collections.abc import Awaitable, Callable, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from mcpwire._protocol import framing
from mcpwire._protocol.framing import Object
from mcpwire._server.catalog import unknown
from mcpwire._server.context import Context
from mcpwire._server.dispatch import _for_client, route
from mcpwire._session.settings import Settings

Handler: TypeAlias = Callable[[Context[Any]], Awaitable[Object]]
Middleware: TypeAlias = Callable[[Context[Any], Handler], Awaitable[Object]]


def build_handler(middleware: Sequence[Middleware], settings: Settings) -> Handler:
    layers = [_outermost, *middleware, _innermost] if middleware else []
    if settings.allowed_tools is not None or settings.disallowed_tools:
        layers.append(functools.partial(_narrow_tools, settings))
    # An app that exports telemetry has imported the API by now. Others pay nothing for it.
    if "opentelemetry.trace" in sys.modules or "opentelemetry.metrics" in sys.modules:
        from mcpwire._server import telemetry

        if telemetry.is_configured():
            layers.insert(0, telemetry.Telemetry())
    handler: Handler = route
    for layer in reversed(layers):
        handler = _wrap(layer, handler)
    return handler


def _wrap(layer: Middleware, call_next: Handler) -> Handler:
    return lambda ctx: layer(ctx, call_next)


async def _outermost(ctx: Context[Any], call_next: Handler) -> Object:
    """Lets middleware ask questions and raise ToolError, as `route` lets a handler."""
    ctx._task = task = ctx._call.task
    try:
        result = await call_next(ctx)
    except BaseException as error:
        if ctx._round and ctx._round.unwound and task.cancelling() and not ctx._call.done:
            task.uncancel()
            return ctx._round.input_required()
        if public := _for_client(ctx, error):
            raise public from error
        raise
    finally:
        if ctx._round is not None:
            ctx._round.end()
    if not isinstance(result, dict):
        raise TypeError(f"Middleware must return the result, a dict, not {type(result).__name__}")
    return result


async def _innermost(ctx: Context[Any], call_next: Handler) -> Object:
    result = await call_next(ctx)
    # These are made of the server's own dicts, so a change for one caller would reach them all.
    if ctx.method.endswith("/list") or ctx.method in ("initialize", "server/discover"):
        result = framing.decode(framing.encode(result), max_depth=1024)
    return result


async def _narrow_tools(settings: Settings, ctx: Context[Any], call_next: Handler) -> Object:
    def exposed(name: str) -> bool:
        allowed = ("*",) if settings.allowed_tools is None else settings.allowed_tools
        return any(fnmatchcase(name, pattern) for pattern in allowed) and not any(
            fnmatchcase(name, pattern) for pattern in settings.disallowed_tools
        )

    name = ctx.params.get("name")
    if ctx.method == "tools/call" and not (type(name) is str and exposed(name)):
        raise unknown("tool", name)
    result = await call_next(ctx)
    if ctx.method == "tools/list":
        result["tools"] = [tool for tool in result["tools"] if exposed(tool["name"])]
    return result
