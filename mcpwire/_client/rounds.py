"""Answers a stateless server's `input_required` rounds until the request is complete."""

import asyncio
from collections.abc import Awaitable, Callable

from mcpwire._client.link import Ear
from mcpwire._protocol.codes import INTERNAL_ERROR, quoted
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError


async def until_complete(
    send: Callable[[Object], Awaitable[Object]], params: Object, ear: Ear, max_rounds: int
) -> Object:
    result = await send(params)
    rounds = 0
    while (kind := result.get("resultType", "complete")) != "complete":
        if kind != "input_required":
            raise MCPError(INTERNAL_ERROR, f"The result has an unknown resultType, {quoted(kind)}")
        if (rounds := rounds + 1) > max_rounds:
            raise MCPError(INTERNAL_ERROR, f"The server still asks after {max_rounds} rounds")
        retry = dict(params)
        if questions := result.get("inputRequests"):
            # In turn, since a person may be the one to answer.
            retry["inputResponses"] = {
                key: await ear.asked(question["method"], question.get("params") or {})
                for key, question in questions.items()
            }
        else:
            # Nothing is asked, so the server wants time.
            await asyncio.sleep(min(0.05 * 2**rounds, 1))
        if "requestState" in result:
            retry["requestState"] = result["requestState"]
        result = await send(retry)
    return result
