"""A Context in the shape that handler-table programs expect: `server.request_context`."""

import copy
from collections.abc import Sequence
from typing import Any

from pydantic import AnyUrl

from mcpwire import types
from mcpwire._front.base import BaseServer
from mcpwire._protocol.framing import Object
from mcpwire._server.asking import LiveChannel
from mcpwire._server.context import Context, request_of
from mcpwire._session.peer import Call


class _Meta:
    def __init__(self, meta: Object) -> None:
        vars(self).update({"progressToken": None, **meta})


class _Session:
    """`related_request_id` is accepted and not needed: a message follows its own request."""

    def __init__(self, ctx: Context[Any], server: BaseServer) -> None:
        self._ctx = ctx
        self._server = server

    async def send_log_message(
        self,
        level: types.LoggingLevel,
        data: Any,
        logger: str | None = None,
        related_request_id: object = None,
    ) -> None:
        request = copy.copy(request_of(self._ctx))
        session, call = request.channel.session, request.channel.call
        if call.done and not request.revision.stateless:
            # A program may keep the session. What belongs to no request uses its own stream.
            apart = Call(None, call.method, {}, call.outbox, call.reply, call.source)
            request.channel = LiveChannel(session, apart)
        await Context(request).log(level, data, logger)

    async def send_progress_notification(
        self,
        progress_token: object,
        progress: float,
        total: float | None = None,
        message: str | None = None,
        related_request_id: object = None,
    ) -> None:
        await self._ctx.report_progress(progress, total, message)

    async def send_resource_updated(self, uri: object) -> None:
        # A subscriber has either the listed spelling or one that it made from a template.
        for spelling in {str(uri), str(AnyUrl(str(uri)))}:
            self._server.notify_updated(spelling)

    async def send_resource_list_changed(self) -> None:
        self._server.notify_list_changed("resources")

    async def send_tool_list_changed(self) -> None:
        self._server.notify_list_changed("tools")

    async def send_prompt_list_changed(self) -> None:
        self._server.notify_list_changed("prompts")

    async def create_message(
        self,
        messages: Sequence[types.SamplingMessage],
        *,
        related_request_id: object = None,
        **options: Any,
    ) -> types.CreateMessageResult:
        return await self._ctx.sample(messages, **options)

    async def list_roots(self) -> types.ListRootsResult:
        return await self._ctx.list_roots()

    async def elicit(
        self, message: str, requestedSchema: Object, related_request_id: object = None
    ) -> types.ElicitResult:
        answer = await self._ctx.elicit(message, requestedSchema)
        return types.ElicitResult(action=answer.action, content=answer.data)

    elicit_form = elicit


class RequestContext:
    def __init__(self, ctx: Context[Any], server: BaseServer) -> None:
        self.request_id = ctx.request_id
        self.meta: Any = _Meta(ctx.meta) if ctx.meta else None
        self.session = _Session(ctx, server)
        self.lifespan_context = ctx.lifespan_context
        self._ctx = ctx

    @property
    def request(self) -> Any:
        return self._ctx.request
