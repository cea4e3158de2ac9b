"""Suggestions for the arguments of prompts and resource templates."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import ValidationError

from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_params
from mcpwire._protocol.framing import Object
from mcpwire._server.request import Request
from mcpwire._server.schemas import describe
from mcpwire.types import (
    Completion,
    CompletionArgument,
    CompletionContext,
    PromptReference,
    ResourceTemplateReference,
)

Reference = PromptReference | ResourceTemplateReference

_MAX_VALUES = 100


async def complete(
    request: Request,
    handler: Callable[..., Awaitable[Any]] | None,
    schema_of: Callable[[Reference, Request], Object],
) -> Object:
    """`handler` is the user's. Where it has no suggestion, the argument's enum gives them."""
    params = request.params
    try:
        raw = params.get("ref")
        is_prompt = isinstance(raw, dict) and raw.get("type") == "ref/prompt"
        ref = (PromptReference if is_prompt else ResourceTemplateReference).model_validate(raw)
        argument = CompletionArgument.model_validate(params.get("argument"))
        context = params.get("context")
        context = None if context is None else CompletionContext.model_validate(context)
    except ValidationError as error:
        raise bad_params(f"Invalid {error.title}: {describe(error)}") from None
    field = schema_of(ref, request).get("properties", {}).get(argument.name, {})
    found = await handler(ref, argument, context) if handler else None
    if found is None:
        typed = argument.value.casefold()
        choices = map(str, field.get("enum", ()))
        found = [choice for choice in choices if choice.casefold().startswith(typed)]
    if not isinstance(found, Completion):
        values = [found] if isinstance(found, str) else list(map(str, found))
        found = Completion(values=values, total=len(values), has_more=False)
    completion = framing.from_model(found)
    if len(found.values) > _MAX_VALUES:
        completion |= {"values": found.values[:_MAX_VALUES], "hasMore": True}
    return {"completion": completion}
