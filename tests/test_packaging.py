"""mcpwire as a user installs it: outside the checkout, with none of the test dependencies."""

import json
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, need


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.timeout(600)
def test_a_wheel_built_from_a_git_url_works_in_a_bare_environment(tmp_path):
    need("git")
    if not (ROOT / ".git").exists():
        pytest.skip("This is not a git checkout")
    pip = [sys.executable, "-m", "pip", "--quiet"]
    run(*pip, "wheel", "--no-deps", f"git+{ROOT.as_uri()}", cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "mcpwire/py.typed" in archive.namelist()
        static = (ROOT / "mcpwire/transports/_browser/static").iterdir()
        assert {file.relative_to(ROOT).as_posix() for file in static} <= set(archive.namelist())

    run(sys.executable, "-m", "venv", "--without-pip", "bare", cwd=tmp_path)
    run(*pip, "--python", "bare", "install", "--no-compile", wheel, cwd=tmp_path)
    (tmp_path / "hello.py").write_text((ROOT / "examples/hello.py").read_text())
    mcpwire = tmp_path / "bare" / ("Scripts" if sys.platform == "win32" else "bin") / "mcpwire"
    output = run(mcpwire, "call", "hello.py", "greet", "name=Ada", "--json", cwd=tmp_path)
    assert "Ada" in json.loads(output)["content"][0]["text"]
