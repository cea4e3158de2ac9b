"""Read-only SQL on a SQLite file, with each table's schema as a resource.

DATABASE_PATH=shop.db mcpwire run examples/database.py
python examples/database.py shop.db
"""

import contextlib
import functools
import os
import sqlite3
import sys
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from urllib.parse import quote

from pydantic import BaseModel

from mcpwire import ResourceNotFoundError, Server, ToolError

GIVEN = sys.argv[1:] if __name__ == "__main__" else []
DATABASE = Path(GIVEN[0] if GIVEN else os.getenv("DATABASE_PATH", "data.db")).expanduser().resolve()
MAX_SECONDS = float(os.getenv("DATABASE_TIMEOUT", "5"))
MAX_ROWS, MAX_CHARACTERS = 1000, 1_000_000
VIRTUAL_TABLES = "SELECT name FROM sqlite_master WHERE sql LIKE 'CREATE VIRTUAL TABLE%'"
READS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}

Value = int | float | str | None


class Rows(BaseModel):
    columns: list[str]
    rows: list[list[Value]] = []
    truncated: bool = False


def authorize(action: int, subject: str | None, *_: object) -> int:
    """A read-only file does not stop ATTACH, VACUUM INTO or PRAGMA. This does."""
    # Full-text search reads this one pragma.
    reads = action in READS or (action, subject) == (sqlite3.SQLITE_PRAGMA, "data_version")
    return sqlite3.SQLITE_OK if reads else sqlite3.SQLITE_DENY


@contextlib.contextmanager
def connect() -> Iterator[sqlite3.Connection]:
    """A connection for one call, since calls run side by side in worker threads."""
    if not DATABASE.is_file():
        raise ToolError(f"There is no database {DATABASE.name}; set DATABASE_PATH")
    deadline = time.monotonic() + MAX_SECONDS
    try:
        with contextlib.closing(sqlite3.connect(f"{DATABASE.as_uri()}?mode=ro", uri=True)) as db:
            db.set_progress_handler(lambda: time.monotonic() > deadline, 100)
            db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CHARACTERS)
            # SQLite sets up virtual tables on first use, with steps that would be refused.
            db.execute("SELECT 1 FROM json_each('[]'), json_tree('[]')")
            for (name,) in db.execute(VIRTUAL_TABLES).fetchall():
                with contextlib.suppress(sqlite3.Error):
                    db.execute("SELECT 1 FROM pragma_table_info(?)", [name])
            db.set_authorizer(authorize)
            yield db
    except (sqlite3.Error, OverflowError) as error:
        late = time.monotonic() > deadline
        raise ToolError(f"Stopped after {MAX_SECONDS:g} s" if late else str(error)) from None


@contextlib.asynccontextmanager
async def lifespan(server: Server) -> AsyncIterator[None]:
    """The template serves any table. Those present at the start are listed as well."""
    with contextlib.ExitStack() as listed:
        for name in list_tables() if DATABASE.is_file() else ():
            uri = f"schema://tables/{quote(name, safe='')}"
            read = functools.partial(table_schema, name)
            server.add_resource(uri, read, name=name, mime_type="application/sql")
            listed.callback(server.remove_resource, uri)
        yield


server = Server("database", version="1.0", lifespan=lifespan)


@server.tool(annotations={"readOnlyHint": True})
def list_tables() -> dict[str, str]:
    """Each table and view, with the SQL that defines it."""
    with connect() as db:
        sql = "SELECT name, sql FROM sqlite_master WHERE type IN ('table', 'view') ORDER BY name"
        return {name: text for name, text in db.execute(sql) if not name.startswith("sqlite_")}


@server.resource("schema://tables/{table}", mime_type="application/sql")
def table_schema(table: str) -> str:
    """The SQL that defines a table."""
    if (sql := list_tables().get(table)) is None:
        raise ResourceNotFoundError(f"There is no table {table}")
    return sql


@server.tool(annotations={"readOnlyHint": True})
def query(sql: str, parameters: tuple[Value, ...] = ()) -> Rows:
    """Run one SELECT in SQLite's dialect. `parameters` fill its `?` marks. Blobs come as hex."""
    with connect() as db:
        cursor = db.execute(sql, parameters)
        result = Rows(columns=[column[0] for column in cursor.description or ()])
        size = 0
        for row in cursor:
            values = [each.hex() if isinstance(each, bytes) else each for each in row]
            size += len(str(values))
            if len(result.rows) == MAX_ROWS or size > MAX_CHARACTERS:
                result.truncated = True
                break
            result.rows.append(values)
        return result


if __name__ == "__main__":
    server.run()
