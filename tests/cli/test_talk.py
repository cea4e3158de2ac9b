"""list, call, read and watch."""

import json
import os
import shlex
import signal
import socket
import sys

import pytest

from tests.cli.server import BYTES, NASTY
from tests.cli.support import SERVER, invoke, is_gone, mcpwire, pid_in, refusal, started
from tests.support import MCPWIRE, PATIENCE, free_port, launched, need

unix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals or a pseudo-terminal")


def test_list_shows_everything_with_its_parameters(url):
    text = invoke("list", url).stdout
    for part in (
        "sample 1.2  MCP 2026-07-28\n",
        "  add(a: integer, b: integer = 1)\n      Add two numbers.\n  sent(",
        "count?: integer",
        'colour: "red" | "blue" = "red"',
        "  data://bytes  application/octet-stream\n",
        "Resource templates\n  echo://{word}",
        "Prompts\n  review(file, style?)\n",
    ):
        assert part in text


def test_list_as_json_has_the_protocols_own_objects(url):
    found = json.loads(invoke("list", url, "--json", "--mode", "2025-06-18").stdout)
    assert (found["serverInfo"]["name"], found["protocolVersion"]) == ("sample", "2025-06-18")
    assert found["tools"][0]["inputSchema"]["required"] == ["a"]
    assert found["resources"][0]["uri"] == "count://now"
    assert found["resourceTemplates"][0]["uriTemplate"] == "echo://{word}"
    assert found["prompts"][0]["name"] == "review"


@pytest.mark.parametrize(
    "target", [SERVER, f"{SERVER}:server", shlex.join([*MCPWIRE, "run", SERVER])]
)
def test_a_file_or_a_command_is_launched_and_reaped(target):
    result = mcpwire("call", target, "process")
    assert (result.returncode, result.stderr) == (0, "")
    assert is_gone(json.loads(result.stdout)["pid"])


def test_a_server_in_another_language():
    everything = need("mcp-server-everything")
    assert "get-sum(a: number, b: number)" in mcpwire("list", everything).stdout
    assert "is 3.5" in mcpwire("call", everything, "get-sum", "a=1", "b=2.5").stdout


@pytest.mark.parametrize(
    ("pairs", "arguments"),
    [
        (["text=007", "count=007"], {"text": "007", "count": 7}),
        (["text=true", "flag=true"], {"text": "true", "flag": True}),
        (["text=null", "count=null"], {"text": "null", "count": None}),
        (["text=", "flag=No"], {"text": "", "flag": False}),
        (["text=a=b é", "ratio=.5"], {"text": "a=b é", "ratio": 0.5}),
        (['text="q"', f"count={-(2**80)}"], {"text": '"q"', "count": -(2**80)}),
        (["tags=1", "tags=b", "sizes=3"], {"tags": ["1", "b"], "sizes": [3]}),
        (['tags=["a"]', "sizes=[]"], {"tags": ["a"], "sizes": []}),
        (
            ['point={"x": 1}', "colour=blue", "level=2"],
            {"point": {"x": 1}, "colour": "blue", "level": 2},
        ),
        (["either=5", "anything=[1]"], {"either": 5, "anything": [1]}),
        (["either=five", "anything=NaN"], {"either": "five", "anything": "NaN"}),
        (['either:="5"'], {"either": "5"}),
    ],
)
def test_values_are_typed_by_the_schema(url, pairs, arguments):
    result = json.loads(invoke("call", url, "sent", *pairs, "--json").stdout)
    assert result["isError"] is False
    assert repr(result["structuredContent"]) == repr(arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["call", "sent", "count=1.5"], "count must be an integer, not '1.5'"),
        (["call", "sent", "ratio=1e999"], "ratio must be a number"),
        (["call", "sent", "flag=maybe"], "flag must be true or false"),
        (["call", "sent", "sizes=[1,"], "sizes must be a JSON array"),
        (["call", "sent", "point={x:1}"], "point must be a JSON object"),
        (["call", "sent", "count=1", "count=2"], "count is given more than once"),
        (["call", "sent", "count:=x"], "count must be JSON"),
        (["call", "sent", "text=\udcff"], "cannot be sent"),
        (["call", "add", "1"], "key=value"),
        (["call", "add", "b=1"], "a: "),
        (["call", "addd"], "did you mean add?"),
        (["call", "stall", f"marker={os.devnull}", "--timeout", "2"], " 2 s"),
        (["read", "no://thing"], "no://thing"),
        (["watch", "no://thing"], "no://thing"),
        (["watch", "thing"], "not a URI"),
        (["list", "--header", "oops"], "NAME: VALUE"),
        (["list", "--header", "A: b\nc"], "one line of ASCII"),
    ],
)
def test_a_mistake_gets_one_line(url, arguments, words):
    assert words in refusal(invoke(arguments[0], url, *arguments[1:]))


def test_a_misspelt_argument_is_pointed_out(url):
    assert "has no argument c; it has a, b" in invoke("call", url, "add", "a=1", "c=2").stderr


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("http://127.0.0.1:{port}/mcp", "127.0.0.1"),
        ("ws://127.0.0.1:{port}/mcp", "127.0.0.1"),
        ("127.0.0.1:{port}/mcp", "needs its scheme"),
        ("ftp://127.0.0.1/", "not ftp"),
        ("http://127.0.0.1:port/", "The URL is not valid"),
        ("http://127.0.0.1:{port}/a\x01", "control character"),
        ("missing.py", "There is no file missing.py"),
        ("no-such-program --flag", "There is no program no-such-program"),
        ("a 'b", "Cannot split"),
        ("", "is not a URL"),
        (shlex.join([sys.executable, "-c", "raise SystemExit(3)"]), "status 3"),
    ],
)
def test_a_target_that_cannot_be_reached_gets_one_line(project, target, words):
    assert words in refusal(invoke("list", target.format(port=free_port())))


def test_a_file_that_cannot_be_imported_says_so_once(project):
    (project / "broken.py").write_text("import no_such_module")
    done = mcpwire("list", "broken.py", cwd=project)
    assert (done.returncode, done.stderr.count("ModuleNotFoundError")) == (1, 1)


def test_the_timeout_covers_connecting():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/mcp"
        assert "0.2 s" in refusal(mcpwire("list", url, "--timeout", "0.2"))


@pytest.mark.parametrize("scheme", ["http", "ws"])
def test_headers_are_sent(guarded_url, scheme):
    url = guarded_url.replace("http", scheme)
    assert "token" in refusal(invoke("list", url)).lower()
    assert invoke("call", url, "add", "a=1", "-H", "Authorization: Bearer s3cret").stdout == "2\n"


def test_a_tool_error_as_json_is_the_result_and_a_failure(url):
    result = invoke("call", url, "nasty", "fail=yes", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["isError"] is True
    assert json.loads(result.stdout)["content"] == [{"type": "text", "text": f"first\n{NASTY}"}]


@pytest.mark.parametrize(
    "arguments",
    [
        ["list"],
        ["call", "nasty"],
        ["call", "nasty", "fail=1"],
        ["read", "data://nasty"],
        ["watch", "data://nasty", "--count=1"],
    ],
)
def test_a_servers_text_is_printed_as_text(url, arguments):
    result = invoke(arguments[0], url, *arguments[1:])
    output = result.stdout + result.stderr
    assert r"[bold]x[/nope] :smile: \x1b[2J\x1b]0;title\x07\x9b1m" in output
    assert not set(output) & set("\x1b\x07\x9b\r")


def test_progress_and_logs_stay_off_stdout(url):
    result = invoke("call", url, "steps")
    assert result.stdout == "done\n"
    assert "100%" in result.stderr and "step 3" in result.stderr
    assert "warning: [bold]" in invoke("call", url, "nasty").stderr
    assert invoke("call", url, "add", "a=1").stderr == ""


def test_binary_results_are_described(url):
    assert invoke("call", url, "picture").stdout == "[image: image/png, 256 bytes]\n"


def test_read_gives_text_json_or_the_exact_bytes(url, tmp_path):
    assert invoke("read", url, "echo://hi").stdout == "hi\n"
    assert (
        json.loads(invoke("read", url, "echo://hi", "--json").stdout)["contents"][0]["text"] == "hi"
    )
    assert invoke("read", url, "data://bytes").stdout_bytes == BYTES
    invoke("read", url, "data://nasty", "-o", tmp_path / "saved")
    assert (tmp_path / "saved").read_bytes() == NASTY.encode()
    assert "Cannot write" in refusal(invoke("read", url, "echo://hi", "-o", tmp_path / "no/file"))


def test_a_terminal_that_lacks_a_character_is_no_failure(url):
    result = mcpwire("read", url, "echo://%C3%A9", PYTHONIOENCODING="ascii")
    assert (result.returncode, result.stdout) == (0, "\\xe9\n")


@unix
@pytest.mark.parametrize(
    ("mode", "typed", "printed"),
    [
        ("auto", b"big\n3\ngreen\nblue\ny\n", "accept size=3 colour='blue' ok=True\n"),
        ("legacy", b"3\n\nno\n", "accept size=3 colour='red' ok=False\n"),
        ("auto", b"3\n\x04", "cancel None\n"),
    ],
)
def test_questions_are_answered_at_the_terminal(url, mode, typed, printed):
    keyboard, terminal = os.openpty()
    with (
        open(keyboard, "wb", 0) as keys,
        open(terminal, "rb") as stdin,
        started("call", url, "order", "--mode", mode, stdin=stdin) as process,
    ):
        keys.write(typed)
        out, err = process.communicate(timeout=PATIENCE)
    assert out == printed
    assert "What will it be?" in err


def test_a_script_is_told_that_it_cannot_answer(url):
    assert "from a terminal" in refusal(mcpwire("call", url, "order"))


@unix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_call_leaves_no_child(tmp_path, number):
    with started("call", SERVER, "stall", f"marker={tmp_path / 'marker'}") as process:
        child = pid_in(tmp_path / "marker")
        process.send_signal(number)
        assert process.communicate(timeout=PATIENCE)[1].strip() == "Aborted!"
        assert process.returncode == 1
        assert is_gone(child)


@unix
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_watch_prints_each_change_until_ctrl_c(url, mode):
    with started("watch", url, "count://now", "--json", "--mode", mode) as process:
        assert json.loads(process.stdout.readline())["contents"][0]["uri"] == "count://now"
        for _ in range(2):
            count = invoke("call", url, "bump").stdout.strip()
            assert json.loads(process.stdout.readline())["contents"][0]["text"] == f"count {count}"
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE) == ("", "")
        assert process.returncode == 0


def test_watch_goes_on_across_a_restart():
    port = free_port()
    url, command = f"ws://127.0.0.1:{port}/mcp", [*MCPWIRE, "serve", SERVER, "--port", port]
    with launched(*command, port=port) as first:
        invoke("call", url, "bump")
        with started("watch", url, "count://now", "--count", "2") as process:
            assert process.stdout.readline() == "count 1\n"
            first.process.terminate()
            first.process.wait(PATIENCE)
            with launched(*command, port=port):
                assert process.stdout.readline() == "count 0\n"
                assert process.wait(PATIENCE) == 0


def test_watch_ends_quietly_when_its_reader_leaves(url):
    with started("watch", url, "count://now") as process:
        process.stdout.readline()
        process.stdout.close()
        invoke("call", url, "bump")
        assert process.stderr.read() == ""
