"""`mcpwire.Depends` and FastAPI's, in every place that takes one."""

import asyncio
import contextlib
import dataclasses
import functools
import subprocess
import sys
import threading
from typing import Annotated

import fastapi
import pytest
from anyio import from_thread
from pydantic import BaseModel

from mcpwire import Client, Context, Depends, Router, Server, ToolError, get_context, lowlevel
from mcpwire.types import PromptReference, ResourceTemplateReference, TextContent, Tool
from tests.features.common import both_eras, refusal, server_with, text_of, try_tool
from tests.support import PATIENCE, until

pytestmark = pytest.mark.anyio
each_marker = pytest.mark.parametrize(
    "depends", [Depends, fastapi.Depends], ids=["ours", "fastapi"]
)


class User(BaseModel):
    name: str


class Yes(BaseModel):
    ok: bool


def ada():
    return User(name="ada")


def transactions(kind):
    """A dependency that yields, and the log of how each use ended."""
    log = []

    def plain():
        try:
            yield log
        except Exception as error:
            log.append(type(error).__name__)
            raise
        log.append("commit")

    async def awaited():
        try:
            yield log
        except Exception as error:
            await asyncio.sleep(0.01)
            log.append(type(error).__name__)
            raise
        await asyncio.sleep(0.01)
        log.append("commit")

    return {"plain": plain, "async": awaited}[kind], log


each_kind = pytest.mark.parametrize("kind", ["plain", "async"])


@each_marker
async def test_a_dependency_is_never_an_argument(depends):
    async def tool(
        note: str,
        user: Annotated[User, depends(ada)],
        maybe: Annotated[User, depends(ada)] | None = None,
        other: User = depends(ada),  # noqa: B008
    ) -> str:
        return f"{note} {user.name} {maybe.name} {other.name}"

    listed, result = await try_tool(tool, {"note": "hi"})
    assert [*listed.input_schema["properties"]] == ["note"]
    assert text_of(result) == "hi ada ada ada"
    _, forged = await try_tool(tool, {"note": "hi", "user": {"name": "eve"}})
    assert "user: Extra inputs" in text_of(forged, error=True)


@each_marker
async def test_a_hand_written_schema_cannot_reach_one(depends):
    def tool(user: Annotated[User, depends(ada)], **rest) -> str:
        return f"{user.name} {rest}"

    _, result = await try_tool(tool, {"user": "eve", "n": 1}, input_schema={"type": "object"})
    assert text_of(result) == "ada {'n': 1}"
    with pytest.raises(TypeError, match="no client may set"):
        server_with(tool, input_schema={"type": "object", "properties": {"user": {}}})


@each_marker
@pytest.mark.parametrize("inner", [Depends, fastapi.Depends], ids=["ours", "fastapi"])
async def test_each_runs_once_for_a_call_however_the_markers_mix(depends, inner):
    runs = []

    async def counted(ctx: Context):
        runs.append(ctx.method)
        return len(runs)

    def doubled(count: Annotated[int, inner(counted)]):
        return 2 * count

    router = Router(dependencies=[inner(counted)])

    @router.tool(dependencies=[depends(doubled)])
    def tool(
        a: Annotated[int, depends(doubled)],
        b: Annotated[int, depends(counted)],
        fresh: Annotated[int, depends(counted, use_cache=False)],
    ) -> str:
        return f"{a} {b} {fresh}"

    server = Server("test")
    server.include(router)
    async with Client(server) as client:
        assert text_of(await client.call_tool("tool")) == "2 1 2"
        assert text_of(await client.call_tool("tool")) == "6 3 4"
    assert runs == ["tools/call"] * 4


@each_marker
async def test_any_callable_can_be_one(depends):
    class Settings:
        def __init__(self, user: Annotated[User, depends(ada)]):
            self.text = user.name

    class Greeter:
        async def __call__(self):
            yield "instance"

    @contextlib.asynccontextmanager
    async def managed():
        yield "managed"

    def fixed(word):
        return word

    async def tool(
        a: Annotated[Settings, depends()],
        b: Annotated[str, depends(Greeter())],
        c: Annotated[str, Depends(managed)],
        d: Annotated[str, Depends(functools.partial(fixed, word="partial"))],
        e: Annotated[dict, Depends(dict)],
    ) -> str:
        return f"{a.text} {b} {c} {d} {e}"

    assert text_of((await try_tool(tool))[1]) == "ada instance managed partial {}"


@each_marker
@each_kind
async def test_teardown_sees_how_the_call_ended(depends, kind):
    begin, log = transactions(kind)
    server = Server("test")

    @server.tool(timeout=0.2)
    async def tool(how: str, db: Annotated[list, depends(begin)]) -> int:
        if how == "hang":
            await asyncio.Event().wait()
        if how == "refuse":
            raise ToolError("No")
        return {"fine": 1, "misfit": "text"}[how]

    async with Client(server) as client:
        assert not (await client.call_tool("tool", {"how": "fine"})).is_error
        for how in ("refuse", "crash", "misfit", "hang"):
            assert (await client.call_tool("tool", {"how": how})).is_error
        assert (await client.call_tool("tool", {"how": 5})).is_error
    assert log == ["commit", "ToolError", "KeyError", "EncodeError", "CancelledError"]


@each_marker
@each_kind
@both_eras
async def test_teardown_follows_a_cancellation(depends, kind, mode):
    begin, log = transactions(kind)
    started = asyncio.Event()

    async def tool(db: Annotated[list, depends(begin)]) -> None:
        started.set()
        await asyncio.Event().wait()

    async with Client(server_with(tool), mode=mode) as client:
        call = asyncio.create_task(client.call_tool("tool"))
        await started.wait()
        call.cancel()
        await until(lambda: log)
    assert log == ["CancelledError"]


@each_marker
async def test_a_cancellation_does_not_cut_a_commit_short(depends):
    committing, cancelled, log = asyncio.Event(), asyncio.Event(), []

    async def begin():
        yield
        committing.set()
        await cancelled.wait()
        log.append("commit")

    async def tool(db: Annotated[None, depends(begin)]) -> None:
        pass

    async with Client(server_with(tool), mode="legacy") as client:
        call = asyncio.create_task(client.call_tool("tool"))
        await committing.wait()
        call.cancel()
        await asyncio.wait([call])
        await client.request("ping")
        cancelled.set()
        await until(lambda: log)


@each_marker
async def test_teardown_waits_for_a_thread_that_has_timed_out(depends):
    begin, log = transactions("plain")
    release = threading.Event()

    def tool(db: Annotated[list, depends(begin)]) -> None:
        release.wait(PATIENCE)
        db.append("still in use")

    async with Client(server_with(tool, timeout=0.1)) as client:
        assert "timeout" in text_of(await client.call_tool("tool"), error=True)
        release.set()
        await until(lambda: len(log) == 2)
    assert log == ["still in use", "CancelledError"]


@each_marker
@each_kind
@pytest.mark.parametrize("threaded", [False, True])
async def test_each_round_of_a_question_is_torn_down(depends, kind, threaded):
    begin, log = transactions(kind)

    async def awaited(ctx: Context, db: Annotated[list, depends(begin)]) -> bool:
        return (await ctx.elicit("Sure?", Yes)).data.ok

    def plain(ctx: Context, db: Annotated[list, depends(begin)]) -> bool:
        return from_thread.run(ctx.elicit, "Sure?", Yes).data.ok

    def answer(*_):
        log.append("asked")
        return {"action": "accept", "content": {"ok": True}}

    server = server_with(plain if threaded else awaited)
    async with Client(server, elicitation_callback=answer) as client:
        assert text_of(await client.call_tool("tool")) == "true"
    assert log == ["CancelledError", "asked", "commit"]


@each_marker
@both_eras
async def test_a_dependency_can_ask(depends, mode):
    async def approved(ctx: Context):
        return (await ctx.elicit("Sure?", Yes)).data.ok

    async def tool(ok: Annotated[bool, depends(approved)]) -> bool:
        return ok

    accept = {"action": "accept", "content": {"ok": True}}
    async with Client(
        server_with(tool), mode=mode, elicitation_callback=lambda *_: accept
    ) as client:
        assert text_of(await client.call_tool("tool")) == "true"


@each_marker
async def test_a_failed_commit_fails_the_call_and_a_swallowed_failure_stays_one(depends):
    async def conflicting():
        yield
        raise ToolError("Someone else was first")

    async def swallowing():
        with contextlib.suppress(Exception):
            yield

    async def saves(db: Annotated[None, depends(conflicting)]) -> str:
        return "Saved"

    async def refuses(db: Annotated[None, depends(swallowing)]) -> str:
        raise ToolError("No")

    assert text_of((await try_tool(saves))[1], error=True) == "Someone else was first"
    assert text_of((await try_tool(refuses))[1], error=True) == "No"


@each_marker
async def test_overrides_reach_every_depth_and_can_be_withdrawn(depends):
    def greeting(user: Annotated[User, depends(ada)], ctx: Context):
        return f"hello {user.name}"

    async def bob(agent: Annotated[str, fastapi.Header(alias="x-name")]):
        yield User(name=agent)

    async def tool(text: Annotated[str, depends(greeting)]) -> str:
        return text

    server = server_with(tool)
    async with Client(server, headers={"x-name": "bob"}) as client:
        server.dependency_overrides[ada] = bob
        assert text_of(await client.call_tool("tool")) == "hello bob"
        server.dependency_overrides[greeting] = lambda: "replaced"
        assert text_of(await client.call_tool("tool")) == "replaced"
        server.dependency_overrides = {}
        assert text_of(await client.call_tool("tool")) == "hello ada"


@each_marker
@both_eras
async def test_resources_prompts_and_hooks_take_them(depends, mode):
    server, seen = Server("test"), []
    Ada = Annotated[User, depends(ada)]

    @server.resource("me://{part}")
    def me(part: str, user: Ada) -> str:
        return f"{part} {user.name}"

    @server.prompt
    def greet(word: str, user: Ada) -> str:
        return f"{word} {user.name}"

    @server.on_subscribe
    def only_mine(uri: str, user: Ada) -> bool:
        return uri == f"me://{user.name}"

    @server.completion
    async def complete(ref, argument, context, user: Ada, ctx: Context):
        return [user.name, ctx.method]

    @server.method("test/who")
    async def who(user: Ada, anything):
        return {"who": user.name, "method": anything.method}

    @server.notification("test/poke")
    async def poke(user: Ada):
        seen.append(f"poked {user.name}")

    @server.middleware
    async def audit(ctx, call_next, user: Ada):
        return await call_next(ctx) | {"audited": user.name}

    async with Client(server, mode=mode) as client:
        assert (await client.read_resource("me://name")).contents[0].text == "name ada"
        [prompt] = (await client.list_prompts()).prompts
        assert [each.name for each in prompt.arguments] == ["word"]
        assert (await client.get_prompt("greet", {"word": "hi"})).messages[
            0
        ].content.text == "hi ada"
        async with client.subscribe("me://ada"):
            pass
        assert "refused" in (await refusal(client.subscribe("me://bob").__aenter__())).message
        found = await client.complete(PromptReference(name="greet"), {"name": "word", "value": ""})
        assert found.completion.values == ["ada", "completion/complete"]
        answer = await client.request("test/who")
        assert (answer["who"], answer["method"], answer["audited"]) == ("ada", "test/who", "ada")
        await client.notify("test/poke")
        await until(lambda: seen == ["poked ada"])


@each_marker
async def test_an_event_is_confined_by_one(depends):
    server = Server("test")

    def own(user: Annotated[User, depends(ada)]):
        return {"name": user.name}

    @server.event("user.changed", confine=own)
    class Changed(User):
        pass

    async with Client(server) as client, client.events("user.changed") as events:
        for name in ("bob", "ada"):
            await server.emit(Changed(name=name))
        assert (await anext(events)).data == {"name": "ada"}


@each_marker
async def test_the_handler_table_takes_them(depends):
    guarded = []
    server = lowlevel.Server("table", dependencies=[depends(lambda: guarded.append(1))])

    @server.list_tools()
    async def tools(user: Annotated[User, depends(ada)]):
        return [Tool(name=user.name, inputSchema={"type": "object"})]

    @server.call_tool()
    async def call(name, arguments, user: Annotated[User, depends(ada)]):
        return [TextContent(type="text", text=f"{name} {user.name} {server.request_context.meta}")]

    async with Client(server, mode="legacy") as client:
        assert text_of(await client.call_tool("ada")) == "ada ada None"
    assert guarded == [1]


async def test_a_plain_dependency_stays_on_the_loop_with_its_tool():
    def thread():
        yield threading.current_thread()

    def tool(made_in: Annotated[object, Depends(thread)]) -> bool:
        return made_in is threading.main_thread()

    assert text_of((await try_tool(tool, thread=False))[1]) == "true"
    assert text_of((await try_tool(tool))[1]) == "false"


async def test_the_context_is_found_without_being_passed():
    def deep():
        return get_context().params["name"]

    async def tool(name: Annotated[str, Depends(deep)]) -> str:
        return f"{name} {await asyncio.to_thread(deep)} {get_context().method}"

    assert text_of((await try_tool(tool))[1]) == "tool tool tools/call"
    assert text_of((await try_tool(deep))[1]) == "tool"
    with pytest.raises(RuntimeError, match="outside of any MCP request"):
        get_context()


class Wrapper(BaseModel):
    user: Annotated[User, Depends(ada)]


@each_marker
@both_eras
async def test_a_templates_variables_guard_reads_and_subscriptions(depends, mode):
    def own(tenant: int, page: int):
        if (tenant, page) != (1, 1):
            raise ToolError("Not yours")

    def loaded(tenant: int):
        return tenant + 100

    router, server = Router(dependencies=[depends(own)]), Server("test")
    server.include(router)

    @router.resource("t://{tenant}/rows{?page}", list=lambda: ["t://1/rows"])
    def rows(tenant: str, row: Annotated[int, depends(loaded)], page: int = 1) -> str:
        return f"{row}"

    @router.watch("feed://{tenant}")
    async def feed(tenant: str, page: int = 1):
        yield

    async with Client(server, mode=mode) as client:
        assert [each.uri for each in (await client.list_resources()).resources] == ["t://1/rows"]
        assert (await client.read_resource("t://1/rows")).contents[0].text == "101"
        ref = ResourceTemplateReference(uri="t://{tenant}/rows{?page}")
        assert await client.complete(ref, {"name": "tenant", "value": ""})
        assert "Invalid tenant" in (await refusal(client.read_resource("t://x/rows"))).message
        for uri in ("t://2/rows", "t://1/rows?page=2"):
            assert (await refusal(client.read_resource(uri))).message == "Not yours"
        for uri in ("t://2/rows", "feed://2"):
            assert (await refusal(client.subscribe(uri).__aenter__())).message == "Not yours"
        async with client.subscribe("t://1/rows"), client.subscribe("feed://1"):
            pass
        if mode == "2026-07-28":
            both = {"notifications": {"resourceSubscriptions": ["t://1/rows", "t://2/rows"]}}
            assert (
                await refusal(client.request("subscriptions/listen", both))
            ).message == "Not yours"


@each_marker
@pytest.mark.parametrize("threaded", [False, True])
async def test_a_change_is_announced_again_once_it_is_committed(depends, threaded):
    server, stored, has_read = Server("test"), ["old"], asyncio.Event()
    server.add_resource("db://row", lambda: stored[-1])

    async def begin():
        yield (pending := [])
        await has_read.wait()
        stored.extend(pending)

    @server.tool(thread=threaded)
    def change(db: Annotated[list, depends(begin)]) -> None:
        db.append("new")
        server.notify_updated("db://row")

    async with Client(server) as client, client.subscribe("db://row") as updates:
        call, reads = asyncio.create_task(client.call_tool("change")), []
        for _ in range(2):
            await asyncio.wait_for(anext(updates), PATIENCE)
            reads.append((await client.read_resource("db://row")).contents[0].text)
            has_read.set()
        await call
    assert reads == ["old", "new"]


@each_marker
async def test_a_check_sees_the_argument_that_the_function_will(depends):
    def must_own(project: int):
        if project != 1:
            raise ToolError("Not yours")

    def keeps(note: str = "own"):
        return note

    def show(project: int, seen: Annotated[str, Depends(keeps)], note: str = "") -> str:
        return f"{project} {seen}"

    server = Server("test")
    server.add_tool(show, dependencies=[depends(must_own)])
    server.add_prompt(show, dependencies=[depends(must_own)])
    async with Client(server.asgi(), path="/mcp?note=url") as client:
        assert text_of(await client.call_tool("show", {"project": 1, "note": "sent"})) == "1 own"
        assert text_of(await client.call_tool("show", {"project": 2}), error=True) == "Not yours"
        assert (await refusal(client.get_prompt("show", {"project": "2"}))).message == "Not yours"


async def test_fastapis_optional_parameter_is_the_argument_too():
    def owner_of(owner: str | None = None, page: int = fastapi.Query(1, ge=1)):
        return f"{owner} {page}"

    def tool(owner: str, seen: Annotated[str, fastapi.Depends(owner_of)], page: int | None = None):
        return seen

    assert text_of((await try_tool(tool, {"owner": "bob"}))[1]) == "bob 1"
    assert "Invalid page" in (await refusal(try_tool(tool, {"owner": "bob", "page": 0}))).message


@each_marker
@each_kind
async def test_a_cancellation_during_set_up_waits_for_its_thread(depends, kind):
    begin, log = transactions(kind)
    querying, release = threading.Event(), threading.Event()

    def user(db: Annotated[list, depends(begin)]):
        querying.set()
        release.wait(PATIENCE)
        db.append("still in use")

    async def tool(who: Annotated[None, depends(user)]) -> None:
        log.append("ran")

    async with Client(server_with(tool), mode="legacy") as client:
        call = asyncio.create_task(client.call_tool("tool"))
        await until(querying.is_set)
        call.cancel()
        await asyncio.wait([call])
        await client.request("ping")
        release.set()
        await until(lambda: len(log) == 2)
    assert log == ["still in use", "CancelledError"]


@each_marker
async def test_a_timeout_does_not_cut_short_the_rollback_after_a_refusal(depends):
    release, log = asyncio.Event(), []

    async def begin():
        try:
            yield
        finally:
            await release.wait()
            log.append("rolled back")

    async def refuse(db: Annotated[None, depends(begin)]):
        raise ToolError("No")

    async with Client(
        server_with(lambda: 1, timeout=0.05, dependencies=[depends(refuse)])
    ) as client:
        assert "timeout" in text_of(await client.call_tool("tool"), error=True)
        release.set()
        await until(lambda: log)


@each_marker
async def test_middlewares_transaction_rolls_back_for_a_tool_error_and_a_round(depends):
    (begin, log), server = transactions("async"), Server("test")

    @server.middleware
    async def transaction(request: fastapi.Request, call_next, db: Annotated[list, depends(begin)]):
        return await call_next(request)

    @server.tool
    async def tool(ctx: Context) -> None:
        await ctx.elicit("Sure?", Yes)
        raise ToolError("No")

    async with Client(server, elicitation_callback=lambda *_: {"action": "decline"}) as client:
        assert text_of(await client.call_tool("tool"), error=True) == "No"
    assert log == ["commit", "Unsuccessful", "Unsuccessful"]


@both_eras
@pytest.mark.parametrize("kind", [Server, lowlevel.Server], ids=["decorators", "table"])
async def test_the_servers_own_guard_what_no_entry_answers(kind, mode):
    def deny():
        raise ToolError("No")

    server = kind("test", dependencies=[Depends(deny)])
    server.completion(lambda *_: ["secret"])
    if kind is Server:
        server.add_prompt(lambda word: word, name="p")
    else:
        server.list_resources()(list)
    async with Client(server, mode=mode) as client:
        completing = client.complete(PromptReference(name="p"), {"name": "word", "value": ""})
        assert (await refusal(completing)).message == "No"
        assert (await refusal(client.subscribe("order://7").__aenter__())).message == "No"


@dataclasses.dataclass
class Holder:
    user: str = Depends(ada)


def takes_an_argument(number: int):
    pass


def reads_a_form(form: Annotated[User, fastapi.Body()]):
    pass


def takes_a_socket(socket: fastapi.WebSocket):
    pass


@pytest.mark.parametrize(
    ("hint", "problem"),
    [
        (Annotated[int, Depends(takes_an_argument)], "takes_an_argument.*nothing fills.*number"),
        (Annotated[int, fastapi.Depends(reads_a_form)], r"reads_a_form\(\) reads a body"),
        (Annotated[int, fastapi.Depends(takes_a_socket)], "socket is a WebSocket"),
        (list[Annotated[User, Depends(ada)]], "value has a dependency inside its type"),
        (Holder, "value has a dependency inside its type"),
        (Annotated[User, fastapi.Depends], "value names Depends without calling it"),
        (Wrapper, "value has a dependency inside its type"),
        (Annotated[object, Depends("ada")], "value needs a function"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(hint, problem):
    def tool(value: hint): ...

    with pytest.raises(TypeError, match=problem):
        server_with(tool)


def test_what_has_no_request_takes_none():
    server = Server("test")

    async def watcher(user: User = Depends(ada)):
        yield

    async def source(user: User = Depends(ada)): ...

    def match(event, user: Annotated[User, Depends(ada)]): ...

    with pytest.raises(TypeError, match="user cannot be a dependency"):
        server.watch("a://b")(watcher)
    with pytest.raises(TypeError, match="user cannot be a dependency"):
        server.event_source(source)
    with pytest.raises(TypeError, match="no dependencies; use confine"):
        server.event("changed", match=match)(User)


def test_a_hook_may_have_hints_that_exist_only_for_a_type_checker():
    def hook(uri: "AnyUrl", ctx: "Missing") -> "Nothing": ...  # noqa: F821

    assert Server("test").on_subscribe(hook) is hook


def test_ours_need_no_web_framework_and_none_is_loaded_unasked():
    program = """
import asyncio, sys
from typing import Annotated
from mcpwire import Client, Depends, Server
server = Server("test")
server.add_tool(lambda: 1, name="plain")
assert "mcpwire._server.solving" not in sys.modules
@server.tool
def tool(n: Annotated[int, Depends(lambda: 7)]) -> int:
    return n
async def main():
    async with Client(server) as client:
        assert (await client.call_tool("tool")).content[0].text == "7"
asyncio.run(main())
assert not {"fastapi", "starlette", "limits", "docstring_parser"} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_mount_with_no_guard_does_not_load_what_runs_one():
    program = """
import sys
from starlette.applications import Starlette
from mcpwire import Server
Server("test").mount(Starlette())
assert "mcpwire._server.solving" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
