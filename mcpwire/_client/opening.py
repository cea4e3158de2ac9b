"""Finds out which revision a server speaks, and opens the conversation in it."""

import asyncio
from typing import Any

from mcpwire._client.endpoint import HttpStatus
from mcpwire._client.link import Link
from mcpwire._protocol import codes, revisions
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError

MODES = ("auto", "legacy", *revisions.REVISIONS)
# Some servers of the session era say nothing at all to a method that they do not know.
_PROBE_SECONDS = 5
_FROM_A_STATELESS_SERVER = (
    codes.HEADER_MISMATCH,
    codes.MISSING_CAPABILITY,
    codes.FORBIDDEN,
    codes.LIMIT_EXCEEDED,
    codes.UNAVAILABLE,
)


def envelope(revision: revisions.Revision, info: Object, capabilities: Object) -> Object:
    return {
        revisions.VERSION_KEY: revision.version,
        revisions.CLIENT_INFO_KEY: info,
        revisions.CAPABILITIES_KEY: capabilities,
    }


async def introduce(link: Link, mode: str, info: Object, capabilities: Object) -> None:
    pinned = revisions.REVISIONS.get(mode)
    if pinned is not None and pinned.stateless:
        return await _discover(link, pinned, info, capabilities)
    if mode != "auto" or not link.may_be_stateless:
        return await _initialize(link, pinned, info, capabilities)
    try:
        async with asyncio.timeout(None if link.has_request_streams else _PROBE_SECONDS):
            return await _discover(link, revisions.LATEST, info, capabilities)
    except TimeoutError:
        try:
            return await _initialize(link, None, info, capabilities)
        except MCPError:
            # It was only slow to start.
            return await _discover(link, revisions.LATEST, info, capabilities)
    except HttpStatus as error:
        if error.status in (401, 403):
            raise
    except MCPError as error:
        if error.code in _FROM_A_STATELESS_SERVER:
            raise
        if error.code == codes.UNSUPPORTED_VERSION and not _supported(error.data):
            raise
    return await _initialize(link, None, info, capabilities)


def _supported(data: Any) -> list[str]:
    offered = data.get("supported") if isinstance(data, dict) else None
    return [
        version
        for version in revisions.REVISIONS
        if isinstance(offered, list) and version in offered
    ]


async def _discover(
    link: Link, revision: revisions.Revision, info: Object, capabilities: Object
) -> None:
    params = {"_meta": envelope(revision, info, capabilities)}
    try:
        result = await link.call("server/discover", params)
    except MCPError as error:
        if error.code != codes.UNSUPPORTED_VERSION or revision.version not in _supported(
            error.data
        ):
            raise
        # Behind one address, an older process may have answered for newer ones.
        result = await link.call("server/discover", params)
    offered = result.get("supportedVersions")
    if not isinstance(offered, list):
        raise MCPError(codes.METHOD_NOT_FOUND, f"{link.where} does not speak {revision.version}")
    if revision.version not in offered:
        raise _no_common_revision(link, revision.version, offered)
    link.revision, link.introduction = revision, result


async def _initialize(
    link: Link, pinned: revisions.Revision | None, info: Object, capabilities: Object
) -> None:
    wanted = (pinned or revisions.LATEST_SESSION).version
    params = {"protocolVersion": wanted, "capabilities": capabilities, "clientInfo": info}
    result = await link.call("initialize", params)
    agreed = revisions.REVISIONS.get(str(result.get("protocolVersion")))
    if agreed is None or agreed.stateless or pinned not in (None, agreed):
        raise _no_common_revision(link, wanted, [result.get("protocolVersion")])
    link.revision, link.introduction = agreed, result
    await link.notify("notifications/initialized")


def _no_common_revision(link: Link, wanted: str, offered: list[Any]) -> MCPError:
    message = f"{link.where} offers the revisions {offered}, not {wanted}"
    return MCPError(codes.UNSUPPORTED_VERSION, message, {"supported": offered, "requested": wanted})
