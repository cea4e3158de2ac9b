import contextlib
import sqlite3

import pytest

from mcpwire import MCPError
from tests.examples.launch import by_cli, by_python, data, failure

pytestmark = pytest.mark.anyio

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("database") / "a shop?.db"
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript("""
            CREATE TABLE "order items" (name TEXT, price REAL, photo BLOB);
            INSERT INTO "order items" VALUES ('tea', 2.5, x'ff00'), ('cake', NULL, NULL);
        """)
    return path


@pytest.fixture(scope="module")
async def client(database):
    variables = {"DATABASE_PATH": str(database), "DATABASE_TIMEOUT": "1"}
    async with by_cli("database.py", variables) as client:
        yield client


async def test_a_query_returns_columns_and_rows(client):
    sql = 'SELECT * FROM "order items" WHERE name IN (?, ?)'
    assert await data(client, "query", sql=sql, parameters=["tea", "cake"]) == {
        "columns": ["name", "price", "photo"],
        "rows": [["tea", 2.5, "ff00"], ["cake", None, None]],
        "truncated": False,
    }
    assert (await data(client, "query", sql="SELECT value FROM json_each('[7]')"))["rows"] == [[7]]
    assert "no such table" in await failure(client, "query", sql="SELECT * FROM nothing_here")
    assert "too large" in await failure(client, "query", sql="SELECT ?", parameters=[2**70])


async def test_a_full_text_table_can_be_searched_but_not_written(tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "notes.db")) as db:
        db.executescript("CREATE VIRTUAL TABLE n USING fts5(body); INSERT INTO n VALUES ('a b')")
    async with by_python("database.py", path) as client:
        found = await data(client, "query", sql="SELECT body FROM n WHERE n MATCH 'b'")
        assert found["rows"] == [["a b"]]
        assert "not authorized" in await failure(client, "query", sql="DELETE FROM n")


async def test_each_table_has_its_schema_as_a_resource(database):
    async with by_python("database.py", database) as client:
        [table] = (await client.list_resources()).resources
        assert (table.name, table.mime_type) == ("order items", "application/sql")
        assert "price REAL" in (await client.read_resource(table.uri)).contents[0].text
        with pytest.raises(MCPError, match="no table"):
            await client.read_resource("schema://tables/missing")


@pytest.mark.parametrize(
    "sql",
    [
        'DELETE FROM "order items"',
        'WITH x AS (SELECT 1) UPDATE "order items" SET price = 0 RETURNING name',
        'SELECT 1; DROP TABLE "order items"',
        "CREATE TEMP TABLE scratch (a)",
        "PRAGMA journal_mode = WAL",
        "ATTACH '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/copy.db'",
        "SELECT load_extension('{folder}/none')",
    ],
)
async def test_nothing_can_be_written(client, database, sql):
    before = database.read_bytes()
    refusal = await failure(client, "query", sql=sql.format(folder=database.parent))
    assert "internal error" not in refusal
    assert (database.read_bytes(), list(database.parent.iterdir())) == (before, [database])


async def test_rows_size_and_time_are_bounded(client):
    many = await data(client, "query", sql=f"{ENDLESS} SELECT i FROM n")
    assert (len(many["rows"]), many["truncated"]) == (1000, True)
    wide = await data(client, "query", sql=f"{ENDLESS} SELECT zeroblob(200000) FROM n")
    assert (len(wide["rows"]), wide["truncated"]) == (2, True)
    assert "too big" in await failure(client, "query", sql="SELECT zeroblob(100000000)")
    assert "after 1 s" in await failure(client, "query", sql=f"{ENDLESS} SELECT count(*) FROM n")
