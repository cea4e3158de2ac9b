import json
import sys
from pathlib import Path

import pytest

from tests.cli.support import SERVER, invoke, mcpwire, refusal

ENTRY = '"app": {"type": "http", "url": "URL", "headers": {"Authorization": "Bearer s3cret"}}'
CLEAN = '{\n"mcpServers": {\n' + ENTRY + "\n}\n}\n"


def save(path, text, encoding="utf-8"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(text.encode(encoding))


def works(*target):
    result = invoke("call", *target, "add", "a=1")
    assert (result.stderr, result.stdout) == ("", "2\n")
    return True


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(project, guarded_url, encoding):
    save(".mcp.json", CLEAN.replace("URL", guarded_url).replace("\n", "\r\n"), encoding)
    assert works("app")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("{\n", '{ // "a": {\n/* } */'),
        ("}\n", "},\n"),
        ("mcpServers", "servers"),
        ('"http"', '"streamable-http"'),
        ('"http"', '"streamableHttp"'),
        ('"http"', '"WebSocket"'),
        ('"http", "url": "URL', '"sse", "url": "URL/sse'),
        ('"type": "http", "url"', '"serverUrl"'),
        ("s3cret", "${TOKEN}"),
        ("s3cret", "${env:TOKEN}"),
        ("s3cret", "${TOKEN:-wrong}"),
        ("s3cret", "${UNSET:-s3}${EMPTY:-cret}"),
        ('"app"', '"other": {"url": "${UNSET}", "args": 1}, "app"'),
    ],
)
def test_files_as_people_write_them(project, guarded_url, monkeypatch, old, new):
    monkeypatch.setenv("TOKEN", "s3cret")
    monkeypatch.setenv("EMPTY", "")
    save(".mcp.json", CLEAN.strip().replace(old, new).replace("URL", guarded_url))
    assert works("app")


@pytest.mark.parametrize("path", [".cursor/mcp.json", ".vscode/mcp.json"])
def test_each_hosts_file_is_searched(project, guarded_url, path):
    save(".mcp.json", '{"mcpServers": {"first": {}}}')
    save(path, CLEAN.replace("URL", guarded_url))
    assert works("app")
    assert "Configured servers: first, app" in refusal(invoke("list", "nope"))
    assert "it has app" in refusal(invoke("list", "first", "--config", path))


def test_a_header_flag_beats_the_entrys(project, guarded_url):
    save(".mcp.json", CLEAN.replace("URL", guarded_url).replace("s3cret", "old"))
    assert works("app", "-H", "authorization: Bearer s3cret")


@pytest.mark.parametrize(
    ("extra", "folder", "value"),
    [
        ({"env": {"VALUE": 8080}}, ".", "8080"),
        ({"cwd": "sub", "env": {"VALUE": "😀 $HOME // x"}}, "sub", "😀 $HOME // x"),
        ({"cwd": "${workspaceFolder}/sub", "env": {"VALUE": True}}, "sub", "true"),
        ({"command": f"'{sys.executable}' -m mcpwire run '{SERVER}'", "args": []}, ".", None),
    ],
)
def test_a_command_runs_in_its_project_with_its_variables(tmp_path, extra, folder, value):
    (tmp_path / "sub").mkdir()
    entry = {"command": sys.executable, "args": ["-m", "mcpwire", "run", SERVER]} | extra
    save(tmp_path / ".vscode/mcp.json", json.dumps({"servers": {"my app": entry}}))
    result = mcpwire("call", "my app", "process", "--config", tmp_path / ".vscode/mcp.json")
    seen = json.loads(result.stdout)
    assert (Path(seen["cwd"]), seen["value"]) == ((tmp_path / folder).resolve(), value)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ('"command": "a" "args": []', "not valid JSON: unexpected '\"'"),
        ('"command": “a”', "not valid JSON: unexpected '“'"),
        (r'"command": "C:\Python\python.exe"', "write each backslash twice"),
        (r'"command": "C:\users"', "write each backslash twice"),
        ('"command": "café"', "save it as UTF-8"),
        ('"command": ["a"]', "command must be a string"),
        ('"command": "a", "args": "b c"', "args must be a list"),
        ('"command": "a", "args": [{}]', "each of args must be a string"),
        ('"command": "a", "env": ["A=b"]', "env must be an object"),
        ('"command": "a", "cwd": "nowhere"', "there is no folder"),
        ('"command": "${UNSET}"', "the environment variable UNSET is not set"),
        ('"url": "${input:api-url}"', "only the editor can fill in ${input:api-url}"),
        ('"url": "localhost:1"', "url must start with http://"),
        ('"type": "pigeon"', "type must be stdio, http, sse or ws"),
    ],
)
def test_a_broken_file_is_named_with_its_line(project, entry, words):
    text = '{\r\n"mcpServers": {\r\n"app": {\r\n' + entry + "\r\n}}}"
    save(".mcp.json", text, "cp1252" if "é" in entry else "utf-8")
    line = refusal(invoke("list", "app"))
    assert line.startswith("Error: .mcp.json:4: ") and words in line


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it has none"),
        ("[]", "x.json:1: expected an object"),
        ('{\n"mcpServers": []}', "x.json:2: mcpServers must be an object"),
        ('{"mcpServers": {\n"app": {}}}', "x.json:2: the server app needs a command or a url"),
        ('{"mcpServers": {\n', "x.json:2: not valid JSON: unexpected end of file"),
        ("[" * 2000, "nested too deeply"),
        (None, "Cannot read x.json"),
    ],
    ids=range(7),
)
def test_a_file_of_the_wrong_shape_says_so(project, text, words):
    if text is not None:
        save("x.json", text)
    assert words in refusal(invoke("list", "app", "--config", "x.json"))


def test_a_broken_file_does_not_get_in_the_way_of_other_targets(project, url):
    save(".mcp.json", "{")
    assert works(url)
    assert mcpwire("list", f"'{sys.executable}' -m mcpwire run '{SERVER}'").returncode == 0
