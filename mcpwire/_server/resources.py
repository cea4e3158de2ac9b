"""Resources, fixed or by template, and the generators that watch them."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from mcpwire._protocol.framing import Object
from mcpwire._push.watchers import Watcher
from mcpwire._server.catalog import Catalog, CommonOptions, Entry
from mcpwire._server.functions import BadArguments, Signature
from mcpwire._server.request import Request
from mcpwire._server.results import guess_mime_type, resource_result
from mcpwire._server.templates import Template, checked_uri
from mcpwire.errors import ResourceNotFoundError
from mcpwire.types import Annotations, CacheHint

# Some clients percent-encode the spaces and non-ASCII text of a URI that was listed with them.
_ESCAPED_BY_CLIENTS = re.compile(r"(?:%20|%[89a-f][0-9a-f])+", re.IGNORECASE)


class ResourceOptions(CommonOptions, total=False):
    mime_type: str
    annotations: Annotations | Object
    size: int
    cache: CacheHint


def _template_for(uri: str, signature: Signature) -> Template:
    template = Template(uri)
    if extra := set(template.names) - signature.schema["properties"].keys():
        raise TypeError(f"it has no parameter for {sorted(extra)} of {template.text!r}")
    if missing := set(signature.schema.get("required", ())) - set(template.names):
        raise TypeError(f"{template.text!r} has no variable for its parameters {sorted(missing)}")
    return template


class Resource(Entry):
    def __init__(self, uri: str, function: Callable[..., Any], options: ResourceOptions) -> None:
        super().__init__(function, options, ResourceOptions)
        self.key, self.template = uri, _template_for(uri, self.signature)
        self.mime_type = options.get("mime_type") or guess_mime_type(self.signature.returns)
        self.cache = options.get("cache")
        hints = options.get("annotations")
        hints = Annotations.model_validate(hints) if hints else None
        self.show(**{"uriTemplate" if self.template.names else "uri": uri})
        self.show(mimeType=self.mime_type, size=options.get("size"), annotations=hints)


class Resources:
    def __init__(self, changed: Callable[[], None]) -> None:
        self.fixed = Catalog[Resource]("resource", "resources", changed)
        self.templates = Catalog[Resource]("resource template", "resourceTemplates", changed)
        self._watchers: dict[str, tuple[Template, Signature, Callable[..., Any]]] = {}

    def catalog_for(self, uri: str) -> Catalog[Resource]:
        return self.templates if "{" in uri else self.fixed

    def find(self, uri: str, request: Request) -> tuple[Resource, dict[str, str]] | None:
        """The resource at `uri`, and its variables. Refuses a caller without its scopes."""
        for spelling in (uri, _ESCAPED_BY_CLIENTS.sub(lambda found: unquote(found[0]), uri)):
            if spelling in self.fixed.entries:
                return self.fixed.get(spelling, request), {}
        for resource in list(self.templates.entries.values()):
            if (values := resource.template.match(uri)) is not None:
                return self.templates.get(resource.key, request), values
        return None

    async def read(self, request: Request) -> Object:
        uri = checked_uri(request.params.get("uri"))
        if (found := self.find(uri, request)) is None:
            raise ResourceNotFoundError
        resource, values = found
        contents = await resource.call(values, request, "values")
        result = resource_result(uri, contents, resource.mime_type)
        if resource.cache is not None:
            result |= {"ttlMs": resource.cache.ttl_ms, "cacheScope": resource.cache.scope}
        return result

    def add_watcher(self, uri: str, function: Callable[..., Any]) -> Template:
        if not inspect.isasyncgenfunction(function):
            raise TypeError("it must be an async generator, which yields at each change")
        if uri in self._watchers:
            raise ValueError(f"{uri!r} already has a watcher")
        signature = Signature(function)
        template = _template_for(uri, signature)
        if signature.context_name is not None:
            raise TypeError("it serves many clients, so it has no Context")
        # A new callable, so that a running watcher is replaced even by the same function.
        self._watchers[uri] = (template, signature, lambda **values: function(**values))
        return template

    def remove_watcher(self, uri: str) -> Template:
        if uri not in self._watchers:
            raise KeyError(f"No watcher of {uri!r} is registered")
        return self._watchers.pop(uri)[0]

    def find_watcher(self, uri: str) -> Watcher | None:
        exact = [self._watchers[uri]] if uri in self._watchers else []
        for template, signature, function in (*exact, *self._watchers.values()):
            if (values := template.match(uri)) is not None:
                try:
                    return functools.partial(function, **signature.bind(values, None))
                except BadArguments:
                    continue
        return None
