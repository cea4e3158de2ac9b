"""Puts a server's questions to the person at the terminal."""

import asyncio
import concurrent.futures
import os
import sys
import threading
from typing import Any

from mcpwire import types
from mcpwire._cli.arguments import forms_of, properties_of, required_of, value_of
from mcpwire._cli.output import one_line, say
from mcpwire._protocol.framing import Object


async def ask(question: types.ElicitRequestParams) -> types.ElicitResult:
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
    line: concurrent.futures.Future[bytes] = concurrent.futures.Future()
    line.set_running_or_notify_cancel()

    def read() -> None:
        try:
            line.set_result(os.read(0, 65536))
        except OSError:
            line.set_result(b"")

    threading.Thread(target=read, daemon=True).start()
    if not (data := await asyncio.wrap_future(line)):
        raise EOFError
    return data.decode(sys.stdin.encoding, "replace").strip()
