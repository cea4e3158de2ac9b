"""The decorator API."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack, overload

from mcpwire._front.base import BaseServer, F, ServerOptions
from mcpwire._protocol.framing import Object
from mcpwire._protocol.topics import LIST_TOPICS
from mcpwire._server.completion import Reference
from mcpwire._server.context import Context
from mcpwire._server.functions import name_of, registering
from mcpwire._server.prompts import Prompt, Prompts
from mcpwire._server.resources import Resource, ResourceOptions, Resources
from mcpwire._server.tools import CommonOptions, Tool, ToolOptions, Tools
from mcpwire.transports import _stdio
from mcpwire.types import PromptReference


class Server(BaseServer):
    """Tools, resources and prompts, served the same way on every transport."""

    def __init__(
        self,
        name: str,
        version: str | None = None,
        instructions: str | None = None,
        **options: Unpack[ServerOptions],
    ) -> None:
        super().__init__(name, version, instructions, **options)
        engine = self._engine
        # Each process has its own registrations, so these notices stay in it.
        changed = {k: functools.partial(engine.publish_here, t) for k, t in LIST_TOPICS.items()}
        self._tools = Tools("tool", "tools", changed["tools"])
        self._prompts = Prompts("prompt", "prompts", changed["prompts"])
        self._resources = Resources(changed["resources"])
        self._completer.schema_of = self._schema_of
        engine.find_watcher = self._resources.find_watcher
        engine.subscription_gates.append(self._resources.admit)
        engine.methods |= {
            "tools/list": self._tools.list,
            "tools/call": self._tools.call,
            "prompts/list": self._prompts.list,
            "prompts/get": self._prompts.render,
            "resources/list": self._resources.fixed.list,
            "resources/templates/list": self._resources.templates.list,
            "resources/read": self._resources.read,
            "completion/complete": self._completer.complete,
        }

    def _schema_of(self, ref: Reference, ctx: Context[Any]) -> Object:
        if isinstance(ref, PromptReference):
            return self._prompts.get(ref.name, ctx).signature.schema
        return self._resources.catalog_for(ref.uri).get(ref.uri, ctx).signature.schema

    @overload
    def tool(self, function: F, /) -> F: ...
    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[F], F]: ...
    def tool(
        self, function: F | None = None, /, **options: Unpack[ToolOptions]
    ) -> F | Callable[[F], F]:
        """Register a tool. The type hints give its schemas, the docstring its description."""
        if function is None:
            return functools.partial(self.add_tool, **options)
        return self.add_tool(function, **options)

    def add_tool(self, function: F, /, **options: Unpack[ToolOptions]) -> F:
        with registering("tool", function):
            self._tools.add(Tool(function, options))
        return function

    def remove_tool(self, name: str) -> None:
        self._tools.remove(name)

    @overload
    def prompt(self, function: F, /) -> F: ...
    @overload
    def prompt(self, /, **options: Unpack[CommonOptions]) -> Callable[[F], F]: ...
    def prompt(
        self, function: F | None = None, /, **options: Unpack[CommonOptions]
    ) -> F | Callable[[F], F]:
        """Register a prompt, which returns one message or a list of them."""
        if function is None:
            return functools.partial(self.add_prompt, **options)
        return self.add_prompt(function, **options)

    def add_prompt(self, function: F, /, **options: Unpack[CommonOptions]) -> F:
        with registering("prompt", function):
            self._prompts.add(Prompt(function, options))
        return function

    def remove_prompt(self, name: str) -> None:
        self._prompts.remove(name)

    def resource(self, uri: str, **options: Unpack[ResourceOptions]) -> Callable[[F], F]:
        """Register a resource at a URI, or at every URI that fits a template."""
        _require_uri("resource", uri)
        return functools.partial(self.add_resource, uri, **options)

    def add_resource(self, uri: str, function: F, /, **options: Unpack[ResourceOptions]) -> F:
        with registering("resource", function):
            resource = Resource(uri, function, options)
            self._resources.catalog_for(uri).add(resource)
        return function

    def remove_resource(self, uri: str) -> None:
        self._resources.catalog_for(uri).remove(uri)

    def watch(self, uri: str) -> Callable[[F], F]:
        """Register an async generator to run while a URI has subscribers. A yield is a change."""
        _require_uri("watch", uri)

        def register(function: F) -> F:
            with registering("watcher", function):
                self._resources.add_watcher(uri, function)
            return function

        return register

    def run(
        self,
        *,
        allowed_tools: Sequence[str] | None = None,
        disallowed_tools: Sequence[str] | None = None,
    ) -> None:
        """Serve on stdio until the host closes it."""
        self._engine.settings.narrow_tools(allowed_tools, disallowed_tools)
        _stdio.run(self._engine)


def _require_uri(decorator: str, uri: object) -> None:
    if callable(uri):
        raise TypeError(f'{name_of(uri)}() needs a URI: write @server.{decorator}("scheme://...")')
