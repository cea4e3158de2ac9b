"""What is stored of the request that made a task, and what is left out: any credential."""

import functools
import re
from collections.abc import Iterable, MutableMapping
from typing import Any
from urllib.parse import parse_qsl, urlencode

from pydantic_core import to_jsonable_python

from mcpwire._protocol import framing
from mcpwire._protocol.framing import EncodeError, Object
from mcpwire._protocol.headers import bearer_in
from mcpwire._protocol.revisions import LOG_LEVEL_KEY
from mcpwire._runtime.source import Caller, Source
from mcpwire._server.connection import as_http
from mcpwire._server.request import Request
from mcpwire._session.settings import Settings
from mcpwire.auth import LooseToken

_VERSION = 1
# In the lower-case name of a header or a query parameter. Some carry a URL, which may hold a key.
_SECRET_NAME = re.compile(
    r"auth|cookie|token|key|secret|passw|cred|sess|signature|\bsig\b|jwt|assert|cert"
    r"|referer|sec-websocket|\bur[il]\b"
)
# In that of a claim, or of a key in `_meta`.
_SECRET_KEY = re.compile(r"tokens?$|secret|passw|cookie|api.?key|credential")
_SECRET_VALUE = re.compile(r"Bearer \S|eyJ[\w-]+\.")
# A shorter token, as in a test, may well be a tenant's name too.
_SHORTEST_TOKEN = 16
_LONGEST_NAME = 256
_OF_THE_URL = ("method", "scheme", "server", "client", "root_path", "path", "path_params")
_OF_A_ROUND = ("inputResponses", "requestState")


# The same few names come with every request.
@functools.lru_cache(maxsize=256)
def _matches(name: str, rule: re.Pattern[str]) -> bool:
    return bool(rule.search(name.lower()))


def _names_secret(name: str, rule: re.Pattern[str]) -> bool:
    return len(name) > _LONGEST_NAME or _matches(name, rule)


class _Sieve:
    def __init__(self, source: Source) -> None:
        given = (bearer_in(source.headers), source.token.token if source.token else "")
        self._tokens = [each for each in given if len(each) >= _SHORTEST_TOKEN]

    def is_secret(self, text: str) -> bool:
        return bool(_SECRET_VALUE.search(text)) or any(token in text for token in self._tokens)

    def pairs(self, pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
        return [
            (name, value)
            for name, value in pairs
            if not (_names_secret(name, _SECRET_NAME) or self.is_secret(value))
        ]

    def data(self, value: Any) -> Any:
        if type(value) is list:
            return [self.data(each) for each in value if not self._is_secret_text(each)]
        if type(value) is not dict:
            return value
        return {
            key: self.data(each)
            for key, each in value.items()
            if not (_names_secret(key, _SECRET_KEY) or self._is_secret_text(each))
        }

    def _is_secret_text(self, value: object) -> bool:
        return type(value) is str and self.is_secret(value)

    def can_store(self, value: object) -> bool:
        try:
            return not self.is_secret(framing.encode(value).decode())
        except EncodeError:
            return False


def store_call(request: Request, params: Object, checked: Object, passed: list[str]) -> bytes:
    """`params` are as sent, and `checked` is the arguments as middleware passed them on."""
    source, caller, sieve = request.source, request.caller, _Sieve(request.source)
    sent = params.get("arguments")
    sent = sent if type(sent) is dict else {}
    changed = {key: each for key, each in checked.items() if key not in sent or sent[key] != each}
    pinned = {key: each for key, each in changed.items() if sieve.can_store(each)}
    # Middleware must give the others again, and the client's own must not stand in for them.
    sent = {key: each for key, each in sent.items() if key in pinned or key not in changed}
    params = {name: each for name, each in params.items() if name not in _OF_A_ROUND}
    return framing.encode(
        {
            "version": _VERSION,
            "params": params | {"arguments": sent, "_meta": sieve.data(params["_meta"])},
            "pinned": pinned,
            "removed": [key for key in sent if key not in checked],
            "passed": passed,
            "caller": caller._asdict() | {"scopes": [*caller.scopes]},
            "claims": sieve.data(_plain(dict(source.token.claims))) if source.token else {},
            "http": source.scope and _http_of(as_http(source.scope), sieve),
        }
    )


def _http_of(scope: MutableMapping[str, Any], sieve: _Sieve) -> Object:
    text = scope.get("query_string", b"").decode("latin-1")
    query = parse_qsl(text, keep_blank_values=True, encoding="latin-1") if text else []
    headers = ((name.decode("latin-1"), each.decode("latin-1")) for name, each in scope["headers"])
    url = {name: scope[name] for name in _OF_THE_URL if name in scope}
    if "path_params" in url:
        url["path_params"] = _plain(url["path_params"])
    return url | {"query": sieve.pairs(query), "headers": sieve.pairs(headers)}


def _plain(values: Object) -> Object:
    plain: Object = to_jsonable_python(values, serialize_unknown=True, bytes_mode="base64")
    return plain


class StoredCall:
    def __init__(self, stored: bytes, task_id: str, settings: Settings) -> None:
        call = framing.decode(stored, max_depth=1024)
        self.params: Object = call["params"]
        # A task always has progress, and never logs.
        self.params["_meta"]["progressToken"] = task_id
        self.params["_meta"].pop(LOG_LEVEL_KEY, None)
        self.passed = tuple(call["passed"])
        self._pinned, self._removed = call["pinned"], call["removed"]
        self.source = source = Source()
        source.lasting = False
        source.caller = caller = Caller(**{name: call["caller"][name] for name in Caller._fields})
        if caller.signed_in:
            source.token = LooseToken.or_plain(
                subject=caller.subject,
                client_id=caller.client_id or "",
                scopes=tuple(caller.scopes),
                claims=call["claims"],
            )
        if call["http"] is not None:
            source.scope = _scope_of(call["http"], settings)
            source.headers = dict(source.scope["headers"])

    def as_checked(self, arguments: Object) -> Object:
        """Middleware may have set an argument from a credential, which it now lacks."""
        kept = {key: each for key, each in arguments.items() if key not in self._removed}
        return kept | dict(self._pinned)


def _scope_of(http: Object, settings: Settings) -> MutableMapping[str, Any]:
    return {
        "type": "http",
        "http_version": "1.1",
        **{name: http[name] for name in _OF_THE_URL if name in http},
        **{name: tuple(http[name]) for name in ("server", "client") if http.get(name)},
        "query_string": urlencode([*map(tuple, http["query"])], encoding="latin-1").encode(),
        "headers": [(name.encode("latin-1"), it.encode("latin-1")) for name, it in http["headers"]],
        "app": settings.mounted_in,
        "state": dict(settings.app_state),
    }
