"""Turns a router's registrations into handlers and middleware that keep to that router."""

import functools
from typing import Any

from pydantic import BaseModel

from mcpwire._protocol.codes import unknown_method
from mcpwire._protocol.framing import Object
from mcpwire._server.context import Context, own_request_of
from mcpwire._server.definition import CallNext, Middleware
from mcpwire._server.failures import Locate
from mcpwire._server.hooks import Hook
from mcpwire._server.placement import Placement
from mcpwire._server.request import Request
from mcpwire.errors import ToolError


async def answer_method(hook: Hook, placement: Placement, request: Request) -> Object:
    if not await placement.shows(request):
        raise unknown_method(request.method)
    placement.require_scopes(request)
    result = await hook(request)
    if isinstance(result, BaseModel):
        return result.model_dump(mode="json", by_alias=True)
    return dict(result or {})


async def hear_notification(hook: Hook, placement: Placement, request: Request) -> None:
    if placement.has_scopes(request) and await placement.shows(request):
        await hook(request)


class Unsuccessful(ToolError):
    """What middleware's dependencies see of a tool error or a question, so that they roll back."""

    def __init__(self, result: Object) -> None:
        super().__init__("The call failed, or will be sent again")
        self.result = result


def _raise_unless_done(result: Any) -> None:
    if type(result) is dict and (result.get("isError") or "requestState" in result):
        raise Unsuccessful(result)


async def _with_dependencies(hook: Hook, ctx: Context[Any], call_next: CallNext) -> Object:
    try:
        result: Object = await hook(own_request_of(ctx), call_next, judge=_raise_unless_done)
    except Unsuccessful as unsuccessful:
        return unsuccessful.result
    return result


def middleware_of(hook: Hook, placement: Placement, locate: Locate) -> Middleware:
    placed = hook.placed(placement.home)
    layer: Middleware = hook.function
    if placed.needs or placed is not hook:
        layer = functools.partial(_with_dependencies, placed)
    if not placement.path:
        return layer

    async def for_its_entries(ctx: Context[Any], call_next: CallNext) -> Object:
        if not any(map(placement.holds, await locate(own_request_of(ctx)))):
            return await call_next(ctx)
        if not placement.prefix or ctx.method not in ("tools/call", "prompts/get"):
            return await layer(ctx, call_next)
        return await _by_its_own_name(layer, placement.prefix, ctx, call_next)

    return for_its_entries


async def _by_its_own_name(
    layer: Middleware, prefix: str, ctx: Context[Any], call_next: CallNext
) -> Object:
    """A check such as `name.startswith("delete_")` must hold under any prefix."""

    async def with_prefix(inner: Context[Any]) -> Object:
        params = inner.params
        inner.params = {**params, "name": prefix + str(params.get("name"))}
        try:
            return await call_next(inner)
        finally:
            inner.params = params

    params = ctx.params
    ctx.params = {**params, "name": params["name"].removeprefix(prefix)}
    try:
        return await layer(ctx, with_prefix)
    finally:
        ctx.params = params
