"""What a handler knows of its request, and what it can say to the client meanwhile."""

import asyncio
import math
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, overload

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python
from typing_extensions import TypeVar

from mcpwire._protocol import framing
from mcpwire._protocol.adapt import ELICIT, LIST_ROOTS, SAMPLE
from mcpwire._protocol.codes import bad_params
from mcpwire._protocol.framing import Object, RequestId
from mcpwire._protocol.headers import Headers
from mcpwire._protocol.revisions import (
    CAPABILITIES_KEY,
    CLIENT_INFO_KEY,
    LOG_LEVEL_KEY,
    SEVERITY,
    Revision,
)
from mcpwire._server.schemas import describe
from mcpwire._session.outbox import Outbox
from mcpwire._session.peer import Call
from mcpwire._session.session import InsufficientScope, Session, Source
from mcpwire.auth import AccessToken
from mcpwire.types import (
    Answer,
    CreateMessageRequestParams,
    CreateMessageResult,
    ElicitResult,
    ListRootsResult,
    LoggingLevel,
    SamplingMessage,
)

if TYPE_CHECKING:
    from starlette.requests import HTTPConnection

    from mcpwire._server.asking import Round
    from mcpwire._server.runtime import Runtime

State = TypeVar("State", default=Any)
Model = TypeVar("Model", bound=BaseModel)

# True in a plain function's worker thread, and in what that has the event loop run for it.
IN_WORKER = ContextVar("mcpwire.in_worker", default=False)


class Context(Generic[State]):
    """One request. `Context[T]` types the value that the server's lifespan yields."""

    _round: "Round | None" = None
    _task: "asyncio.Task[Any]"
    _progress = -math.inf
    # Whether the result may depend on who asks, which rules out a public cache.
    _personal = False

    def __init__(
        self, host: "Runtime", session: Session, call: Call, meta: Object, revision: Revision
    ) -> None:
        self.method = call.method
        self.params = call.params
        self.meta = meta
        self._host = host
        self._session = session
        self._call = call
        self._revision = revision

    @property
    def request_id(self) -> RequestId | None:
        """None for a notification."""
        return self._call.id

    @property
    def protocol_version(self) -> str:
        return self._revision.version

    @property
    def client_capabilities(self) -> Object:
        if self._revision.stateless:
            return dict(self.meta[CAPABILITIES_KEY])
        return dict(self._session.client.get("capabilities", {}))

    @property
    def client_info(self) -> Object | None:
        stateless = self._revision.stateless
        info = self.meta.get(CLIENT_INFO_KEY) if stateless else self._session.client.get("info")
        return info if isinstance(info, dict) else None

    @property
    def lifespan_context(self) -> State:
        state: State = self._host.state
        return state

    @property
    def request(self) -> "HTTPConnection | None":
        """The HTTP or WebSocket request that brought this call. None on other transports."""
        if (source := self._source) is None:
            return None
        from starlette.requests import HTTPConnection, Request

        self._personal = True
        return (Request if source.scope["type"] == "http" else HTTPConnection)(source.scope)

    @property
    def headers(self) -> Mapping[str, str]:
        request = self.request
        return {} if request is None else request.headers

    @property
    def access_token(self) -> AccessToken | None:
        """The caller, as the token on this very request shows them."""
        return self._source.token if self._source else None

    async def report_progress(
        self, progress: float, total: float | None = None, message: str | None = None
    ) -> None:
        """Sent only if the client asked for progress and `progress` has grown."""
        token = framing.id_of(self.meta, "progressToken")
        if token is None or not self._progress < progress < math.inf:
            return
        self._progress = progress
        params: Object = {"progressToken": token, "progress": progress}
        if total is not None and math.isfinite(total):
            params["total"] = total
        if message is not None:
            params["message"] = message
        await self.notify("notifications/progress", params)

    async def log(self, level: LoggingLevel, data: Any, logger_name: str | None = None) -> None:
        if level not in SEVERITY:
            raise ValueError(f"The log level must be one of {', '.join(SEVERITY)}, not {level!r}")
        wanted = self._log_level
        if wanted is not None and SEVERITY[level] >= SEVERITY[wanted]:
            data = to_jsonable_python(data, serialize_unknown=True, bytes_mode="base64")
            named = {} if logger_name is None else {"logger": logger_name}
            await self.notify("notifications/message", {"level": level, "data": data, **named})

    async def debug(self, data: Any, logger_name: str | None = None) -> None:
        await self.log("debug", data, logger_name)

    async def info(self, data: Any, logger_name: str | None = None) -> None:
        await self.log("info", data, logger_name)

    async def warning(self, data: Any, logger_name: str | None = None) -> None:
        await self.log("warning", data, logger_name)

    async def error(self, data: Any, logger_name: str | None = None) -> None:
        await self.log("error", data, logger_name)

    async def notify(self, method: str, params: Object | None = None) -> None:
        """Send a notification about this request. After its reply, this does nothing."""
        outbox = self._outbox
        if outbox.full:
            await outbox.room()
        if outbox.streams and not self._call.done:
            outbox.send(framing.notification(method, params))
            # A turn for the writer and one for the socket, in case the handler now computes.
            await asyncio.sleep(0)
            await asyncio.sleep(0)

    async def close_sse_stream(self) -> None:
        """Free the HTTP connection. The client comes back for the rest; elsewhere a no-op."""
        if self._revision.primed_streams:
            self._outbox.hang_up()

    @overload
    async def elicit(
        self, message: str, schema: type[Model], *, key: str | None = None
    ) -> Answer[Model]: ...
    @overload
    async def elicit(
        self, message: str, schema: Object, *, key: str | None = None
    ) -> Answer[Object]: ...
    async def elicit(
        self, message: str, schema: type[BaseModel] | Object, *, key: str | None = None
    ) -> Answer[Any]:
        """Ask the user to fill in a form. Code before a question may run again: ask, then act."""
        from mcpwire._server.forms import form_schema, read_form

        params = {"mode": "form", "message": message, "requestedSchema": form_schema(schema)}
        result = _read(ElicitResult, await self._ask(ELICIT, params, key))
        accepted = result.action == "accept"
        return Answer(result.action, read_form(schema, result.content or {}) if accepted else None)

    async def elicit_url(
        self, message: str, url: str, elicitation_id: str | None = None, *, key: str | None = None
    ) -> Answer[None]:
        """Ask the user to open a page. Accepting means only that they agreed to open it."""
        params = {"mode": "url", "message": message, "url": url}
        if elicitation_id is not None:
            params["elicitationId"] = elicitation_id
        return Answer(_read(ElicitResult, await self._ask(ELICIT, params, key)).action, None)

    async def sample(
        self,
        messages: str | Sequence[str | SamplingMessage | Object],
        *,
        max_tokens: int = 1024,
        key: str | None = None,
        **options: Any,
    ) -> CreateMessageResult:
        """Ask the client's model. `options` are fields of `CreateMessageRequestParams`."""
        turns: list[Any] = [
            {"role": "user", "content": each} if isinstance(each, str) else each
            for each in ([messages] if isinstance(messages, str) else messages)
        ]
        params = CreateMessageRequestParams(messages=turns, max_tokens=max_tokens, **options)
        if params.model_extra:
            raise TypeError(f"sample() has no option {', '.join(params.model_extra)}")
        return _read(CreateMessageResult, await self._ask(SAMPLE, params._wire(), key))

    async def list_roots(self, *, key: str | None = None) -> ListRootsResult:
        return _read(ListRootsResult, await self._ask(LIST_ROOTS, {}, key))

    async def _ask(self, method: str, params: Object, key: str | None) -> Object:
        from mcpwire._server.asking import ask

        if self._call.done:
            raise RuntimeError("The request has ended, so its client cannot be asked")
        return await ask(self, method, params, key)

    @property
    def _source(self) -> Source | None:
        source: Source | None = self._call.source
        return source

    @property
    def _outbox(self) -> Outbox:
        # A notification's POST is over at once, so what follows from it uses the session's stream.
        return self._session.outbox if self._call.id is None else self._call.outbox

    @property
    def _caller(self) -> str:
        return self._source.caller if self._source else ""

    @property
    def _mirrored_headers(self) -> Headers | None:
        return self._source.headers if self._source and self._source.mirrored else None

    @property
    def _log_level(self) -> str | None:
        if self._revision.stateless:
            # A listen's stream is for change notices alone.
            return None if self.method == "subscriptions/listen" else self.meta.get(LOG_LEVEL_KEY)
        return self._session.log_level or "debug"

    def _has_scopes(self, scopes: Collection[str]) -> bool:
        # Whoever launches a process can already do all that it does.
        if not scopes or self._source is None:
            return True
        self._personal = True
        token = self._source.token
        return token is not None and all(scope in token.scopes for scope in scopes)

    def _require_scopes(self, scopes: Collection[str]) -> None:
        if not self._has_scopes(scopes):
            raise InsufficientScope(scopes)


def _read(model: type[Model], answer: Object) -> Model:
    try:
        return model.model_validate(answer)
    except ValidationError as error:
        raise bad_params(f"The answer is not a valid {error.title}: {describe(error)}") from None
