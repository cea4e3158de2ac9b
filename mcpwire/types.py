"""The protocol's values, as users write and read them.

Fields take and answer to both spellings: `input_schema` and the wire's `inputSchema`. Fields
that this release does not know are kept.
"""

import base64
import functools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Generic, Literal, TypeAlias, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel, to_snake

from mcpwire._protocol.codes import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    PARSE_ERROR,
)

__all__ = [
    "INTERNAL_ERROR",
    "INVALID_PARAMS",
    "INVALID_REQUEST",
    "METHOD_NOT_FOUND",
    "PARSE_ERROR",
    "Annotations",
    "Answer",
    "AudioContent",
    "BlobResourceContents",
    "CacheHint",
    "CallToolResult",
    "CompleteResult",
    "Completion",
    "CompletionArgument",
    "CompletionContext",
    "ContentBlock",
    "CreateMessageRequestParams",
    "CreateMessageResult",
    "ElicitRequestParams",
    "ElicitResult",
    "EmbeddedResource",
    "ErrorData",
    "Event",
    "EventType",
    "GetPromptResult",
    "Icon",
    "ImageContent",
    "Implementation",
    "ListEventsResult",
    "ListPromptsRequest",
    "ListPromptsResult",
    "ListResourceTemplatesResult",
    "ListResourcesRequest",
    "ListResourcesResult",
    "ListRootsResult",
    "ListToolsRequest",
    "ListToolsResult",
    "LoggingLevel",
    "LoggingMessageNotificationParams",
    "Prompt",
    "PromptArgument",
    "PromptMessage",
    "PromptReference",
    "ReadResourceResult",
    "Resource",
    "ResourceLink",
    "ResourceTemplate",
    "ResourceTemplateReference",
    "Role",
    "Root",
    "SamplingMessage",
    "Task",
    "TextContent",
    "TextResourceContents",
    "Tool",
    "ToolAnnotations",
    "ToolResultContent",
    "ToolUseContent",
]

Role: TypeAlias = Literal["user", "assistant"]
LoggingLevel: TypeAlias = Literal[
    "debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"
]


def _url_as_text(uri: Any) -> Any:
    # The module is slow to load, and whoever has one of its URLs has loaded it.
    any_url: Any = getattr(sys.modules.get("pydantic.networks"), "AnyUrl", ())
    return str(uri) if isinstance(uri, any_url) else uri


_Data = TypeVar("_Data")
_Uri = Annotated[str, BeforeValidator(_url_as_text)]
# Bytes are encoded; text is taken to be Base64 already.
_Base64 = Annotated[
    str | bytes,
    BeforeValidator(lambda raw: base64.b64encode(raw).decode() if isinstance(raw, bytes) else raw),
]
_TEXT_AS_BLOCK = BeforeValidator(
    lambda content: {"type": "text", "text": content} if isinstance(content, str) else content
)


class _Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=functools.cache(lambda name: "_meta" if name == "meta" else to_camel(name)),
        validate_by_name=True,
        serialize_by_alias=True,
        extra="allow",
        defer_build=True,
    )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            field = to_snake(name)
            if field != name and field in type(self).model_fields:
                return getattr(self, field)
            return super().__getattr__(name)

        def __setattr__(self, name: str, value: Any) -> None:
            field = to_snake(name)
            super().__setattr__(field if field in type(self).model_fields else name, value)


class _WithMeta(_Model):
    meta: dict[str, Any] | None = None


class Annotations(_Model):
    audience: list[Role] | None = None
    priority: float | None = Field(default=None, ge=0, le=1)
    last_modified: str | None = None


class Icon(_Model):
    src: str
    mime_type: str | None = None
    sizes: list[str] | None = None
    theme: Literal["light", "dark"] | None = None


class _Named(_WithMeta):
    name: str
    title: str | None = None
    description: str | None = None
    icons: list[Icon] | None = None


class Implementation(_Named):
    version: str
    website_url: str | None = None


class ToolAnnotations(_Model):
    title: str | None = None
    read_only_hint: bool | None = None
    destructive_hint: bool | None = None
    idempotent_hint: bool | None = None
    open_world_hint: bool | None = None


class Tool(_Named):
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    annotations: ToolAnnotations | None = None


class Resource(_Named):
    uri: _Uri
    mime_type: str | None = None
    size: int | None = None
    annotations: Annotations | None = None


class ResourceTemplate(_Named):
    uri_template: str
    mime_type: str | None = None
    annotations: Annotations | None = None


class PromptArgument(_Model):
    name: str
    title: str | None = None
    description: str | None = None
    required: bool | None = None


class Prompt(_Named):
    arguments: list[PromptArgument] | None = None


class TextResourceContents(_WithMeta):
    uri: _Uri
    text: str
    mime_type: str | None = None


class BlobResourceContents(_WithMeta):
    uri: _Uri
    blob: _Base64
    mime_type: str | None = None


class _Content(_WithMeta):
    annotations: Annotations | None = None


class TextContent(_Content):
    type: Literal["text"] = "text"
    text: str


class ImageContent(_Content):
    type: Literal["image"] = "image"
    data: _Base64
    mime_type: str


class AudioContent(_Content):
    type: Literal["audio"] = "audio"
    data: _Base64
    mime_type: str


class ResourceLink(Resource):
    type: Literal["resource_link"] = "resource_link"


class EmbeddedResource(_Content):
    type: Literal["resource"] = "resource"
    resource: TextResourceContents | BlobResourceContents


ContentBlock: TypeAlias = (
    TextContent | ImageContent | AudioContent | ResourceLink | EmbeddedResource
)


class PromptMessage(_Model):
    role: Role
    content: Annotated[ContentBlock, _TEXT_AS_BLOCK]


class CallToolResult(_WithMeta):
    content: list[ContentBlock] = []
    structured_content: Any = None
    is_error: bool = False

    @property
    def text(self) -> str:
        """That of its text blocks and embedded texts, each on a new line."""
        parts = (b.resource if isinstance(b, EmbeddedResource) else b for b in self.content)
        return "\n".join(p.text for p in parts if isinstance(p, TextContent | TextResourceContents))


class GetPromptResult(_WithMeta):
    messages: list[PromptMessage]
    description: str | None = None


class ReadResourceResult(_WithMeta):
    contents: list[TextResourceContents | BlobResourceContents]

    @property
    def text(self) -> str:
        """That of its contents, each on a new line. Binary ones are left out."""
        return "\n".join(c.text for c in self.contents if isinstance(c, TextResourceContents))


class _PageParams(_WithMeta):
    cursor: str | None = None


class _PageRequest(_Model):
    params: _PageParams


class ListToolsRequest(_PageRequest):
    pass


class ListPromptsRequest(_PageRequest):
    pass


class ListResourcesRequest(_PageRequest):
    pass


class _Page(_WithMeta):
    next_cursor: str | None = None


class ListToolsResult(_Page):
    tools: list[Tool]


class ListPromptsResult(_Page):
    prompts: list[Prompt]


class ListResourcesResult(_Page):
    resources: list[Resource]


class ListResourceTemplatesResult(_Page):
    resource_templates: list[ResourceTemplate]


class EventType(_WithMeta):
    name: str
    title: str | None = None
    description: str | None = None
    delivery: list[str]
    input_schema: dict[str, Any] = {"type": "object"}
    payload_schema: dict[str, Any] = {"type": "object"}


class ListEventsResult(_Page):
    events: list[EventType]


class Event(_WithMeta):
    event_id: str
    name: str
    # ISO 8601, as the server wrote it.
    timestamp: str
    data: dict[str, Any]
    # Safe to save once this event and those before it are handled.
    cursor: str | None = None
    # Set by the client on the first event after some may have been missed.
    after_gap: bool = False


class PromptReference(_Model):
    type: Literal["ref/prompt"] = "ref/prompt"
    name: str


class ResourceTemplateReference(_Model):
    type: Literal["ref/resource"] = "ref/resource"
    uri: str


class CompletionArgument(_Model):
    name: str
    value: str


class CompletionContext(_Model):
    arguments: dict[str, str] | None = None


class Completion(_Model):
    values: list[str]
    total: int | None = None
    has_more: bool | None = None


class CompleteResult(_WithMeta):
    completion: Completion


class ToolUseContent(_WithMeta):
    type: Literal["tool_use"] = "tool_use"
    id: str
    name: str
    input: dict[str, Any]


class ToolResultContent(CallToolResult):
    type: Literal["tool_result"] = "tool_result"
    tool_use_id: str


_SamplingBlock: TypeAlias = (
    TextContent | ImageContent | AudioContent | ToolUseContent | ToolResultContent
)


class SamplingMessage(_WithMeta):
    role: Role
    content: Annotated[_SamplingBlock | list[_SamplingBlock], _TEXT_AS_BLOCK]


class CreateMessageRequestParams(_WithMeta):
    messages: list[SamplingMessage]
    max_tokens: int
    system_prompt: str | None = None
    temperature: float | None = None
    stop_sequences: list[str] | None = None
    model_preferences: dict[str, Any] | None = None
    include_context: str | None = None
    metadata: dict[str, Any] | None = None
    tools: list[Tool] | None = None
    tool_choice: dict[str, Any] | None = None


class CreateMessageResult(SamplingMessage):
    model: str
    stop_reason: str | None = None


class ElicitRequestParams(_WithMeta):
    message: str
    mode: Literal["form", "url"] = "form"
    requested_schema: dict[str, Any] | None = None
    url: str | None = None


class ElicitResult(_WithMeta):
    action: Literal["accept", "decline", "cancel"]
    content: dict[str, Any] | None = None


class Root(_WithMeta):
    uri: _Uri
    name: str | None = None


class ListRootsResult(_WithMeta):
    roots: list[Root]


class LoggingMessageNotificationParams(_WithMeta):
    level: LoggingLevel
    data: Any = None
    logger: str | None = None


class ErrorData(_Model):
    code: int
    message: str
    data: Any = None


class Task(_WithMeta):
    """A tool call as the server last saw it."""

    task_id: str
    status: Literal["working", "input_required", "completed", "failed", "cancelled"]
    status_message: str | None = None
    created_at: str | None = None
    last_updated_at: str | None = None
    ttl_ms: float | None = None
    poll_interval_ms: float | None = None
    input_requests: dict[str, Any] | None = None
    result: dict[str, Any] | None = None
    error: ErrorData | None = None


@dataclass(frozen=True)
class Answer(Generic[_Data]):
    """What the user did with a question. `data` is None unless a form was accepted."""

    action: Literal["accept", "decline", "cancel"]
    data: _Data


@dataclass(frozen=True)
class CacheHint:
    """How long a stateless client may reuse a result, and whether callers may share it."""

    ttl_ms: int = 0
    scope: Literal["public", "private"] = "private"

    def __post_init__(self) -> None:
        if type(self.ttl_ms) is not int or self.ttl_ms < 0:
            raise ValueError(f"ttl_ms must be an integer of 0 or more, not {self.ttl_ms!r}")
        if self.scope not in ("public", "private"):
            raise ValueError(f"scope must be 'public' or 'private', not {self.scope!r}")
