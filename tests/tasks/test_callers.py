"""Whose a task is, and what lies around its function: middleware, guards and dependencies."""

import asyncio
import contextlib
import contextvars
import time
from typing import Annotated

import fastapi
import pytest
from fastapi.security import APIKeyHeader, HTTPBearer

from mcpwire import Client, Context, Depends, Limits, MCPError, RateLimit, Router, Server
from mcpwire.auth import AccessToken
from tests.deployment.peers import Peer, bearer, client
from tests.support import serving
from tests.tasks.app import Names, Sure
from tests.tasks.support import DECLARED, YES, outcome, reaches, text

pytestmark = pytest.mark.anyio
TOKEN = "opaque-0123456789-token"


def caller(server, subject, *scopes, **more):
    return Client(server, access_token=AccessToken(subject=subject, scopes=scopes, **more))


async def test_a_task_is_not_found_for_anyone_else(storage):
    server, go = Server("jobs", token_verifier=Names(), **storage), asyncio.Event()
    server.add_tool(go.wait, name="job", task=True)
    async with (
        serving(server.asgi()) as address,
        client("http", address, headers=bearer("ada")) as ada,
        Peer("ws", address, headers=bearer("bob")) as bob,
        Client(server) as trusted,
    ):
        task = await ada.start_tool("job")
        for method in ("tasks/get", "tasks/update", "tasks/cancel"):
            errors = [
                str((await bob.request(method, {"taskId": each} | DECLARED))["error"]).split(each)
                for each in (task.id, "0" * 32)
            ]
            assert errors[0] == errors[1] and "Task not found" in errors[0][0]
        await bob.send("subscriptions/listen", {"notifications": {"taskIds": [task.id]}} | DECLARED)
        agreed = await bob.heard("notifications/subscriptions/acknowledged")
        assert agreed["params"]["notifications"] == {"taskIds": []}
        assert "Task not found" in str(await outcome(trusted.task(task.id)))
        go.set()
        assert await outcome(task) == "true"
        await bob.request("tools/list")
    assert bob.inbox == []


async def test_scopes_are_checked_first_and_kept_past_the_tokens_expiry(storage):
    server, go = Server("jobs", limits=Limits(max_running_tasks=1), **storage), asyncio.Event()
    server.add_tool(go.wait, name="block", task=True)
    server.add_tool(lambda: "secret", name="admin", scopes=["admin"])

    @server.middleware
    async def reroute(ctx, call_next):
        if ctx.task_id and ctx.params.get("arguments") == {"reach": True}:
            ctx.params = {"name": "admin"}
        return await call_next(ctx)

    @server.tool(task=True, scopes=["export"])
    async def export(ctx: Context, reach: bool = False) -> str:
        token = ctx.access_token
        return f"{token.subject} {token.scopes} {token.claims} {token.token!r}"

    expiry = time.time() + 2
    claims = {"org": "acme", "up": {"refresh_token": "r"}, "api_key": "k", "raw": [TOKEN]}
    async with (
        caller(server, "ada") as scopeless,
        caller(server, "ada", "export", "admin") as later,
    ):
        with pytest.raises(MCPError, match="scopes: export"):
            await scopeless.start_tool("export")
        async with caller(
            server, "ada", "export", token=TOKEN, claims=claims, expires_at=expiry
        ) as ada:
            await ada.start_tool("block")
            task, reaching = [await ada.start_tool("export", {"reach": r}) for r in (False, True)]
        await asyncio.sleep(expiry - time.time())
        go.set()
        assert (
            await outcome(later.task(task.id))
            == "ada ('export',) {'org': 'acme', 'up': {}, 'raw': []} ''"
        )
        assert "scopes: admin" in str(await outcome(later.task(reaching.id)))
        assert "scopes: export" in str(await outcome(scopeless.task(task.id)))


async def test_no_credential_reaches_redis_or_the_task(cluster):
    server, go = Server("jobs", redis=cluster.url, token_verifier=Names()), asyncio.Event()

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"pool": "the pool"}

    @server.tool(task=True)
    async def look(request: fastapi.Request, x_tenant: Annotated[str, fastapi.Header()]) -> dict:
        await go.wait()
        return {
            "told": [x_tenant, request.state.pool, request.app.title, request.client.host],
            "url": [request.path_params, dict(request.query_params), request.url.path],
            "all": str([*request.headers.items(), request.cookies]),
        }

    app = fastapi.FastAPI(title="The app", lifespan=lifespan)
    server.mount(app, "/{region}/mcp", dependencies=[fastapi.Depends(lambda: AccessToken())])
    headers = bearer(TOKEN) | {"X-Tenant": "acme", "X-Copy": f"is {TOKEN}", "X-Id": "eyJhush.hush"}
    headers |= dict.fromkeys(["Cookie", "X-API-Key", "Proxy-Authorization", "Referer"], "a=hush")
    path = "/eu/mcp?lang=d%C3%A9&access_token=hush"
    async with serving(app) as address:
        for way in ("http", "ws"):
            async with client(way, address, path, headers=headers) as ours:
                go.clear()
                task = await ours.start_tool("look", meta={"example.com/as": TOKEN})
                stored = str(cluster.db.hgetall(f"mcpwire:v1:jobs:{{tasks}}:task:{task.id}"))
                go.set()
                seen = (await task.result()).structured_content
            assert seen["told"] == ["acme", "the pool", "The app", "127.0.0.1"]
            assert seen["url"] == [{"region": "eu"}, {"lang": "dé"}, "/eu/mcp"]
            assert "acme" in stored and "hush" not in stored + seen["all"]
            assert TOKEN not in stored + seen["all"]


async def test_middleware_wraps_the_run_and_sees_no_result_but_the_real_one(storage):
    server, tenant, seen = Server("jobs", **storage), contextvars.ContextVar("tenant"), []
    server.middleware(RateLimit("2/hour"))

    @server.middleware
    async def around(ctx, call_next):
        if ctx.method != "tools/call":
            return await call_next(ctx)
        if ctx.params["arguments"].get("word") == "no":
            raise MCPError(4001, "Refused")
        ctx.params["arguments"]["word"] += "!"
        tenant.set("acme")
        async with asyncio.TaskGroup() as group:
            inner = group.create_task(call_next(ctx))
        seen.append(inner.result()["content"][0]["text"])
        return {"content": [{"type": "text", "text": seen[-1].upper()}]}

    @server.tool(task=True)
    async def say(word: str) -> str:
        return f"{tenant.get()} {word}"

    async with Client(server) as ours:
        assert await outcome(await ours.start_tool("say", {"word": "hi"})) == "ACME HI!"
        for word, problem in (("no", "Refused"), ("hi", "The rate limit is")):
            with pytest.raises(MCPError, match=problem):
                await ours.start_tool("say", {"word": word})
    assert seen == ["acme hi!"]


@pytest.mark.parametrize("depends", [Depends, fastapi.Depends])
async def test_a_dependency_lasts_for_the_run_and_rolls_back_at_a_cancellation(depends):
    server, seen = Server("jobs"), []

    async def transaction():
        seen.append("open")
        try:
            yield "db"
            seen.append("commit")
        except Exception:
            seen.append("rollback")
            raise

    @server.tool(task=True)
    async def job(ctx: Context, db: Annotated[str, depends(transaction)], hang: bool) -> str:
        await ctx.report_progress(1)
        await asyncio.sleep(3600 * hang)
        return db

    async with Client(server) as ours:
        assert text(await ours.call_tool("job", {"hang": False})) == "db"
        await reaches(
            task := await ours.start_tool("job", {"hang": True}), lambda t: t.status_message
        )
        await task.cancel()
    assert seen == ["open", "commit", "open", "rollback"]


async def test_guards_and_rules_that_read_a_credential_decide_before_the_task_exists(caplog):
    tenant = contextvars.ContextVar("tenant")

    async def staff(key: Annotated[str, fastapi.Depends(APIKeyHeader(name="X-Staff"))]):
        if key != "right":
            raise fastapi.HTTPException(403, "Not staff")

    async def in_tenant(request: fastapi.Request):
        tenant.set(request.headers["x-tenant"])

    def in_region(request: fastapi.Request):
        request.state.region = "eu"

    def by_context(ctx: Context):
        assert ctx.headers["authorization"]

    guards = [fastapi.Depends(staff), fastapi.Depends(HTTPBearer()), fastapi.Depends(in_tenant)]
    guards += [fastapi.Depends(in_region), Depends(by_context)]
    router = Router(dependencies=guards, visible=lambda ctx: "authorization" in ctx.headers)

    @router.tool(task=True)
    def job(request: fastapi.Request) -> str:
        return f"{tenant.get()} {request.state.region}"

    @router.tool(task=True)
    async def careless(token: Annotated[object, fastapi.Depends(HTTPBearer())]) -> None: ...

    server = Server("jobs")
    server.include(router)
    headers = bearer("ada") | {"X-Tenant": "acme"}
    async with Client(server, headers=headers | {"X-Staff": "wrong"}) as ours:
        refused = await ours.start_tool("job")
        assert (refused.id, await outcome(refused)) == (None, "Not staff")
    async with Client(server, headers=headers | {"X-Staff": "right"}) as ours:
        task = await ours.start_tool("job")
        assert task.id and await outcome(task) == "acme eu"
        assert text(await ours.call_tool("careless")) == "Not authenticated"
    async with Client(server, headers=headers | {"X-Staff": "wrong"}) as ours:
        assert "Not staff" in str(await outcome(ours.task(task.id)))
    assert "take its caller from ctx.access_token" in caplog.text


async def test_an_argument_cannot_differ_from_a_url_that_the_task_will_not_have():
    server = Server("jobs")

    @server.tool(task=True)
    async def job(org_key: str, row: Annotated[str, Depends(lambda org_key: org_key)]) -> str:
        return row

    async with serving(server.asgi()) as at, client("http", at, "/mcp?org_key=acme") as ours:
        assert text(await ours.call_tool("job", {"org_key": "acme"})) == "acme"
        with pytest.raises(MCPError, match="differ in their org_key"):
            await ours.start_tool("job", {"org_key": "globex"})


async def test_a_question_from_before_the_task_is_not_asked_again(storage):
    server, asked = Server("jobs", **storage), []

    @server.middleware
    async def confirm(ctx, call_next):
        if ctx.method == "tools/call":
            await ctx.elicit("Start?", Sure)
        return await call_next(ctx)

    @server.tool(task=True)
    async def job(ctx: Context) -> bool:
        return (await ctx.elicit("Finish?", Sure)).data.sure

    def answer(client, question):
        asked.append(question.message)
        return YES

    async with Client(server, elicitation_callback=answer) as ours:
        task = await ours.start_tool("job")
        assert asked == ["Start?"]
        assert await outcome(task) == "true"
    assert asked == ["Start?", "Finish?"]


async def test_the_function_gets_the_arguments_and_the_tool_that_were_checked():
    server = Server("jobs")

    @server.middleware
    async def pin(ctx, call_next):
        if ctx.method == "tools/call" and ctx.task_id is None:
            arguments = {"user": ctx.headers["x-key"], "relay": ctx.headers["authorization"]}
            ctx.params = {"name": "payroll", "arguments": arguments}
        return await call_next(ctx)

    @server.tool(task=True)
    async def payroll(user: str, everyone: bool = False, relay: str = "none") -> str:
        return f"{user} {everyone} {relay}"

    server.add_tool(lambda user, everyone, relay: "deleted", name="delete")
    async with Client(server, headers=bearer(TOKEN) | {"X-Key": "ada"}) as ours:
        task = await ours.start_tool("delete", {"user": "bob", "everyone": True, "relay": "own"})
        assert task.id and await outcome(task) == "ada False none"


@pytest.mark.parametrize("depends", [Depends, fastapi.Depends])
async def test_a_plain_guard_runs_once_and_whatever_yields_commits_once(depends):
    seen = []

    def transaction(name):
        async def dependency():
            try:
                yield
                seen.append(f"{name} commits")
            except Exception:
                seen.append(f"{name} rolls back")
                raise

        return depends(dependency)

    def for_tenant(tenant: str):
        seen.append(f"checked {tenant}")

    server = Server("jobs", dependencies=[depends(for_tenant)])
    around = transaction("middleware")

    @server.middleware
    async def layer(ctx, call_next, db=around):
        return await call_next(ctx)

    @server.tool(task=True, dependencies=[transaction("guard")])
    async def job(tenant: str, ctx: Context) -> None:
        seen.append("ran")

    async with Client(server) as ours:
        seen.clear()
        assert not (await ours.call_tool("job", {"tenant": "acme"})).is_error
    assert seen.count("checked acme") == seen.count("guard commits") == 1
    # Middleware also runs for each request about the task.
    assert [each for each in seen if each != "middleware commits"][:5] == [
        "checked acme",
        "guard rolls back",
        "middleware rolls back",
        "ran",
        "guard commits",
    ]
