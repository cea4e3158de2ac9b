"""Meets what people write for the official SDK or FastMCP with what to write here."""

import functools
import inspect
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any, cast

from mcpwire._front.registry import F, Registry
from mcpwire._server.foreign import names_among_peers

_TO_SERVE = "give it to server.serve(host=, port=, path=)"
_ADVICE = {
    **dict.fromkeys(("host", "port", "streamable_http_path"), _TO_SERVE),
    **dict.fromkeys(("sse_path", "message_path"), "they are /sse and /messages below the path"),
    **dict.fromkeys(("log_level", "debug"), 'set the level of logging.getLogger("mcpwire")'),
    "mask_error_details": "errors are masked unless you write expose_errors=(Exception,)",
    "json_response": "leave it out: a reply is plain JSON unless something must be streamed",
    "event_store": "leave it out: streams can be resumed without one",
    "transport_security": "write allowed_hosts=[...] and allowed_origins=[...]",
    "tools": "call server.add_tool(function) for each",
    "list_page_size": "write limits=Limits(page_size=...)",
    "stateless_http": "give it to Server(...)",
    "show_banner": "leave it out",
}
_MEMBERS = {
    **dict.fromkeys(("http_app", "streamable_http_app", "sse_app"), "mount(app) or asgi()"),
    **dict.fromkeys(
        ("run_http_async", "run_streamable_http_async", "run_sse_async"), "serve_async()"
    ),
    "run_stdio_async": "run_async()",
    "add_middleware": "middleware(function)",
    "import_server": "include(other)",
    "include_router": "include(router)",
}
# What subclasses override there to filter or guard tools.
_OVERRIDDEN = re.compile(r"(_mcp)?_?(list_tools|call_tool|get_tools)(_mcp)?")


def no_member(name: str) -> AttributeError:
    advice = f"; write server.{_MEMBERS[name]}" if name in _MEMBERS else ""
    return AttributeError(f"'Server' object has no attribute {name!r}{advice}", name=name)


def check_subclass(cls: type) -> None:
    if names := [*filter(_OVERRIDDEN.fullmatch, vars(cls))]:
        advice = "To filter or guard tools, write visible= or middleware"
        warnings.warn(f"mcpwire never calls {cls.__name__}.{names[0]}. {advice}", stacklevel=3)


def checked(check: Callable[..., None]) -> Callable[[F], F]:
    """`check` sees a method's arguments first, since Python's own complaint names no remedy."""

    def decorate(method: F) -> F:
        @functools.wraps(method)
        def plain(self: Any, *args: Any, **kwargs: Any) -> Any:
            check(*args, **kwargs)
            return method(self, *args, **kwargs)

        @functools.wraps(method)
        async def awaited(self: Any, *args: Any, **kwargs: Any) -> Any:
            return await plain(self, *args, **kwargs)

        return cast(F, awaited if inspect.iscoroutinefunction(method) else plain)

    return decorate


def no_option(taker: str, names: Iterable[str]) -> TypeError:
    names = sorted(names)
    advice = "".join(f". For {name}, {_ADVICE[name]}" for name in names if name in _ADVICE)
    return TypeError(f"{taker} has no option {', '.join(names)}{advice}")


def check_server(*args: Any, **_: Any) -> None:
    # A version such as "2.0 beta" has always been taken, so this can only be a warning.
    if len(args) > 1 and isinstance(args[1], str) and re.match(r"\s*(?!v?\d)\S+\s+\S", args[1]):
        advice = "Server's second argument is its version. For the model, write instructions=..."
        warnings.warn(advice, stacklevel=3)


def _check_run(name: str, serve: str, /, transport: object = None, **options: Any) -> None:
    if transport not in (None, "stdio"):
        raise ValueError(
            f"{name}() serves stdio. For {transport!r}, write {serve}(host=..., port=...), which "
            "serves Streamable HTTP and WebSocket at /mcp and SSE at /mcp/sse"
        )
    if unknown := options.keys() - {"allowed_tools", "disallowed_tools"}:
        raise no_option(f"{name}()", unknown)


check_run = functools.partial(_check_run, "run", "server.serve")
check_run_async = functools.partial(_check_run, "run_async", "await server.serve_async")


def check_mount(*args: Any, **options: Any) -> None:
    given = (*args, *options.values())
    if any(isinstance(each, Registry) or names_among_peers(type(each)) for each in given):
        raise TypeError(
            "mount() puts this server into a web app. To take in the entries of a mcpwire.Router "
            'or another mcpwire.Server, write server.include(other, prefix="...")'
        )
    app = options.get("app", args[0] if args else None)
    if app is not None and not hasattr(app, "router"):
        raise TypeError(
            f"mount() takes a FastAPI or Starlette app, not {type(app).__name__}. Write "
            'server.mount(app, "/api/mcp", dependencies=[...]) with the whole path'
        )
