"""The client that users hold."""

import asyncio
import contextlib
import functools
import math
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import anyio

from mcpwire import types
from mcpwire._client.callbacks import Callback, Callbacks, ProgressEar
from mcpwire._client.endpoint import RETRY_SECONDS, Endpoint, client_limits, tls_context
from mcpwire._client.link import Ear, Link
from mcpwire._client.opening import MODES
from mcpwire._client.options import SAVED, Auth, with_auth, with_bearer
from mcpwire._client.reading import ReadCall, Result, read_call, read_result
from mcpwire._client.remote import Remote, until_complete
from mcpwire._client.updates import Contents, Updates
from mcpwire._protocol.adapt import ELICIT, LIST_ROOTS, SAMPLE
from mcpwire._protocol.framing import Object, from_model, present
from mcpwire._protocol.topics import changing_lists, is_uri
from mcpwire._session.settings import MIB
from mcpwire.auth import AccessToken
from mcpwire.errors import ConnectionClosedError, MCPError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from mcpwire._client.events import Inbox
    from mcpwire._client.tasks import TaskHandle
    from mcpwire._client.webhook import WebhookHandle
    from mcpwire._front.base import BaseServer


class Client:
    """A connection to a URL, to a command that it launches, or to a Server or an app in memory."""

    def __init__(
        self,
        server: "str | Sequence[str | os.PathLike[str]] | BaseServer | ASGIApp",
        *,
        mode: str = "auto",
        transport: Literal["http", "sse"] | None = None,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        read_timeout_seconds: float | None = None,
        elicitation_callback: Callback | None = None,
        sampling_callback: Callback | None = None,
        list_roots_callback: Callback | None = None,
        logging_callback: Callback | None = None,
        log_level: types.LoggingLevel | None = None,
        message_handler: Callback | None = None,
        client_info: types.Implementation | None = None,
        capabilities: Object | None = None,
        input_required_max_rounds: int = 16,
        max_message_bytes: int = 64 * MIB,
        access_token: AccessToken | None = None,
        path: str = "/mcp",
        auth: Auth | None = None,
        verify: bool | str | os.PathLike[str] | ssl.SSLContext = True,
        inherit_env: bool = True,
        retry_seconds: float = RETRY_SECONDS,
        check_output: bool = False,
    ) -> None:
        if mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
        if not 0 <= retry_seconds < math.inf:
            raise ValueError(f"retry_seconds must be 0 or more, not {retry_seconds!r}")
        answerers = {
            ELICIT: elicitation_callback,
            SAMPLE: sampling_callback,
            LIST_ROOTS: list_roots_callback,
        }
        self._callbacks = Callbacks(self, answerers, logging_callback, message_handler)
        self._timeout = read_timeout_seconds
        self._max_rounds = input_required_max_rounds
        address: Any = getattr(server, "_runtimes", server)
        headers = with_bearer(headers or {}, access_token, in_memory=address is not server)
        self._app, self._held = None, contextlib.AsyncExitStack()
        if callable(address):
            from mcpwire._client.asgi import HostedApp

            self._app = HostedApp(address)
            address = self._app.url(path, transport)
        endpoint = Endpoint(
            address,
            transport,
            headers,
            env or {},
            cwd,
            client_limits(max_message_bytes),
            access_token,
            self._app,
            tls=tls_context(verify),
            inherit_env=inherit_env,
            retry_seconds=retry_seconds,
        )
        endpoint = with_auth(endpoint, auth)
        info = from_model(client_info) if client_info else None
        self._new_remote = functools.partial(Remote, endpoint, mode, info)
        self._log_level = log_level or ("debug" if logging_callback else None)
        self._listens = any((*answerers.values(), logging_callback, message_handler))
        implied: Object = {
            "elicitation": {"form": {}, "url": {}} if elicitation_callback else None,
            "sampling": {} if sampling_callback else None,
            "roots": {} if list_roots_callback else None,
        }
        self._capabilities = present(implied | (capabilities or {}))
        self._remote = self._new_remote()
        self._remote.closed = True
        self._outputs = None
        if check_output:
            from mcpwire._client.outputs import OutputCheck

            self._outputs = OutputCheck(self._list_tools)

    @classmethod
    def from_config(
        cls, name: str, path: str | os.PathLike[str] | None = None, **options: Any
    ) -> Self:
        """For a server in a host's config file, by default one of this folder's.

        `options` are those of `Client`, and add to the entry's own `headers` and `env`.
        """
        from mcpwire._client.config import find_target

        target = find_target(name, path)
        given = options.pop("headers", None) or {}
        headers = target.headers_with(given, without="authorization" if options.get("auth") else "")
        env = {**target.env, **(options.pop("env", None) or {})}
        if "auth" not in options or not isinstance(target.address, str):
            options["auth"] = SAVED
        options = {"transport": target.transport, "cwd": target.cwd} | options
        return cls(target.address, headers=headers, env=env, **options)

    async def __aenter__(self) -> Self:
        if not self._remote.closed:
            raise RuntimeError("The client is already open")
        self._remote = remote = self._new_remote()
        remote.ear, remote.capabilities = self._callbacks, self._capabilities
        remote.session_log_level = remote.request_log_level = self._log_level
        remote.listens = self._listens
        try:
            if self._app is not None:
                await self._held.enter_async_context(self._app.running())
            link = await remote.open()
            if self._callbacks.on_message is not None and link.revision.stateless:
                await self._follow_lists()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def _follow_lists(self) -> None:
        """A session is told of list changes unasked; a stateless client must listen for them."""
        for topic in changing_lists(self.server_capabilities):
            follower = self._remote.follow(topic)
            follower.on_change = lambda topic: self._callbacks.notified(topic, {})
            with contextlib.suppress(MCPError):
                await follower.established()

    async def __aexit__(self, *_: object) -> None:
        # A child process must be reaped even when the block was cancelled.
        with anyio.CancelScope(shield=True):
            await self._remote.aclose()
            await self._held.aclose()
        self._callbacks.relay.stop()

    @property
    def _link(self) -> Link:
        if self._remote.current is None:
            raise ConnectionClosedError("The client is not open; use it in `async with`")
        return self._remote.current

    @property
    def protocol_version(self) -> str:
        return self._link.revision.version

    @property
    def server_info(self) -> types.Implementation | None:
        info = self._link.server_info
        return read_result(types.Implementation, {"version": "", **info}) if info else None

    @property
    def server_capabilities(self) -> Object:
        return dict(self._link.introduction.get("capabilities", {}))

    @property
    def instructions(self) -> str | None:
        return self._link.introduction.get("instructions")

    async def request(
        self,
        method: str,
        params: Object | None = None,
        read_timeout_seconds: float | None = None,
        progress_callback: Callback | None = None,
    ) -> Object:
        """Any request, with its result as plain data. It answers questions and waits for a task."""
        async with (
            self._deadline(method, read_timeout_seconds),
            self._ear(progress_callback) as ear,
        ):
            result = await self._send(method, params or {}, ear, read_timeout_seconds)
            if result.get("resultType") != "task":
                return result
            from mcpwire._client.tasks import Waiter, id_of

            return await Waiter(self._remote, id_of(result), ear or self._remote).result_or_cancel()

    def _ear(self, callback: Callback | None) -> contextlib.AbstractAsyncContextManager[Ear | None]:
        return contextlib.nullcontext() if callback is None else ProgressEar(callback, self._remote)

    def _send(
        self, method: str, params: Object, ear: Ear | None, seconds: float | None
    ) -> Awaitable[Object]:
        # The refusal says more than a timeout would.
        seconds = self._timeout if seconds is None else seconds
        send = functools.partial(self._remote.request, method, ear=ear, seconds=seconds)
        return until_complete(send, params, self._remote, self._max_rounds, method == "tools/call")

    def _deadline(
        self, method: str, seconds: float | None = None
    ) -> contextlib.AbstractAsyncContextManager[object]:
        seconds = self._timeout if seconds is None else seconds
        return contextlib.nullcontext() if seconds is None else within(seconds, method)

    async def notify(self, method: str, params: Object | None = None) -> None:
        await self._remote.notify(method, params)

    async def _list(self, method: str, model: type[Result], seconds: float | None = None) -> Result:
        async with self._deadline(method):
            return read_result(model, await self._remote.list_all(method, seconds or self._timeout))

    async def list_tools(self) -> types.ListToolsResult:
        return await self._list_tools()

    async def _list_tools(self, retry_seconds: float | None = None) -> types.ListToolsResult:
        listed = await self._list("tools/list", types.ListToolsResult, retry_seconds)
        if self._outputs is not None:
            self._outputs.learn(listed)
        return listed

    async def list_resources(self) -> types.ListResourcesResult:
        return await self._list("resources/list", types.ListResourcesResult)

    async def list_resource_templates(self) -> types.ListResourceTemplatesResult:
        return await self._list("resources/templates/list", types.ListResourceTemplatesResult)

    async def list_prompts(self) -> types.ListPromptsResult:
        return await self._list("prompts/list", types.ListPromptsResult)

    async def call_tool(
        self,
        name: str,
        arguments: Object | None = None,
        read_timeout_seconds: float | None = None,
        progress_callback: Callback | None = None,
        *,
        meta: Object | None = None,
    ) -> types.CallToolResult:
        """A tool that fails gives a result with `is_error`, not an exception."""
        params, read = (
            _call(name, arguments, meta),
            await self._reader_for(name, read_timeout_seconds),
        )
        return await read(
            await self.request("tools/call", params, read_timeout_seconds, progress_callback)
        )

    async def _reader_for(self, tool: str, seconds: float | None) -> ReadCall:
        if self._outputs is None:
            return read_call
        async with self._deadline("tools/list", seconds):
            return await self._outputs.reader_for(tool)

    async def start_tool(
        self,
        name: str,
        arguments: Object | None = None,
        read_timeout_seconds: float | None = None,
        progress_callback: Callback | None = None,
        *,
        meta: Object | None = None,
    ) -> "TaskHandle":
        """`call_tool`, which returns as soon as the server has made a task, or else answered."""
        from mcpwire._client.tasks import TaskHandle, id_of

        method, params = "tools/call", _call(name, arguments, meta)
        read = await self._reader_for(name, read_timeout_seconds)
        async with (
            self._deadline(method, read_timeout_seconds),
            self._ear(progress_callback) as ear,
        ):
            result = await self._send(method, params, ear, read_timeout_seconds)
        if result.get("resultType") == "task":
            return TaskHandle(self._remote, id_of(result), on_progress=progress_callback, read=read)
        return TaskHandle(self._remote, None, result, read=read)

    def task(self, task_id: str) -> "TaskHandle":
        """A task that this caller started earlier, in any process."""
        from mcpwire._client.tasks import TaskHandle

        if not isinstance(task_id, str):
            raise TypeError(f"A task's id is a string, not {task_id!r}")
        return TaskHandle(self._remote, task_id)

    async def read_resource(self, uri: str) -> types.ReadResourceResult:
        result = await self.request("resources/read", {"uri": str(uri)})
        return read_result(types.ReadResourceResult, result)

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None
    ) -> types.GetPromptResult:
        params = {"name": name, "arguments": dict(arguments or {})}
        return read_result(types.GetPromptResult, await self.request("prompts/get", params))

    async def complete(
        self,
        ref: types.PromptReference | types.ResourceTemplateReference,
        argument: Mapping[str, str],
        context_arguments: Mapping[str, str] | None = None,
    ) -> types.CompleteResult:
        """`argument` is `{"name": ..., "value": ...}`, with what has been typed so far."""
        context = {"arguments": dict(context_arguments)} if context_arguments else None
        params = present({"ref": from_model(ref), "argument": dict(argument), "context": context})
        return read_result(types.CompleteResult, await self.request("completion/complete", params))

    def subscribe(
        self, uri: str, *others: str
    ) -> contextlib.AbstractAsyncContextManager[AsyncIterator[str]]:
        """Yields a URI after each change, and once after a reconnection. Unread ones merge."""
        return self._updates(uri, *others)

    @contextlib.asynccontextmanager
    async def watch(
        self, uri: str, *others: str
    ) -> AsyncIterator[AsyncIterator[tuple[str, types.ReadResourceResult | None]]]:
        """Yields each URI with its contents, now and after each change. None: it does not exist."""
        async with self._updates(uri, *others) as updates:
            # Subscribed first, so that no change falls between the reading and the subscription.
            for each in _uris(uri, *others):
                updates.add(each)
            yield Contents(updates, self.read_resource)

    @contextlib.asynccontextmanager
    async def _updates(self, *uris: str) -> AsyncIterator[Updates]:
        follower = self._remote.follow(*_uris(*uris))
        updates = Updates(follower)
        try:
            async with self._deadline("the subscription"):
                await follower.established()
            yield updates
        finally:
            with anyio.CancelScope(shield=True):
                await follower.aclose()

    async def list_events(self) -> types.ListEventsResult:
        from mcpwire._client.events import list_types

        async with self._deadline("events/list"):
            return await list_types(self._remote)

    @contextlib.asynccontextmanager
    async def events(
        self,
        name: str,
        arguments: Object | None = None,
        *,
        cursor: str | None = None,
        max_age: float | None = None,
        delivery: Literal["push", "poll"] | None = None,
        min_poll_interval: float = 1,
        on_gap: Callback | None = None,
    ) -> "AsyncIterator[Inbox]":
        """Yields each event after `cursor`, or from now on, in order and across reconnections."""
        from mcpwire._client.events import Inbox, Subscription

        if delivery not in ("push", "poll", None):
            raise ValueError(f"delivery must be 'push' or 'poll', not {delivery!r}")
        params = _subscription(name, arguments, cursor, max_age)
        modes, inbox = (delivery,) if delivery else ("push", "poll"), Inbox(name, cursor, on_gap)
        subscription = Subscription(self._remote, params, modes, inbox)
        subscription.min_poll_interval = min_poll_interval
        task = asyncio.create_task(subscription.run())
        try:
            async with self._deadline("the subscription"):
                await subscription.established
            yield inbox
        finally:
            task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])

    @contextlib.asynccontextmanager
    async def webhook(
        self,
        name: str,
        arguments: Object | None = None,
        *,
        url: str,
        secret: str,
        cursor: str | None = None,
        max_age: float | None = None,
        ttl: float | None = None,
        on_gap: Callback | None = None,
    ) -> "AsyncIterator[WebhookHandle]":
        """Has the server POST events to `url` for as long as the block lasts."""
        from mcpwire._client.webhook import WebhookHandle

        params = _subscription(name, arguments, cursor, max_age)
        params["delivery"] = {"mode": "webhook", "url": url, "secret": secret}
        params["ttlMs"] = None if ttl is None else int(ttl * 1000)
        webhook = WebhookHandle(self._remote, params, on_gap)
        try:
            async with self._deadline("the subscription"):
                await webhook.open()
            yield webhook
        finally:
            with anyio.CancelScope(shield=True):
                await webhook.aclose()


async def tools_of(client: Client, retry_seconds: float) -> list[types.Tool]:
    """For a group, whose other servers must not wait long for one that is down."""
    if "tools" not in client.server_capabilities:
        return []
    return (await client._list_tools(retry_seconds)).tools  # noqa: SLF001


def _uris(*given: str) -> list[str]:
    for uri in given:
        if isinstance(uri, list | tuple | set):
            raise TypeError("Give each URI as an argument of its own, as in subscribe(*uris)")
        if not is_uri(str(uri)):
            raise ValueError(f"{str(uri)!r} is not a URI with a scheme, such as config://app")
    return [*dict.fromkeys(map(str, given))]


def _call(name: str, arguments: Object | None, meta: Object | None) -> Object:
    return present({"name": name, "arguments": arguments or {}, "_meta": meta})


def _subscription(
    name: str, arguments: Object | None, cursor: str | None, max_age: float | None
) -> Object:
    age = None if max_age is None else int(max_age * 1000)
    return {"name": name, "arguments": arguments or {}, "cursor": cursor, "maxAgeMs": age}


@contextlib.asynccontextmanager
async def within(seconds: float | None, method: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield
    except TimeoutError:
        if deadline.expired():
            raise TimeoutError(f"No answer to {method} within {seconds:g} s") from None
        raise
