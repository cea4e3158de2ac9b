"""What is stored of the request that made a task, and what is left out: any credential."""

import inspect
import re
from collections.abc import Iterable, MutableMapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

from pydantic_core import to_jsonable_python

from mcpwire._protocol import framing
from mcpwire._protocol.framing import Object
from mcpwire._protocol.headers import bearer_in
from mcpwire._protocol.revisions import LOG_LEVEL_KEY
from mcpwire._runtime.source import Caller, Source
from mcpwire._server.connection import as_http
from mcpwire._server.hints import annotations_in
from mcpwire._server.needs import Dependency, FromFastAPI, TheConnection, walk
from mcpwire._server.request import Request
from mcpwire._session.settings import Settings
from mcpwire.auth import AccessToken

_VERSION = 1
# In the name of a header or a query parameter. Some carry a URL, whose query may hold a key.
_SECRET_NAME = re.compile(
    r"auth|cookie|token|key|secret|passw|cred|sess|signature|\bsig\b|jwt|assert|cert"
    r"|referer|sec-websocket|\bur[il]\b",
    re.IGNORECASE,
)
_SECRET_CLAIM = re.compile(r"token$|secret|passw", re.IGNORECASE)
_SECRET_VALUE = re.compile(r"\bBearer \S|\beyJ[\w-]+\.")
# A shorter token, as in a test, may well be a tenant's name too.
_SHORTEST_TOKEN = 16
_OF_THE_URL = ("method", "scheme", "server", "client", "root_path", "path", "path_params")
_OF_A_ROUND = ("inputResponses", "requestState")


def store_call(request: Request, params: Object) -> bytes:
    source, caller = request.source, request.caller
    given = (bearer_in(source.headers), source.token.token if source.token else "")
    tokens = [each for each in given if len(each) >= _SHORTEST_TOKEN]

    def harmless(items: Iterable[tuple[str, Any]], name_rule: re.Pattern[str]) -> list[Any]:
        texts = ((item, str(item[1])) for item in items if not name_rule.search(item[0]))
        return [
            item
            for item, text in texts
            if not _SECRET_VALUE.search(text) and not any(token in text for token in tokens)
        ]

    http = None
    if source.scope is not None:
        scope = as_http(source.scope)
        query = parse_qsl(
            scope.get("query_string", b"").decode("latin-1"), True, encoding="latin-1"
        )
        headers = [[part.decode("latin-1") for part in each] for each in scope["headers"]]
        http = _plain({name: scope[name] for name in _OF_THE_URL if name in scope}) | {
            "query": harmless(query, _SECRET_NAME),
            "headers": harmless(headers, _SECRET_NAME),  # type: ignore[arg-type]
        }
    claims = _plain(dict(source.token.claims)) if source.token else {}
    return framing.encode(
        {
            "version": _VERSION,
            "params": {name: each for name, each in params.items() if name not in _OF_A_ROUND},
            "caller": caller._asdict() | {"scopes": [*caller.scopes]},
            "claims": dict(harmless(claims.items(), _SECRET_CLAIM)),
            "http": http,
        }
    )


def _plain(values: Object) -> Object:
    plain: Object = to_jsonable_python(values, serialize_unknown=True, bytes_mode="base64")
    return plain


def read_call(stored: bytes, task_id: str, settings: Settings) -> tuple[Object, Source]:
    call = framing.decode(stored, max_depth=1024)
    params, source = call["params"], Source()
    # A task always has progress, and never logs.
    params["_meta"]["progressToken"] = task_id
    params["_meta"].pop(LOG_LEVEL_KEY, None)
    source.lasting = False
    source.caller = caller = Caller(**{name: call["caller"][name] for name in Caller._fields})
    if caller.signed_in:
        source.token = AccessToken(
            subject=caller.subject,
            client_id=caller.client_id or "",
            scopes=tuple(caller.scopes),
            claims=call["claims"],
        )
    if call["http"] is not None:
        source.scope = _scope_of(call["http"], settings)
        source.headers = dict(source.scope["headers"])
    return params, source


def _scope_of(http: Object, settings: Settings) -> MutableMapping[str, Any]:
    ends = {name: tuple(http[name]) for name in ("server", "client") if http.get(name)}
    return {
        **{name: http[name] for name in _OF_THE_URL if name in http},
        **ends,
        "type": "http",
        "http_version": "1.1",
        "query_string": urlencode([*map(tuple, http["query"])], encoding="latin-1").encode(),
        "headers": [tuple(part.encode("latin-1") for part in each) for each in http["headers"]],
        "app": settings.mounted_in,
        "state": dict(settings.app_state),
    }


def checks_credentials(guard: Dependency) -> bool:
    """Such a guard has passed before the task was made, and could only fail in it."""
    if guard.has_teardown:
        return False
    for need in walk([guard]):
        if isinstance(need, TheConnection):
            return True
        if isinstance(need, FromFastAPI) and _is_secret(need.parameter):
            return True
        if (
            isinstance(need, Dependency)
            and not need.is_native
            and any(map(_is_secret, need.others))
        ):
            return True
    return False


def _is_secret(parameter: inspect.Parameter) -> bool:
    marks = (*annotations_in(parameter.annotation), parameter.default)
    names = (f"{type(mark).__name__} {getattr(mark, 'alias', '')}" for mark in marks)
    return bool(_SECRET_NAME.search(" ".join((parameter.name, *names))))
