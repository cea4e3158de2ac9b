import base64
import contextlib
import os

import pytest

from mcpwire import MCPError
from tests.examples.launch import by_cli, by_python, data, failure, text

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    top = tmp_path_factory.mktemp("files")
    root, outside = top / "root", top / "root-next-door"
    (root / "notes").mkdir(parents=True)
    outside.mkdir()
    (outside / "secret.txt").write_text("needle in a secret")
    (root / "notes/a b.txt").write_text("one\nA Needle\n")
    (root / "image.bin").write_bytes(b"\xff\x00needle")
    (root / "huge.txt").write_text("x" * 2_000_001)
    (root / "alias.txt").symlink_to("notes/a b.txt")
    (root / "leak.txt").symlink_to(outside / "secret.txt")
    (root / "door").symlink_to(outside)
    (root / "loop").symlink_to("loop")
    os.mkfifo(root / "pipe")
    return root


@pytest.fixture(scope="module")
async def client(root):
    async with by_cli("files.py", {"FILES_ROOT": str(root)}) as client:
        yield client


async def test_lists_reads_and_searches_only_what_is_inside(client):
    listed = (await data(client, "list_files"))["result"]
    assert [e["path"] for e in listed] == ["alias.txt", "huge.txt", "image.bin", "notes", "pipe"]
    assert await text(client, "read_file", path="alias.txt") == "one\nA Needle\n"
    assert (await data(client, "search_files", query="needle"))["result"] == [
        {"path": path, "line": 2, "text": "A Needle"} for path in ("alias.txt", "notes/a b.txt")
    ]
    assert len((await data(client, "search_files", query="needle", limit=1))["result"]) == 1


async def test_files_are_text_or_binary_resources(client):
    [note] = (await client.read_resource("files:///notes/a%20b.txt")).contents
    [image] = (await client.read_resource("files:///image.bin")).contents
    assert (note.text, base64.b64decode(image.blob)) == ("one\nA Needle\n", b"\xff\x00needle")
    assert "not UTF-8" in await failure(client, "read_file", path="image.bin")
    assert "larger than" in await failure(client, "read_file", path="huge.txt")


@pytest.mark.parametrize(
    "path",
    [
        "../root-next-door/secret.txt",
        "%2e%2e%2froot-next-door/secret.txt",
        "notes/../../root-next-door",
        "{top}/root-next-door/secret.txt",
        "leak.txt",
        "door",
        "door/secret.txt",
        "door/..",
        "loop",
        "pipe",
        "a\0b",
    ],
)
async def test_no_path_leads_out_of_the_root(client, root, path):
    path = path.format(top=root.parent)
    assert "No file" in await failure(client, "read_file", path=path)
    assert "No folder" in await failure(client, "list_files", path=path)
    assert "No folder" in await failure(client, "search_files", query="needle", path=path)
    with pytest.raises(MCPError, match=r"No file|not found"):
        await client.read_resource(f"files:///{path}")


@pytest.mark.parametrize("mode", ["2025-11-25", "2026-07-28"])
async def test_writing_replacing_removing_and_creating_are_pushed(tmp_path, mode):
    file, draft = tmp_path / "a.txt", tmp_path / "draft"
    file.write_text("first")
    draft.write_text("third")
    changes = [lambda: file.write_text("2nd"), lambda: draft.replace(file), file.unlink, file.touch]
    async with (
        by_python("files.py", tmp_path, mode=mode) as client,
        client.subscribe("files:///a.txt") as updates,
    ):
        assert await text(client, "read_file", path="a.txt") == "first"
        for change in changes:
            change()
            assert await anext(updates) == "files:///a.txt"


async def test_many_watched_files_leave_threads_for_the_tools(client):
    async with contextlib.AsyncExitStack() as stack:
        for number in range(45):
            await stack.enter_async_context(client.subscribe(f"files:///notes/{number}.txt"))
        assert "Needle" in await text(client, "read_file", path="alias.txt")
