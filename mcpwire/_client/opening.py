"""Finds out which revision a server speaks, and opens the conversation in it."""

import asyncio
import contextlib
from typing import Any

from mcpwire._client.failures import FAILURES, Failure, HttpStatus, Unanswered, is_busy, is_denial
from mcpwire._client.link import Link
from mcpwire._client.reading import read_introduction
from mcpwire._protocol import codes, revisions
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError

MODES = ("auto", "legacy", *revisions.REVISIONS)
# Some servers of the session era say nothing at all to a method that they do not know.
_PROBE_SECONDS, _SECOND_PROBE_SECONDS = 5, 1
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
        async with link.endpoint.credentials.timeout(_PROBE_SECONDS):
            return await _discover(link, revisions.LATEST, info, capabilities)
    except TimeoutError:
        return await _after_silence(link, info, capabilities)
    except FAILURES as error:
        if not _may_be_older(error):
            raise
    return await _initialize(link, None, info, capabilities)


def _may_be_older(error: Failure) -> bool:
    """Whether the probe may have failed only because the server does not know it."""
    if is_denial(error) or is_busy(error) or error.status in (502, 504):
        return False
    if isinstance(error, MCPError):
        is_newer = error.code == codes.UNSUPPORTED_VERSION and not _supported(error.data)
        return not (is_newer or error.code in _FROM_A_STATELESS_SERVER)
    return isinstance(error, HttpStatus | Unanswered)


async def _after_silence(link: Link, info: Object, capabilities: Object) -> None:
    """The server is either an old one, or was only slow to start."""
    try:
        await _initialize(link, None, info, capabilities)
    except MCPError:
        await _discover(link, revisions.LATEST, info, capabilities)
        return
    if link.has_request_streams:
        # It is awake now, and on HTTP a session binds no other request.
        with contextlib.suppress(MCPError, OSError):
            async with asyncio.timeout(_SECOND_PROBE_SECONDS):
                await _discover(link, revisions.LATEST, info, capabilities)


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
    link.revision, link.introduction = revision, read_introduction(result)


async def _initialize(
    link: Link, pinned: revisions.Revision | None, info: Object, capabilities: Object
) -> None:
    wanted = (pinned or revisions.LATEST_SESSION).version
    params = {"protocolVersion": wanted, "capabilities": capabilities, "clientInfo": info}
    result = await link.call("initialize", params)
    agreed = revisions.REVISIONS.get(str(result.get("protocolVersion")))
    if agreed is None or agreed.stateless or pinned not in (None, agreed):
        raise _no_common_revision(link, wanted, [result.get("protocolVersion")])
    link.revision, link.introduction = agreed, read_introduction(result)
    await link.notify("notifications/initialized")


def _no_common_revision(link: Link, wanted: str, offered: list[Any]) -> MCPError:
    message = f"{link.where} offers the revisions {offered}, not {wanted}"
    return MCPError(codes.UNSUPPORTED_VERSION, message, {"supported": offered, "requested": wanted})
