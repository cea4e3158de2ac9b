"""Fits a server into someone else's app, and says what of that app's protection it lacks."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.base import BaseHTTPMiddleware

from mcpwire._log import logger
from mcpwire._runtime.runtime import Runtimes
from mcpwire._server.hints import is_subclass
from mcpwire._server.needs import Need, guards_of, lasts_a_lifespan, walk
from mcpwire.transports._asgi import app as asgi

# From `warn` up to the user's own call of `mount`.
_TO_THE_CALLER = 4


def mount(
    runtimes: Runtimes,
    app: Starlette,
    path: str,
    dependencies: Sequence[Any] | None,
    identify: bool | None,
    all_needs: Callable[[], list[Need]],
) -> None:
    settings, guards = runtimes.settings, guards_of(dependencies or ())
    has_verifier = settings.verifier is not None
    if dependencies is None and not has_verifier and getattr(app.router, "dependencies", None):
        warnings.warn(
            f"The app's own dependencies do not run for {path}, so it is OPEN. To guard it, write "
            "mount(app, dependencies=app.router.dependencies), or dependencies=[] if it is meant "
            "to be open",
            stacklevel=_TO_THE_CALLER,
        )
    if routes := runtimes.custom_routes:
        advice = f"mount() adds no custom route. Give the app its own route at {routes[0].path}"
        warnings.warn(advice, stacklevel=_TO_THE_CALLER)
    guard = None
    if guards or identify:
        from mcpwire._front.guard import Guard

        guard = Guard(guards, identify)
    settings.mounted_in, settings.guard = app, guard or settings.guard

    @contextlib.contextmanager
    def starting() -> Iterator[None]:
        if (
            guard is None
            and identify is None
            and not has_verifier
            and _has(app, AuthenticationMiddleware)
        ):
            logger.warning(
                "The app's users are anonymous at %s, so one can use another's session. Write "
                "mount(app, identify=True), or identify=False if that is meant",
                path,
            )
        if dependencies is None and not has_verifier and _has(app, BaseHTTPMiddleware):
            logger.warning(
                "The app's HTTP middleware does not run for WebSockets at %s. If it checks "
                "callers, give mount() dependencies=[...] that do, and otherwise dependencies=[]",
                path,
            )
        with _starting_lasting_dependencies(app, [*guards, *all_needs()]):
            yield

    asgi.mount(runtimes, app, path, guard, starting)


def _has(app: Starlette, middleware: type) -> bool:
    return any(is_subclass(each.cls, middleware) for each in app.user_middleware)


@contextlib.contextmanager
def _starting_lasting_dependencies(app: Starlette, needs: list[Need]) -> Iterator[None]:
    """FastAPI starts a `Depends(scope="lifespan")` only if one of the app's routes has it."""
    if not (lasting := [*filter(lasts_a_lifespan, walk(needs))]):
        yield
        return
    from mcpwire._server.fastapi_route import route_that_has

    app.router.routes.append(route := route_that_has(lasting))
    try:
        yield
    finally:
        app.router.routes.remove(route)
