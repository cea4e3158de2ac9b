"""Reads the exceptions with which a Starlette or FastAPI app refuses a request."""

from typing import Any, NamedTuple

from pydantic_core import to_json

from mcpwire._protocol.codes import (
    FORBIDDEN,
    INTERNAL_ERROR,
    INVALID_PARAMS,
    LIMIT_EXCEEDED,
    Refusal,
)
from mcpwire._server.hints import imported_classes
from mcpwire.errors import MCPError, RateLimitError

_CODES = {400: INVALID_PARAMS, 401: FORBIDDEN, 403: FORBIDDEN, 422: INVALID_PARAMS}


class HttpFailure(NamedTuple):
    """An app's refusal, whose detail its author has meant for the caller."""

    status: int
    detail: str
    retry_after: str = ""

    def as_error(self) -> MCPError:
        if self.status != 429:
            return MCPError(_CODES.get(self.status, INTERNAL_ERROR), self.detail)
        if self.retry_after.isdecimal():
            return RateLimitError(int(self.retry_after), self.detail)
        return Refusal(429, LIMIT_EXCEEDED, self.detail)


def http_error_classes() -> tuple[type[Exception], ...]:
    return (
        *imported_classes("starlette.exceptions", "HTTPException"),
        *imported_classes("fastapi.exceptions", "RequestValidationError"),
    )


def http_failure(error: Any) -> HttpFailure | None:
    if not isinstance(error, http_error_classes()):
        return None
    raised: Any = error
    if not hasattr(raised, "status_code"):
        # FastAPI's, such as for a header that a dependency needs.
        problems = (f"{' '.join(map(str, e['loc']))}: {e['msg']}" for e in raised.errors())
        return HttpFailure(422, "; ".join(problems))
    headers = {name.lower(): value for name, value in (raised.headers or {}).items()}
    detail = raised.detail
    text = detail if isinstance(detail, str) else to_json(detail, serialize_unknown=True).decode()
    return HttpFailure(raised.status_code, text, str(headers.get("retry-after", "")))
