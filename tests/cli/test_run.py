import json

import pytest

from mcpwire import Client
from tests.cli.support import SERVER, invoke, mcpwire, refusal
from tests.support import MCPWIRE, ROOT

pytestmark = pytest.mark.anyio

HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}
ONE = "from mcpwire import Server\napp = alias = Server('one')\n"
TWO = ONE + "other = Server('two')\nnumber = 1\n"


def name_served(source, cwd):
    result = mcpwire("run", source, cwd=cwd, input=json.dumps(HELLO) + "\n")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["result"]["serverInfo"]["name"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "source", "name"),
    [
        ({"my app.v2.py": ONE}, "my app.v2.py", "one"),
        ({"app.py": TWO}, "app.py:other", "two"),
        ({"pkg/__init__.py": "", "pkg/app.py": TWO}, "pkg.app:other", "two"),
        ({"a/p/__init__.py": ONE, "a/p/main.py": "from . import app"}, "a/p/main.py", "one"),
        ({"a/main.py": "from sibling import app", "a/sibling.py": ONE}, "a/main.py", "one"),
        ({"time.py": "import time\ntime.sleep(0)\n" + ONE}, "time.py", "one"),
        ({"app.py": ONE.replace("mcpwire", "mcpwire.lowlevel")}, "app.py", "one"),
        ({"app.py": "import os\nprint(1)\nos.write(1, b'2')\n" + ONE}, "app.py", "one"),
        (
            {"app.py": "import argparse\nargparse.ArgumentParser().parse_args()\n" + ONE},
            "app.py",
            "one",
        ),
    ],
)
def test_it_finds_the_server(tmp_path, files, source, name):
    write(tmp_path, files)
    assert name_served(source, tmp_path) == name


def test_the_file_is_a_real_module_that_runs_once(tmp_path):
    app = """
from __future__ import annotations
import dataclasses, pickle, pydantic
from mcpwire import Server

@dataclasses.dataclass
class Inner:
    x: int

class Outer(pydantic.BaseModel):
    inner: Inner

value = Outer(inner={"x": 1})
assert pickle.loads(pickle.dumps(value)) == value
server = Server("before")
import sibling
assert sibling.server is server
if __name__ == "__main__":
    raise SystemExit(9)
"""
    write(tmp_path, {"src/app.py": app, "src/sibling.py": "from app import server"})
    assert name_served("src/app.py", tmp_path) == "before"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("two.py", "several servers (app, alias, other)"),
        ("two.py:nope", "has no nope; its servers: app, alias, other"),
        ("two.py:number", "is of type int"),
        ("none.py", "has no mcpwire Server"),
        ("missing.py", "There is no file missing.py"),
        ("missing.module:app", "There is no module missing.module"),
        ("a/b", "Expected FILE.py"),
    ],
)
def test_a_wrong_name_gets_one_line(tmp_path, source, words):
    write(tmp_path, {"two.py": TWO, "none.py": ""})
    assert words in refusal(mcpwire("run", source, cwd=tmp_path))


@pytest.mark.parametrize("source", ["app.py", "app:server"])
def test_an_error_in_the_users_file_gets_its_traceback_and_none_of_ours(tmp_path, source):
    write(tmp_path, {"app.py": "\nimport no_such_dependency"})
    result = mcpwire("run", source, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    [frame] = [line for line in result.stderr.splitlines() if line.startswith("  File")]
    assert 'app.py", line 2' in frame
    assert "no_such_dependency" in result.stderr


async def test_it_imports_nothing_that_stdio_does_not_need():
    async with Client([*MCPWIRE, "run", SERVER], cwd=ROOT) as client:
        loaded = (await client.call_tool("modules")).structured_content["result"]
    assert "mcpwire._cli.run" in loaded
    assert not {"rich", "starlette", "uvicorn", "json5", "mcpwire._client"} & set(loaded)


async def test_flags_narrow_the_tools_and_beat_the_environment():
    flags = ["--allowed-tools", "add, s*", "--allowed-tools", "bump", "--disallowed-tools", "st*"]
    env = {"MCPWIRE_ALLOWED_TOOLS": "nasty"}
    async with Client([*MCPWIRE, "run", SERVER, *flags], env=env, cwd=ROOT) as client:
        assert {tool.name for tool in (await client.list_tools()).tools} == {"add", "sent", "bump"}


@pytest.mark.parametrize(
    "command", ["run", "serve", "list", "call", "read", "watch", "bridge", "install", "bench"]
)
def test_each_command_has_help(command):
    assert f"  {command} " in invoke("--help").stdout
    result = invoke(command, "-h")
    assert (result.exit_code, "Options:" in result.stdout) == (0, True)
