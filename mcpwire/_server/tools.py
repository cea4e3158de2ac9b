"""Tools: from a `tools/call` to the user's function and back."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypedDict

from mcpwire._protocol.framing import EncodeError, Object
from mcpwire._protocol.headers import check_mirrors, find_mirrors
from mcpwire._server.catalog import Catalog, Entry
from mcpwire._server.functions import BadArguments, Signature, as_async, name_of, refuse_generator
from mcpwire._server.request import Request, sole_cause
from mcpwire._server.results import Output, tool_failure
from mcpwire.errors import MCPError, ResourceNotFoundError, ToolError
from mcpwire.types import CacheHint, Icon, ToolAnnotations

logger = logging.getLogger("mcpwire")

_NAME = re.compile(r"[A-Za-z0-9_./-]{1,128}")
# A listing with a value of the wrong type would make a strict client refuse the whole list.
_OPTION_TYPES: dict[str, Any] = {
    **dict.fromkeys(("name", "title", "description", "mime_type"), str),
    **dict.fromkeys(("meta", "input_schema", "output_schema"), dict),
    "size": int,
    "timeout": int | float,
    "cache": CacheHint,
}


class CommonOptions(TypedDict, total=False):
    name: str
    title: str
    description: str
    icons: Sequence[Icon]
    meta: Object
    scopes: Sequence[str]
    thread: bool


class ToolOptions(CommonOptions, total=False):
    annotations: ToolAnnotations | Object
    input_schema: Object
    output_schema: Object
    structured_output: bool
    timeout: float


def check_options(function: Callable[..., Any], options: CommonOptions, known: Any) -> None:
    """`known` declares the valid options."""
    refuse_generator(function)
    if unknown := options.keys() - known.__optional_keys__:
        raise TypeError(f"there is no option {', '.join(sorted(unknown))}")
    for name, value in options.items():
        if value is not None and not isinstance(value, kind := _OPTION_TYPES.get(name, object)):
            raise TypeError(f"{name} must be {getattr(kind, '__name__', kind)}, not {value!r}")


def common_listing(
    function: Callable[..., Any], signature: Signature, options: CommonOptions
) -> Object:
    """What tools, resources and prompts all list."""
    return {
        "name": options.get("name") or name_of(function),
        "title": options.get("title"),
        "description": options.get("description") or signature.description,
        "icons": [Icon.model_validate(icon) for icon in options.get("icons") or ()] or None,
        "_meta": options.get("meta"),
    }


class Tool(Entry):
    def __init__(self, function: Callable[..., Any], options: ToolOptions) -> None:
        check_options(function, options, ToolOptions)
        self.signature = Signature(function, options.get("input_schema"))
        self.output = Output(
            self.signature.returns, options.get("output_schema"), options.get("structured_output")
        )
        self.run = as_async(function, thread=options.get("thread", True))
        self.timeout = options.get("timeout")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be above 0, not {self.timeout}")
        self.mirrors = find_mirrors(self.signature.schema)
        listing = common_listing(function, self.signature, options)
        if not _NAME.fullmatch(listing["name"]):
            raise ValueError(f"its name {listing['name']!r} must match {_NAME.pattern}")
        annotations = options.get("annotations")
        listing |= {
            "inputSchema": self.signature.schema,
            "outputSchema": self.output.schema,
            "annotations": ToolAnnotations.model_validate(annotations) if annotations else None,
        }
        super().__init__(listing["name"], listing, options.get("scopes", ()))


class Tools(Catalog[Tool]):
    async def call(self, request: Request) -> Object:
        tool = self.get(request.params.get("name"), request)
        arguments = request.arguments()
        if tool.mirrors and request.source.mirrored:
            check_mirrors(request.source.headers, tool.mirrors, arguments)
        timeout = tool.timeout or request.runtime.limits.tool_timeout
        try:
            work = tool.run(**tool.signature.bind(arguments, request))
            value = await (within(timeout, work) if timeout else work)
            return tool.output.result(value)
        except (Exception, SystemExit) as error:
            return explain_failure(tool.key, error)
        except asyncio.CancelledError as error:
            if (asyncio.current_task() or request.channel.call.task).cancelling():
                raise
            # Not this call but something that the tool awaited was cancelled.
            return explain_failure(tool.key, error)


async def within(timeout: float, work: Awaitable[Any]) -> Any:
    try:
        async with asyncio.timeout(timeout) as deadline:
            return await work
    except TimeoutError:
        if deadline.expired():
            raise ToolError(f"The tool was stopped at its timeout of {timeout:g} s") from None
        raise


def explain_failure(name: str, error: BaseException) -> Object:
    error = sole_cause(error)
    if isinstance(error, MCPError):
        raise error
    if isinstance(error, ToolError | ResourceNotFoundError):
        bare = f"The tool {name} failed" if isinstance(error, ToolError) else "Not found"
        return tool_failure(str(error) or bare)
    if isinstance(error, BadArguments):
        return tool_failure(f"Invalid arguments for {name}: {error}")
    logger.error("The tool %s failed", name, exc_info=error)
    if isinstance(error, EncodeError):
        return tool_failure(f"The result of {name} cannot be sent: {error}")
    return tool_failure(f"The tool {name} failed with an internal error")
