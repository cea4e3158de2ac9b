"""Rewrites results and questions, written for the newest revision, for the client at hand.

A value that is given is never changed: its maker may keep it, and give it to another client.
"""

from typing import Any

from mcpwire._protocol.codes import MISSING_CAPABILITY
from mcpwire._protocol.framing import Object
from mcpwire._protocol.revisions import Revision
from mcpwire.errors import MCPError

ELICIT, SAMPLE, LIST_ROOTS = "elicitation/create", "sampling/createMessage", "roots/list"
_ROOT_KEYWORDS = ("$schema", "$id", "$defs", "definitions")


def tool_result(result: Object, revision: Revision) -> Object:
    if revision.missing_content and "content" in result:
        result = {**result, "content": [_adapt_block(each, revision) for each in result["content"]]}
    if "structuredContent" in result:
        result = dict(result)
        value = result.pop("structuredContent")
        if revision.structured_results:
            result["structuredContent"] = value if type(value) is dict else {"result": value}
    return result


def tool_list(result: Object, revision: Revision) -> Object:
    return {**result, "tools": [_adapt_tool(tool, revision) for tool in result["tools"]]}


def prompt(result: Object, revision: Revision) -> Object:
    if not revision.missing_content:
        return result
    return {**result, "messages": _adapt_messages(result["messages"], revision)}


def uncached(result: Object, revision: Revision) -> Object:
    return {key: value for key, value in result.items() if key not in ("ttlMs", "cacheScope")}


def _adapt_tool(tool: Object, revision: Revision) -> Object:
    schema = tool.get("outputSchema")
    if schema is None or (revision.structured_results and schema.get("type") == "object"):
        return tool
    tool = {key: value for key, value in tool.items() if key != "outputSchema"}
    # Only a value that is not an object gets wrapped, so a schema that allows both has no form.
    if revision.structured_results and "object" not in _as_list(schema.get("type", "object")):
        tool["outputSchema"] = wrap_schema(schema)
    return tool


def wrap_schema(schema: Object) -> Object:
    """The schema of `{"result": value}`."""
    inner = _moved(schema)
    top: Object = {key: inner.pop(key) for key in _ROOT_KEYWORDS if key in inner}
    return {"type": "object", "properties": {"result": inner}, "required": ["result"], **top}


def _moved(node: Any) -> Any:
    """A copy whose pointers to the root follow it to its place in the wrapper."""
    if isinstance(node, list):
        return [_moved(item) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _moved(value) for key, value in node.items()}
    if isinstance(target := copy.get("$ref"), str):
        root, _, path = target.partition("/")
        if root == "#" and path.partition("/")[0] not in _ROOT_KEYWORDS:
            copy["$ref"] = "#/properties/result" + target[1:]
    return copy


def _adapt_messages(messages: list[Object], revision: Revision) -> list[Object]:
    """Older revisions take one block in a message, where newer ones may take a list."""
    return [
        {**message, "content": _adapt_block(block, revision)}
        for message in messages
        for block in _as_list(message["content"])
    ]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _adapt_block(block: Object, revision: Revision) -> Object:
    kind = block.get("type")
    if kind not in revision.missing_content:
        return block
    if kind == "resource_link":
        return {"type": "text", "text": f"{block.get('name')}: {block.get('uri')}"}
    reason = f"protocol revision {revision.version} cannot carry it"
    return {"type": "text", "text": f"[{block.get('mimeType')} {kind} left out: {reason}]"}


def adapt_question(method: str, params: Object, revision: Revision, offered: Object) -> Object:
    """Raises the specification's error unless the client has said that it can answer."""
    if method == ELICIT:
        mode = params.get("mode", "form")
        modes = offered.get("elicitation")
        # A capability that names no mode means forms.
        if isinstance(modes, dict) and "url" not in modes:
            modes = {"form": {}}
        if mode not in revision.elicitation_modes or not _has(modes, mode):
            raise _lacking("elicitation", mode)
        if not revision.rich_questions:
            return {"message": params["message"], "requestedSchema": _plain_form(params, revision)}
    elif method == SAMPLE:
        if not _has(offered, "sampling"):
            raise _lacking("sampling")
        kinds = {b.get("type") for m in params.get("messages", ()) for b in _as_list(m["content"])}
        uses_tools = params.keys() & {"tools", "toolChoice"} or kinds & {"tool_use", "tool_result"}
        if uses_tools and not (revision.rich_questions and _has(offered["sampling"], "tools")):
            raise _lacking("sampling", "tools")
        if not revision.rich_questions:
            return {**params, "messages": _adapt_messages(params["messages"], revision)}
    elif method == LIST_ROOTS and not _has(offered, "roots"):
        raise _lacking("roots")
    return params


def _has(capabilities: object, name: str) -> bool:
    return isinstance(capabilities, dict) and isinstance(capabilities.get(name), dict)


def _lacking(capability: str, part: str | None = None, why: str = "") -> MCPError:
    name = f"{capability}.{part}" if part else capability
    data: Object = {"requiredCapabilities": {capability: {part: {}} if part else {}}}
    message = why or f"This request needs the client capability {name}"
    return MCPError(MISSING_CAPABILITY, message, data)


def _plain_form(params: Object, revision: Revision) -> Object:
    fields = {}
    for name, field in params["requestedSchema"]["properties"].items():
        if field.get("type") == "array":
            why = f"Revision {revision.version} has no multiple choice, which {name!r} needs"
            raise _lacking("elicitation", "form", why)
        fields[name] = field = dict(field)
        if choices := field.pop("oneOf", None):
            field["enum"] = [choice["const"] for choice in choices]
            field["enumNames"] = [choice.get("title", choice["const"]) for choice in choices]
    return {**params["requestedSchema"], "properties": fields}
