"""What a server and a router have in common: they take registrations, and pass them upwards."""

# A registry calls the private methods of other registries, which users must not see.
# ruff: noqa: SLF001

import asyncio
import math
import time
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any, TypeVar, overload
from uuid import UUID

from mcpwire._protocol import framing
from mcpwire._protocol.framing import Object
from mcpwire._protocol.methods import METHODS
from mcpwire._protocol.topics import LIST_TOPICS, is_uri
from mcpwire._runtime.runtime import Runtimes
from mcpwire._server.context import Context, request_of
from mcpwire._server.foreign import names_among_peers
from mcpwire._server.functions import registering
from mcpwire._server.hooks import Hook
from mcpwire._server.placement import OPEN, Placement
from mcpwire._server.request import ANNOUNCED, CURRENT
from mcpwire._server.threads import is_async
from mcpwire._session.settings import as_tuple

F = TypeVar("F", bound=Callable[..., Any])

_PREFIXED = ("tool", "prompt")
# A server has one of each of these for every router, and any number of those with no name.
_OF_A_ROUTER = (
    "middleware",
    "subscription hook",
    "completion handler",
    "exception handler",
    "exposed error",
)


@dataclass(eq=False, repr=False)
class Part:
    """One registration. Its value is built once, however many routers it passes through."""

    kind: str
    name: Any
    value: Any
    placement: Placement = OPEN

    @property
    def key(self) -> tuple[str, Hashable]:
        if self.kind in _OF_A_ROUTER:
            return self.kind, (self.name, self.placement.path)
        return (
            self.kind,
            f"{self.placement.prefix}{self.name}" if self.kind in _PREFIXED else self.name,
        )

    def within(self, outer: Placement) -> "Part":
        if outer is OPEN:
            return self
        return replace(self, placement=outer.around(self.placement))


class Registry:
    def __init__(self, own: Placement) -> None:
        """`own` is what its options say for all that it holds."""
        self._own = own
        self._parts: dict[tuple[str, Hashable], Part] = {}
        # Each that has included it, and how.
        self._parents: list[tuple[Registry, Placement]] = []

    def _install(self, part: Part) -> None:
        """A server puts it to work."""

    def _uninstall(self, part: Part) -> None:
        pass

    def _add(self, part: Part, *, replacing: bool = False) -> None:
        if not replacing:
            self._check_room(part)
        self._install(part.within(self._own))
        self._parts[part.key] = part
        for parent, placement in self._parents:
            parent._add(part.within(placement), replacing=replacing)

    def _check_room(self, part: Part) -> None:
        """Before anything changes, here and in all that have included this."""
        if part.key in self._parts and part.kind != "server":
            raise ValueError(_taken(part))
        for parent, placement in self._parents:
            parent._check_room(part.within(placement))

    def _remove(self, kind: str, name: Hashable) -> None:
        if (part := self._parts.get((kind, name))) is None:
            noun = "watcher of" if kind == "watcher" else kind
            raise KeyError(f"No {noun} {name!r} is registered")
        self._withdraw(part)

    def _withdraw(self, part: Part) -> None:
        held = self._parts.get(part.key)
        # A parent may have removed it already, and put another in its place.
        if held is not None and held.value is part.value:
            del self._parts[part.key]
            self._uninstall(part.within(self._own))
            for parent, placement in self._parents:
                parent._withdraw(part.within(placement))

    def _serving(self) -> list[Runtimes]:
        """Of the servers whose clients hear what this publishes."""
        return [*dict.fromkeys(each for parent, _ in self._parents for each in parent._serving())]

    def middleware(self, function: F) -> F:
        """Wrap every request in `async def function(ctx, call_next)`. The first is outermost."""
        with registering("middleware", function):
            if not is_async(function):
                raise TypeError("it must be async")
            if names_among_peers(type(function)):
                raise TypeError("it is a peer's class; write `async def function(ctx, call_next)`")
            self._add(Part("middleware", object(), Hook(function, "ctx", "call_next")))
        return function

    def exception_handler(self, exception_class: type[Exception]) -> Callable[[F], F]:
        """Say what the caller reads of such an exception, with `function(ctx, error)`."""
        check_exception_class(exception_class, "exception_handler")

        def register(function: F) -> F:
            with registering("exception handler", function):
                hook = Hook(function, "ctx", "error")
                self._add(Part("exception handler", exception_class, hook))
            return function

        return register

    def method(self, name: str) -> Callable[[F], F]:
        """Answer a custom request with `function(ctx)`, which returns a dict or a model."""

        def register(function: F) -> F:
            with registering("method", function):
                if name in METHODS:
                    raise ValueError(f"{name!r} already has a handler")
                self._add(Part("method", name, Hook(function, "ctx")))
            return function

        return register

    def notification(self, name: str) -> Callable[[F], F]:
        """Call `function(ctx)` for each notification of this name from a client."""

        def register(function: F) -> F:
            with registering("notification handler", function):
                self._add(Part("notification handler", name, Hook(function, "ctx")))
            return function

        return register

    @overload
    def completion(self, function: F, /) -> F: ...
    @overload
    def completion(self, /) -> Callable[[F], F]: ...
    def completion(self, function: F | None = None, /) -> F | Callable[[F], F]:
        """Suggest argument values with `function(ref, argument, context)`."""
        if function is None:
            return self.completion
        with registering("completion handler", function):
            self._add(
                Part("completion handler", None, Hook(function, "ref", "argument", "context"))
            )
        return function

    def on_subscribe(self, function: F) -> F:
        """Check each subscription with `function(uri, ctx)`, which returns False to refuse it."""
        with registering("subscription hook", function):
            self._add(Part("subscription hook", object(), Hook(function, "uri", "ctx")))
        return function

    def notify_updated(self, uri: str, *, parents: Iterable[str] = (), local: bool = False) -> None:
        """Tell the subscribers of `uri` and of its `parents`. For any task or thread; never waits.

        With `local`, only this process's are told.
        """
        above = tuple(map(_checked, as_tuple(parents))) if parents else ()
        self._announce((_checked(uri), above, local))

    def notify_all_updated(self, *, local: bool = False) -> None:
        """Tell every subscriber that all it follows may have changed, as after a feed's outage."""
        self._announce((None, (), local))

    def notify_list_changed(self, kind: str) -> None:
        """Announce a change to "tools", "resources" or "prompts". Registering does so itself."""
        if kind not in LIST_TOPICS:
            raise ValueError(f"The list must be one of {', '.join(LIST_TOPICS)}, not {kind!r}")
        self._announce((LIST_TOPICS[kind], (), False))

    def _announce(self, change: tuple[str | None, tuple[str, ...], bool]) -> None:
        topic, parents, local = change
        for runtimes in self._serving():
            (runtimes.publish_here if local else runtimes.publish)(topic, parents)
        if (announced := ANNOUNCED.get(None)) is not None:
            announced[self._announce, change] = None

    def broadcast(
        self, method: str, params: Object | None = None, *, subject: str | EllipsisType = ...
    ) -> None:
        """Send a custom notification to every session, or to one subject's, at most once."""
        data = framing.notification(method, params)
        whom = None if subject is ... else _named(subject)
        for runtimes in self._serving():
            runtimes.on_each(lambda runtime: runtime.broadcast(data, whom))

    async def revoke(self, subject: str) -> None:
        """End all that a token's subject has open, in every process, and void their old tokens."""
        # In whole milliseconds, which come back from Redis unchanged.
        now, serving = math.ceil(time.time() * 1000) / 1000, self._serving()
        subjects = {_named(subject): now}
        current = CURRENT.get(None)
        request = request_of(current) if isinstance(current, Context) else current
        for runtimes in serving:
            runtimes.revoke_here(subjects, None if request is None else request.channel.call)
        # Shielded, since the work that revokes may be among what this ends.
        telling = (asyncio.to_thread(each.revoke_elsewhere, subjects) for each in serving)
        await asyncio.shield(asyncio.gather(*telling))
        # A token's `iat` is in whole seconds, and one issued after this returns must be good.
        while (left := math.ceil(now) - time.time()) > 0:
            await asyncio.sleep(left)


def _checked(uri: object) -> str:
    text = str(uri)
    if not is_uri(text) or not text.isprintable():
        raise ValueError(f"{text!r} is not a URI with a scheme, such as config://app")
    return text


def _named(subject: object) -> str:
    """A caller with no subject has None there, which must not come to mean everyone."""
    if not isinstance(subject, str | int | UUID) or subject == "":
        raise ValueError(f"The subject must be that of an access token, not {subject!r}")
    return str(subject)


def _taken(part: Part) -> str:
    kind, name = part.key
    if kind in _OF_A_ROUTER:
        return "the server already has one"
    if kind in ("method", "notification handler", "watcher"):
        return f"{name!r} already has a {'watcher' if kind == 'watcher' else 'handler'}"
    return f"the {kind} {name!r} is already registered"


def check_exception_class(value: object, taker: str) -> None:
    if not (isinstance(value, type) and issubclass(value, Exception)):
        raise TypeError(f"{taker} takes exception classes, such as LookupError, not {value!r}")
