"""The methods with which a client opens a conversation and keeps it up."""

from typing import Any

from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_params, bad_request
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import LATEST_SESSION, REVISIONS
from mcpwire._protocol.topics import LIST_TOPICS
from mcpwire._server.context import Context
from mcpwire._server.dispatch import checked_level
from mcpwire._session.session import CLIENT, LEVEL, TOPIC

# It is kept for as long as the session lasts.
_MAX_CLIENT_BYTES = 256 * 1024


async def initialize(ctx: Context[Any]) -> Object:
    params, engine = ctx.params, ctx._host.engine
    requested, capabilities = params.get("protocolVersion"), params.get("capabilities") or {}
    if type(requested) is not str or type(capabilities) is not dict:
        raise bad_params('initialize needs a "protocolVersion" string and a "capabilities" object')
    if ctx._call.reply != ctx._call.outbox.reply:
        raise bad_request("initialize cannot be part of a batch")
    revision = REVISIONS.get(requested)
    if revision is None or revision.stateless:
        revision = LATEST_SESSION
    agreed = {"protocolVersion": revision.version}
    client = framing.encode(
        {**agreed, "capabilities": capabilities, "info": params.get("clientInfo")}
    )
    if len(client) > _MAX_CLIENT_BYTES:
        raise bad_params(f"clientInfo and capabilities are over {_MAX_CLIENT_BYTES} bytes")
    lists = LIST_TOPICS.values() if engine.pushes else ()
    await ctx._session.update({CLIENT: client.decode(), **{TOPIC + each: "1" for each in lists}})
    return {**agreed, "serverInfo": engine.info, **engine.introduction()}


async def discover(ctx: Context[Any]) -> Object:
    return {"supportedVersions": list(REVISIONS), **ctx._host.engine.introduction()}


async def ping(ctx: Context[Any]) -> Object:
    return {}


async def set_level(ctx: Context[Any]) -> Object:
    await ctx._session.update({LEVEL: checked_level(ctx.params.get("level"))})
    return {}
