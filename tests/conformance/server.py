"""The server that the official conformance suite expects, on the public API alone."""

import asyncio
import base64
import itertools
from typing import Annotated, Literal

from pydantic import BaseModel, Field, WithJsonSchema

from mcpwire import Context, Depends, MCPError, Server, ToolError
from mcpwire.types import (
    INTERNAL_ERROR,
    AudioContent,
    EmbeddedResource,
    ImageContent,
    TextContent,
    TextResourceContents,
)

server = Server("conformance", version="1.0")

PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
)
SILENCE = base64.b64decode("UklGRiYAAABXQVZFZm10IBAAAAABAAEAQB8AAAB9AAACABAAZGF0YQIAAAAAAA==")
IMAGE = ImageContent(data=PIXEL, mime_type="image/png")
serial = itertools.count()


def embedded(uri, text, mime_type="text/plain"):
    return EmbeddedResource(resource=TextResourceContents(uri=uri, text=text, mime_type=mime_type))


@server.tool
async def test_simple_text() -> str:
    """Returns text."""
    return "This is a simple text response for testing."


@server.tool
async def test_image_content() -> ImageContent:
    """Returns an image."""
    return IMAGE


@server.tool
async def test_audio_content() -> AudioContent:
    """Returns audio."""
    return AudioContent(data=SILENCE, mime_type="audio/wav")


@server.tool
async def test_embedded_resource() -> EmbeddedResource:
    """Returns an embedded resource."""
    return embedded("test://embedded-resource", "This is an embedded resource content.")


@server.tool
async def test_multiple_content_types():
    """Returns three kinds of content."""
    data = embedded(
        "test://mixed-content-resource", '{"test":"data","value":123}', "application/json"
    )
    return [TextContent(text="Multiple content types test:"), IMAGE, data]


@server.tool(name="test_logging_tool")
@server.tool
async def test_tool_with_logging(ctx: Context) -> str:
    """Logs three times."""
    for step in ("Tool execution started", "Tool processing data", "Tool execution completed"):
        await ctx.info(step)
        await asyncio.sleep(0.05)
    return "Logged."


@server.tool
async def test_tool_with_progress(ctx: Context) -> str:
    """Reports progress three times."""
    for done in (0, 50, 100):
        await ctx.report_progress(done, 100)
        await asyncio.sleep(0.05)
    return "Finished."


@server.tool
async def test_error_handling() -> str:
    """Always fails."""
    raise ToolError("This tool intentionally returns an error for testing")


@server.tool
async def test_reconnection(ctx: Context) -> str:
    """Hangs up before it answers."""
    await ctx.close_sse_stream()
    await asyncio.sleep(0.1)
    return "Reconnected."


@server.tool
async def test_region(
    region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})],
) -> str:
    """Has an argument that is mirrored in a header."""
    return region


@server.tool(
    input_schema={
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {
            "address": {
                "$anchor": "addressDef",
                "type": "object",
                "properties": {"street": {"type": "string"}, "city": {"type": "string"}},
            }
        },
        "properties": {
            "name": {"type": "string"},
            "address": {"$ref": "#/$defs/address"},
            "contactMethod": {"type": "string", "enum": ["phone", "email"]},
            "phone": {"type": "string"},
            "email": {"type": "string"},
        },
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"properties": {"contactMethod": {"const": "phone"}}, "required": ["contactMethod"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
        "additionalProperties": False,
    }
)
async def json_schema_2020_12_tool(**contact):
    """Has a hand-written schema."""
    return contact


@server.tool
async def test_trigger_tool_change() -> None:
    """Changes the list of tools."""
    name = f"passing_{next(serial)}"
    server.add_tool(test_simple_text, name=name)
    server.remove_tool(name)


@server.tool
async def test_trigger_prompt_change() -> None:
    """Changes the list of prompts."""
    name = f"passing_{next(serial)}"
    server.add_prompt(test_simple_prompt, name=name)
    server.remove_prompt(name)


class Account(BaseModel):
    username: str = Field(description="User's response")
    email: str = Field(description="User's email address")


class Defaults(BaseModel):
    name: str = "John Doe"
    age: int = 30
    score: float = 95.5
    status: Literal["active", "inactive", "pending"] = "active"
    verified: bool = True


Option = Literal["option1", "option2", "option3"]
TITLED = [{"const": f"value{n}", "title": f"Choice {n}"} for n in (1, 2, 3)]


class Choices(BaseModel):
    untitledSingle: Option
    titledSingle: Annotated[str, WithJsonSchema({"type": "string", "oneOf": TITLED})]
    legacyEnum: Literal["opt1", "opt2", "opt3"] = Field(
        json_schema_extra={"enumNames": ["Option One", "Option Two", "Option Three"]}
    )
    untitledMulti: list[Option]
    titledMulti: list[Annotated[str, WithJsonSchema({"anyOf": TITLED})]]


class Name(BaseModel):
    name: str


class Colour(BaseModel):
    color: str


class Confirm(BaseModel):
    ok: bool


class Background(BaseModel):
    context: str


@server.tool
async def test_sampling(prompt: str, ctx: Context) -> str:
    """Asks the client's model."""
    return f"LLM response: {(await ctx.sample(prompt, max_tokens=100)).content.text}"


@server.tool
async def test_elicitation(message: str, ctx: Context) -> str:
    """Asks the user."""
    return f"User response: {await ctx.elicit(message, Account)}"


@server.tool
async def test_elicitation_sep1034_defaults(ctx: Context) -> str:
    """Asks with a form that has defaults."""
    return f"Elicitation completed: {await ctx.elicit('Review these', Defaults)}"


@server.tool
async def test_elicitation_sep1330_enums(ctx: Context) -> str:
    """Asks with each kind of choice."""
    return f"Elicitation completed: {await ctx.elicit('Choose', Choices)}"


@server.tool(name="test_streaming_elicitation")
@server.tool
async def test_input_required_result_elicitation(ctx: Context) -> str:
    """Asks for a name."""
    answer = await ctx.elicit("What is your name?", Name, key="user_name")
    return f"Hello, {answer.data.name}!" if answer.action == "accept" else "Hello!"


@server.tool(name="test_missing_capability")
@server.tool
async def test_input_required_result_sampling(ctx: Context) -> str:
    """Asks the model for a capital."""
    question = "What is the capital of France?"
    return (await ctx.sample(question, max_tokens=100, key="capital_question")).content.text


@server.tool
async def test_input_required_result_list_roots(ctx: Context) -> str:
    """Asks for the roots."""
    return ", ".join(root.uri for root in (await ctx.list_roots(key="client_roots")).roots)


@server.tool(name="test_input_required_result_tampered_state")
@server.tool
async def test_input_required_result_request_state(ctx: Context) -> str:
    """Asks for a confirmation."""
    return f"state-ok: {(await ctx.elicit('Please confirm', Confirm, key='confirm')).action}"


@server.tool
async def test_input_required_result_multiple_inputs(ctx: Context) -> str:
    """Asks three things in one round."""
    name, greeting, roots = await asyncio.gather(
        ctx.elicit("What is your name?", Name, key="user_name"),
        ctx.sample("Generate a greeting", max_tokens=50, key="greeting"),
        ctx.list_roots(key="client_roots"),
    )
    return f"{greeting.content.text} {name.data.name}, with {len(roots.roots)} roots"


@server.tool
async def test_input_required_result_multi_round(ctx: Context) -> str:
    """Asks two things in turn."""
    name = await ctx.elicit("Step 1: What is your name?", Name, key="step1")
    colour = await ctx.elicit("Step 2: What is your favorite color?", Colour, key="step2")
    return f"{name.data.name} likes {colour.data.color}"


@server.tool
async def test_input_required_result_capabilities(ctx: Context) -> str:
    """Asks only what the client can answer."""
    questions = []
    if "elicitation" in ctx.client_capabilities:
        questions.append(ctx.elicit("What is your name?", Name))
    if "sampling" in ctx.client_capabilities:
        questions.append(ctx.sample("Generate a greeting"))
    return f"{len(await asyncio.gather(*questions))} answers"


@server.tool
async def greet(name: str) -> str:
    """Is never a task."""
    return f"Hello, {name}!"


@server.tool(task=True)
async def slow_compute(seconds: float = 0, label: str = "") -> str:
    """Takes its time."""
    await asyncio.sleep(seconds)
    return f"Computed {label} in {seconds:g} s"


@server.tool(task="required")
async def failing_job() -> str:
    """Ends in a tool error."""
    await asyncio.sleep(1)
    raise ToolError("The job failed")


@server.tool(task=True)
async def protocol_error_job() -> str:
    """Ends in a JSON-RPC error."""
    raise MCPError(INTERNAL_ERROR, "The job broke")


class Deletion(BaseModel):
    confirm: bool


@server.tool(task=True)
async def confirm_delete(filename: str, ctx: Context) -> str:
    """Asks while it is a task."""
    answer = await ctx.elicit(f"Delete {filename}?", Deletion)
    return f"Deleted {filename}" if answer.data and answer.data.confirm else f"Kept {filename}"


@server.tool(task=True)
async def multi_input(ctx: Context) -> str:
    """Asks two things at once while it is a task."""
    name, deletion = await asyncio.gather(ctx.elicit("Who?", Name), ctx.elicit("Sure?", Deletion))
    return f"{name.data.name}: {deletion.data.confirm}"


async def user_name(ctx: Context) -> str:
    return (await ctx.elicit("What is your name?", Name, key="user_name")).data.name


@server.tool(task="required", dependencies=[Depends(user_name)])
async def test_tool_with_task(name: Annotated[str, Depends(user_name)]) -> str:
    """Asks before it is a task."""
    return f"Hello, {name}!"


@server.resource("test://static-text")
def static_text() -> str:
    """Fixed text."""
    return "This is the content of the static text resource."


@server.resource("test://static-binary", mime_type="image/png")
def static_binary() -> bytes:
    """A fixed image."""
    return PIXEL


@server.resource("test://watched-resource")
def watched() -> str:
    """Something to subscribe to."""
    return "Watched."


@server.resource("test://template/{id}/data")
def templated(id: str) -> dict:
    """Data by id."""
    return {"id": id, "templateTest": True, "data": f"Data for ID: {id}"}


@server.prompt
def test_simple_prompt() -> str:
    """Takes no arguments."""
    return "This is a simple prompt for testing."


@server.prompt
def test_prompt_with_arguments(arg1: str, arg2: str) -> str:
    """Takes two arguments."""
    return f"Prompt with arguments: arg1='{arg1}', arg2='{arg2}'"


@server.prompt
def test_prompt_with_embedded_resource(resourceUri: str):
    """Embeds a resource."""
    resource = embedded(resourceUri, "Embedded resource content for testing.")
    return [resource, "Please process the embedded resource above."]


@server.prompt
def test_prompt_with_image():
    """Shows an image."""
    return [IMAGE, "Please analyze the image above."]


@server.prompt
async def test_input_required_result_prompt(ctx: Context) -> str:
    """Asks before it renders."""
    answer = await ctx.elicit("What context should the prompt use?", Background, key="user_context")
    return f"Use this context: {answer.data.context}"


@server.completion
def complete(ref, argument, context):
    return [word for word in ("paris", "park", "party") if word.startswith(argument.value)]


if __name__ == "__main__":
    server.run()
