"""What people bring from other frameworks: docstrings, spellings and ways to start."""

import asyncio
import signal
import sys
import warnings
from typing import Annotated

import pytest
from fastapi import HTTPException
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, Field

from mcpwire import Client, Context, Depends, Server
from mcpwire.auth import StaticToken
from tests.deployment.peers import bearer, http
from tests.features.common import both_eras, server_with, text_of
from tests.support import MCPWIRE, PATIENCE, free_port, launched, until

pytestmark = pytest.mark.anyio

STYLES = {
    "google": """Find issues.

    Slow on large projects.

    Args:
        ctx: The context.
        query (str): What to look for,
            in JQL: such as a = b.

        limit: How many.
        db: The session.

    Returns:
        The issues.
    """,
    "numpy": """Find issues.

    Slow on large projects.

    Parameters
    ----------
    ctx : Context
        The context.
    query : str
        What to look for,
        in JQL: such as a = b.
    limit : int, optional
        How many.
    db
        The session.

    Returns
    -------
    str
        The issues.
    """,
    "sphinx": """Find issues.

    Slow on large projects.

    :param ctx: The context.
    :param str query: What to look for,
        in JQL: such as a = b.
    :param limit: How many.
    :type limit: int
    :param db: The session.
    :returns: The issues.
    """,
}
ENDS = {
    "google": "Returns:\n    The issues.",
    "numpy": "Returns\n-------\nstr\n    The issues.",
    "sphinx": ":returns: The issues.",
}


def documented(text):
    def search(ctx: Context, query: str, limit: int | None = None, db: int = Depends(int)): ...

    search.__doc__ = text
    return search


@pytest.mark.parametrize("style", STYLES)
async def test_notes_on_parameters_move_into_the_schema(style):
    server = server_with(documented(STYLES[style]))
    server.add_prompt(documented(STYLES[style]))
    async with Client(server) as client:
        [tool], [prompt] = (await client.list_tools()).tools, (await client.list_prompts()).prompts
    query = "What to look for,\nin JQL: such as a = b."
    rest = f"Find issues.\n\nSlow on large projects.\n\n{ENDS[style]}"
    assert tool.description == prompt.description == rest
    assert tool.input_schema["properties"] == {
        "query": {"type": "string", "description": query},
        "limit": {"type": "integer", "description": "How many."},
    }
    assert [each.description for each in prompt.arguments] == [query, "How many."]


def test_a_description_in_the_signature_wins():
    class Filter(BaseModel):
        """Of the model."""

    def tool(
        a: Annotated[str, "Own."],
        b: Annotated[int, Field(description="Own.")] | None,
        e: Filter,
        c: str = Field("", description="Own."),
        d: int = Field(1, ge=1, alias="D"),
    ):
        """Args:
        is not a section here.

        Args:
            a: Doubled.
            b: Doubled.
            c: Doubled.
            d: Noted.
            e: Noted.
        """

    listed = server_with(tool).get_tool("tool")
    assert "Doubled" not in listed.model_dump_json()
    assert listed.description == "Args:\nis not a section here."
    fields = listed.input_schema["properties"]
    assert [fields[name]["description"] for name in ("a", "c", "D", "e")] == ["Own."] * 2 + [
        "Noted."
    ] * 2


@pytest.mark.parametrize(
    "text",
    [
        "Search.\n\nArgs:\n    None at all",
        "Search.\n\nParameters:\n    timezone: is the server's.\n    locale: too.",
        "Search.\n\nExample:\n    query: cats",
    ],
)
def test_a_docstring_that_describes_no_parameter_stays_whole(text):
    assert server_with(documented(text)).get_tool("tool").description == text


@pytest.mark.parametrize(
    ("text", "description", "note"),
    [
        ("Args:\n    query: A.\n    ctx: B.", None, "A."),
        ("Go.\n\nArgs:\nctx: B.\nquery: A.\n\nMore.", "Go.\n\nMore.", "A."),
        ("Go.\n\nArgs:\n    - `query` (str): A.\n    - **ctx** - B.", "Go.", "A."),
        ("Go.\n\nArgs:\n    ctx: B.\n    query: A,\n    and on.", "Go.", "A,\nand on."),
        ("Go.\n\nArgs:\n    query ('x' or 'y'): A.", "Go.", "A. ('x' or 'y')"),
        (
            "Go.\n\nArgs:\n    query: A.\n    ctx: B.\n\n    Note: it is final.",
            "Go.\n\n    Note: it is final.",
            "A.",
        ),
        (
            "Go.\n\nParameters\n----------\nquery : {'x', 'y'}\n    A.\n\nWarning: it is final.",
            "Go.\n\nWarning: it is final.",
            "A. ({'x', 'y'})",
        ),
        ("Go.\n\n:param query (str): A,\nand on.\n:param ctx: B.", "Go.", "A,\nand on."),
        ("Go.\n:param ctx:\n:param query: A.\n:return:", "Go.\n:return:", "A."),
        ("Go.\n\n:param query: A.\n:type query: an ISO date", "Go.", "A. (an ISO date)"),
    ],
)
def test_an_untidy_section_loses_nothing_and_says_nothing_of_ctx(text, description, note):
    listed = server_with(documented(text)).get_tool("tool")
    assert listed.description == description
    assert listed.input_schema["properties"]["query"]["description"] == note


def test_a_subclass_whose_filter_would_never_run_is_warned():
    with pytest.warns(UserWarning, match="never calls ReadOnly._list_tools_mcp") as caught:

        class ReadOnly(Server[dict]):
            async def _list_tools_mcp(self): ...

    assert caught[0].filename == __file__


def test_notes_that_have_no_other_place_stay_in_the_description():
    schema = {"type": "object", "properties": {"query": {}}}
    listed = server_with(documented(STYLES["sphinx"]), input_schema=schema).get_tool("tool")
    assert listed.input_schema == schema
    assert ":param limit: How many." in listed.description and "ctx" not in listed.description


@both_eras
async def test_the_peers_spellings_of_a_name_and_a_log_message_work(mode):
    server, logs = Server("test"), []

    @server.tool("shout", tags={"loud"})
    async def function(ctx: Context) -> None:
        await ctx.info(message="plain")
        await ctx.warning("more", extra={"id": 7})
        await ctx.log(level="error", message="named", logger_name="db")

    async with Client(server, mode=mode, logging_callback=logs.append) as client:
        assert not (await client.call_tool("shout")).is_error
        await until(lambda: len(logs) == 3)
    assert [each.data for each in logs] == ["plain", {"msg": "more", "extra": {"id": 7}}, "named"]


@pytest.mark.parametrize(
    ("attempt", "advice"),
    [
        (lambda: Server("a").run("streamable-http"), r"write server.serve\(host="),
        (lambda: Server("a").run(transport="http", port=80), r"write server.serve\(host="),
        (lambda: Server("a").run(show_banner=False), "leave it out"),
        (lambda: asyncio.run(Server("a").run_async(transport="sse")), "await server.serve_async"),
        (lambda: Server("a", dependencies=["pandas"]), "pyproject.toml"),
        (lambda: Server("a", mask_error_details=False), "expose_errors"),
        (lambda: Server("a").http_app(), r"write server.mount\(app\)"),
        (lambda: Server("a").add_tool(lambda: 1, name="a", run_in_thread=False), "use thread="),
        (lambda: Server("a", port=80), r"server.serve\("),
    ],
)
def test_other_spellings_are_met_with_what_to_write(attempt, advice):
    with pytest.raises((TypeError, ValueError, AttributeError), match=advice):
        attempt()


def test_instructions_in_the_place_of_the_version_are_warned_of():
    with pytest.warns(UserWarning, match="write instructions=") as caught:
        Server("a", "Search before you borrow.")
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        for version in ("1.0", "2.0 beta", "v3 preview", "nightly"):
            Server("a", version)


async def test_a_custom_route_is_served_beside_the_endpoint_until_it_is_cancelled():
    server, port = Server("test", token_verifier=StaticToken("secret")), free_port()
    started, log = asyncio.Event(), []

    @server.custom_route("/items/{name}", methods=["GET"])
    async def item(request):
        if request.path_params["name"] == "tea":
            raise HTTPException(418, "No tea")
        return PlainTextResponse(request.path_params["name"])

    @server.tool
    async def slow() -> str:
        started.set()
        await asyncio.sleep(0.2)
        return "finished"

    serving = asyncio.create_task(server.serve_async(port=port))
    await asyncio.sleep(0)
    async with http(base_url=f"http://127.0.0.1:{port}") as web:
        for method, path in [("GET", "/items/a"), ("GET", "/items/tea"), ("PUT", "/items/a")]:
            answer = await web.request(method, path)
            log.append((answer.status_code, answer.text))
        assert log == [(200, "a"), (418, "No tea"), (405, "Method Not Allowed")]
        assert "The MCP endpoint is /mcp" in (await web.get("/other")).text
    async with Client(f"http://127.0.0.1:{port}/mcp", headers=bearer("secret")) as client:
        call = asyncio.create_task(client.call_tool("slow"))
        await started.wait()
        serving.cancel()
        assert text_of(await call) == "finished"
    await asyncio.wait([serving], timeout=PATIENCE)
    assert serving.cancelled()


PROGRAM = """
import asyncio, sys
from mcpwire import Server
server, part = Server("test"), Server("part")
server.include(part, prefix="part")
part.add_tool(lambda: "ok", name="tool")
async def main():
    if sys.argv[1] == "async":
        await server.run_async(transport="stdio")
    else:
        await server.serve_async(port=int(sys.argv[1]))
        print("returned")
if __name__ == "__main__":
    server.run(transport="stdio") if sys.argv[1] == "plain" else asyncio.run(main())
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    return tmp_path / "program.py"


@pytest.mark.parametrize("how", ["plain", "async", "command"])
async def test_each_way_to_run_on_stdio_serves_the_outermost_server(program, how):
    command = [*MCPWIRE, "run", program] if how == "command" else [sys.executable, program, how]
    async with Client(command) as client:
        assert text_of(await client.call_tool("part_tool")) == "ok"


async def test_serve_async_returns_at_sigterm(program):
    with launched(sys.executable, program, "{port}") as running:
        async with Client(f"http://{running.address}/mcp") as client, client.subscribe("a://b"):
            running.process.send_signal(signal.SIGTERM)
            assert await asyncio.to_thread(running.process.wait, PATIENCE) == 0
        assert running.output.endswith("returned\n")


async def test_serve_async_raises_the_lifespans_own_failure():
    async def lifespan(server):
        raise OSError("No database")
        yield

    with pytest.raises(OSError, match="No database"):
        await Server("test", lifespan=lifespan).serve_async(port=0)
