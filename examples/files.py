"""Lists, reads and searches the files under one folder, and pushes their changes.

FILES_ROOT=~/notes mcpwire run examples/files.py
python examples/files.py ~/notes
"""

import contextlib
import itertools
import os
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Annotated

from anyio.to_thread import current_default_thread_limiter
from pydantic import BaseModel, Field
from watchfiles import awatch

from mcpwire import ResourceNotFoundError, Server, ToolError

GIVEN = sys.argv[1:] if __name__ == "__main__" else []
ROOT = Path(GIVEN[0] if GIVEN else os.getenv("FILES_ROOT", ".")).expanduser().resolve(strict=True)
MAX_BYTES = 2_000_000
READ_ONLY = {"readOnlyHint": True, "openWorldHint": False}

server = Server("files", version="1.0", instructions="Every path is relative to one root folder.")


class Entry(BaseModel):
    path: str
    is_folder: bool
    size: int


class Match(BaseModel):
    path: str
    line: int
    text: str


def inside(path: str | Path) -> Path | None:
    """Where a path really leads, past every `..` and symlink, if that exists under the root."""
    try:
        real = (ROOT / path).resolve(strict=True)
    except (OSError, ValueError, RuntimeError):
        return None
    return real if real.is_relative_to(ROOT) else None


def locate(path: str | Path, *, folder: bool = False) -> Path:
    real = inside(path)
    if real is None or not (real.is_dir() if folder else real.is_file()):
        raise ResourceNotFoundError(f"No {'folder' if folder else 'file'} {path} under the root")
    return real


def load(path: str | Path) -> str | bytes:
    try:
        with locate(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except PermissionError:
        raise ToolError(f"{path} is not readable") from None
    if len(data) > MAX_BYTES:
        raise ToolError(f"{path} is larger than {MAX_BYTES} bytes")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def shown(path: Path) -> str:
    return os.fsencode(path.relative_to(ROOT).as_posix()).decode(errors="replace")


@server.tool(annotations=READ_ONLY)
def list_files(path: str = ".") -> list[Entry]:
    """List one folder."""
    return [
        Entry(path=shown(child), is_folder=real.is_dir(), size=real.stat().st_size)
        for child in sorted(locate(path, folder=True).iterdir())
        if (real := inside(child))
    ]


@server.tool(annotations=READ_ONLY)
def read_file(path: str) -> str:
    """Read a text file."""
    if isinstance(text := load(path), bytes):
        raise ToolError(f"{path} is not UTF-8 text; read the resource files:///{path}")
    return text


@server.tool(annotations=READ_ONLY)
def search_files(
    query: str, path: str = ".", limit: Annotated[int, Field(ge=1, le=1000)] = 100
) -> list[Match]:
    """Find the lines that contain `query`, in any case, in the text files under a folder."""
    return list(itertools.islice(matches(query.casefold(), locate(path, folder=True)), limit))


def matches(query: str, top: Path) -> Iterator[Match]:
    for folder, folders, names in os.walk(top):
        folders.sort()
        for file in (Path(folder, name) for name in sorted(names)):
            with contextlib.suppress(ToolError, ResourceNotFoundError):
                text = load(file)
                for number, line in enumerate(text.split("\n") if isinstance(text, str) else (), 1):
                    if query in line.casefold():
                        yield Match(path=shown(file), line=number, text=line.rstrip()[:500])


@server.resource("files:///{+path}")
def file(path: str) -> str | bytes:
    """A file under the root. Subscribe to hear when it changes."""
    return load(path)


def stamp(path: str) -> object:
    with contextlib.suppress(OSError):
        status = (real := inside(path)) and real.stat()
        return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


@server.watch("files:///{+path}")
async def file_changes(path: str) -> AsyncIterator[None]:
    # Editors save by replacing a file, so it is the folder that must be watched.
    places = map(inside, (inside(path) or Path(path)).parents)
    folder = next(filter(None, places), ROOT)
    last = stamp(path)
    # Each awatch holds a worker thread, which the tools must not go short of.
    threads = current_default_thread_limiter()
    threads.total_tokens += 1
    try:
        # The look after each quiet second catches what came before the watch was in place.
        async for _ in awatch(
            folder, watch_filter=None, recursive=False, rust_timeout=1000, yield_on_timeout=True
        ):
            if last != (last := stamp(path)):
                yield
    finally:
        threads.total_tokens -= 1


if __name__ == "__main__":
    server.run()
