"""Prints what a server sent. It is a stranger's text, so it never gets to drive the terminal."""

import base64
import contextlib
import json
import re
import sys
from typing import Any

import click
from pydantic import BaseModel
from rich.filesize import decimal

from mcpwire import types

# Control characters but for tabs and line ends, the overrides that reorder text, and lone halves.
_UNSAFE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]|\r(?!\n)")


def plain(text: str) -> str:
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: object) -> str:
    return plain(" ".join(str(text).split()))


def fail(problem: object) -> click.ClickException:
    return click.ClickException(one_line(problem))


def say(text: str, *, err: bool = False) -> None:
    # Not click.echo, whose stderr is not the one that a progress bar has redirected.
    end = "" if text.endswith("\n") else "\n"
    print(plain(text), end=end, file=sys.stderr if err else sys.stdout, flush=True)


def as_sent(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", exclude_unset=True)


def say_json(value: Any, indent: int | None = 2) -> None:
    say(json.dumps(value, indent=indent))


def pretty(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def bytes_of(data: str | bytes) -> bytes:
    try:
        return base64.b64decode(data)
    except ValueError:
        raise fail("The server's binary data is not Base64") from None


def text_of(
    item: types.ContentBlock | types.TextResourceContents | types.BlobResourceContents,
) -> str:
    match item:
        case types.TextContent() | types.TextResourceContents():
            return item.text
        case types.EmbeddedResource():
            return text_of(item.resource)
        case types.ResourceLink():
            return f"[link to {item.uri}: {item.name}]"
        case types.BlobResourceContents():
            return f"[{item.uri}: {_summary(item.blob, item.mime_type)}]"
        case _:
            return f"[{item.type}: {_summary(item.data, item.mime_type)}]"


def _summary(data: str | bytes, mime_type: str | None) -> str:
    with contextlib.suppress(ValueError):
        return f"{mime_type or 'binary'}, {decimal(len(base64.b64decode(data)))}"
    return f"{mime_type or 'binary'}, not Base64"
