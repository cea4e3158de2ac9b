"""`mcpwire call`, which puts a server's questions to the person at the terminal."""

import asyncio
import difflib
import os
import sys
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from mcpwire import types
from mcpwire._cli import arguments, targets
from mcpwire._cli.arguments import forms_of, properties_of, required_of, split_pairs, value_of
from mcpwire._cli.output import as_sent, fail, one_line, pretty, say, say_json, text_of
from mcpwire._cli.talking import client_options, talk
from mcpwire._client.client import Client
from mcpwire._client.failures import is_denial
from mcpwire._client.oauth.storage import users_own
from mcpwire._client.options import has_credentials
from mcpwire._client.tasks import TaskHandle, cancel_in_parting
from mcpwire._protocol.codes import FORBIDDEN, MISSING_CAPABILITY
from mcpwire._protocol.framing import Object
from mcpwire.errors import MCPError
from mcpwire.transports._stdio.pipes import in_thread


@click.command(epilog=targets.HELP)
@client_options
@click.argument("tool", required=False)
@click.argument("pairs", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--detach", is_flag=True, help="If the call becomes a task, print its id and leave.")
@click.option("--task", "task_id", metavar="ID", help="Return to a task, in place of a TOOL.")
@click.option("--cancel", is_flag=True, help="Cancel the task that --task names.")
def call(
    tool: str | None,
    pairs: tuple[str, ...],
    detach: bool,
    task_id: str | None,
    cancel: bool,
    as_json: bool,
    **connection: Any,
) -> None:
    """Call a tool, and print its result.

    Each VALUE gets the type that the tool's schema asks for. Write an array or an object as
    JSON, or repeat KEY for an array. KEY:=JSON is sent as it is.

    \b
      mcpwire call app.py add a=1 b=2
      mcpwire call http://127.0.0.1:8000/mcp search tags=red tags=blue --json
      mcpwire call http://127.0.0.1:8000/mcp export year=2026 --detach
      mcpwire call http://127.0.0.1:8000/mcp --task ID
    """
    outlives_us = isinstance(connection["target"].address, str)
    if tool is None and task_id is None:
        raise click.UsageError("Missing argument 'TOOL'.")
    if task_id is not None and (tool is not None or detach):
        raise click.UsageError("--task takes neither a TOOL nor --detach.")
    if cancel and task_id is None:
        raise click.UsageError("--cancel needs --task ID.")
    if detach and not outlives_us:
        raise fail("--detach needs a URL, since a server that this command launches ends with it")
    texts, meter, one_at_a_time = split_pairs(pairs), _Meter(), asyncio.Lock()

    async def answer(client: Client, question: types.ElicitRequestParams) -> types.ElicitResult:
        if not os.isatty(0):
            raise MCPError(MISSING_CAPABILITY, "Nobody can answer", "elicitation")
        async with one_at_a_time:
            meter.hide()
            return await _ask(question)

    async def start(client: Client, tool: str) -> TaskHandle:
        schemas = {each.name: each.input_schema for each in (await client.list_tools()).tools}
        if tool not in schemas and not _has_token(connection["target"]):
            raise _no_such_tool(tool, list(schemas))
        given = arguments.typed(texts, schemas.get(tool, {}))
        try:
            return await client.start_tool(tool, given, progress_callback=meter.show)
        except MCPError as error:
            # A list leaves out what the token has no scope for. Only the call says which scope.
            if tool in schemas or error.code == FORBIDDEN or is_denial(error):
                raise
            raise _no_such_tool(tool, list(schemas)) from None

    async def wait_for(task: TaskHandle) -> types.CallToolResult:
        timeout = connection["timeout"]
        try:
            async with asyncio.timeout(timeout):
                return await task.result(meter.show, status_callback=meter.show_status)
        except (asyncio.CancelledError, TimeoutError) as error:
            # One that was only returned to goes on.
            if task_id is None:
                await cancel_in_parting(task.cancel())
            if isinstance(error, TimeoutError):
                raise fail(f"The task did not end within {timeout:g} s") from None
            raise

    async def work(client: Client) -> None:
        try:
            task = await start(client, tool) if tool is not None else client.task(str(task_id))
            if cancel:
                return await task.cancel()
            if detach and task.id is not None:
                return say_json({"taskId": task.id}) if as_json else say(task.id)
            if outlives_us and task_id is None and task.id is not None:
                say(f"Task {task.id}", err=True)
            result = await wait_for(task)
        except MCPError as error:
            if error.code == MISSING_CAPABILITY and "elicitation" in str(error.data):
                asker = tool or "The task"
                raise fail(f"{asker} asks a question; call it from a terminal to answer") from None
            raise
        finally:
            meter.hide()
        return _print(result, as_json)

    talk(
        work,
        **connection,
        # A script has nobody to answer, and the server should know that beforehand. But
        # someone may return to a task.
        elicitation_callback=answer if os.isatty(0) or detach else None,
        logging_callback=_log,
        log_level="info",
    )


def _has_token(target: targets.Target) -> bool:
    url = target.address
    return isinstance(url, str) and (has_credentials(target) or users_own().has(url))


def _no_such_tool(name: str, names: list[str]) -> click.ClickException:
    if close := difflib.get_close_matches(name, names, 1):
        return fail(f"The server has no tool {name}; did you mean {close[0]}?")
    shown = ", ".join(names[:20]) + (", ..." if names[20:] else "")
    return fail(f"The server has no tool {name}; it has {shown or 'none'}")


def _print(result: types.CallToolResult, as_json: bool) -> None:
    parts = list(map(text_of, result.content))
    if not parts and result.structured_content is not None:
        parts = [pretty(result.structured_content)]
    if as_json:
        say_json(as_sent(result) | {"isError": result.is_error})
    if result.is_error:
        raise fail(" ".join(parts) or "The tool failed, and gave no reason")
    if not as_json:
        for part in parts:
            say(part)


def _log(entry: types.LoggingMessageNotificationParams) -> None:
    text = entry.data if isinstance(entry.data, str) else pretty(entry.data)
    say(f"{entry.level}: {text}", err=True)


class _Meter:
    """A bar on a terminal. Elsewhere it is printed once, as it stood at the end."""

    def __init__(self) -> None:
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(text_format_no_percentage="{task.completed:g}"),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
        )
        self._task = self._bar.add_task("", total=None)

    def show(self, progress: float, total: float | None, message: str | None) -> None:
        if isinstance(progress, int | float) and isinstance(total, int | float | None):
            text = None if message is None else one_line(message)
            self._bar.update(self._task, completed=progress, total=total, description=text)
            self._bar.start()

    def show_status(self, task: types.Task) -> None:
        if task.status == "working" and self._bar.console.is_terminal:
            self._bar.update(self._task, description=one_line(task.status_message or ""))
            self._bar.start()

    def hide(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


async def _ask(question: types.ElicitRequestParams) -> types.ElicitResult:
    say(f"The server asks: {question.message}", err=True)
    schema = question.requested_schema or {}
    try:
        if question.mode == "url":
            say(f"Open {question.url} to answer.", err=True)
        if not (fields := properties_of(schema)):
            agreed = await _field("Continue?", {"type": "boolean"}, {}, optional=False)
            content: Object | None = {} if agreed and question.mode == "form" else None
            return types.ElicitResult(action="accept" if agreed else "decline", content=content)
        answers = {
            name: await _field(name, field, schema, name not in required_of(schema))
            for name, field in fields.items()
        }
    except EOFError:
        say("", err=True)
        return types.ElicitResult(action="cancel")
    given = {name: value for name, value in answers.items() if value is not None}
    return types.ElicitResult(action="accept", content=given)


async def _field(name: str, field: Any, form: Object, optional: bool) -> Any:
    field = field if isinstance(field, dict) else {}
    label = field.get("title") or name
    choices = field.get("enum") or [
        each["const"] for each in field.get("oneOf", ()) if "const" in each
    ]
    kinds = "/".join(dict.fromkeys(each["type"] for each in forms_of(field, form)))
    hint = "/".join(map(str, choices)) or kinds.replace("boolean", "yes/no")
    default = f" [{field['default']}]" if "default" in field else ""
    while True:
        print(f"  {one_line(f'{label} ({hint}){default}')}: ", end="", file=sys.stderr, flush=True)
        text = await _read_line()
        if not text and (optional or default):
            return field.get("default")
        try:
            value = value_of([text], field, form)
            if not choices or value in choices:
                return value
            say(f"  {label} must be one of {hint}", err=True)
        except ValueError as error:
            say(f"  {label} {error}", err=True)


async def _read_line() -> str:
    """On a daemon thread, so that the connection is kept up and Ctrl-C need not wait for Enter."""
    try:
        data: bytes = await in_thread(os.read, 0, 65536)
    except OSError:
        data = b""
    if not data:
        raise EOFError
    return data.decode(sys.stdin.encoding, "replace").strip()
