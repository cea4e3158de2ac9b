"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUNNER = """
import ast, asyncio, sys, types
page = sys.modules["page"] = types.ModuleType("page")
code = compile(sys.stdin.read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if (waiting := eval(code, vars(page))) is not None:
    asyncio.run(waiting)
"""


def code_of(page):
    """The page's Python, with everything else blanked so that line numbers hold."""
    lines, inside = [], False
    for line in page.read_text().splitlines():
        fence = line.startswith("```")
        lines.append(line if inside and not fence else "")
        inside = line == "```python" if fence else inside
    return "\n".join(lines)


@pytest.mark.parametrize("page", [p for p in PAGES if code_of(p).strip()], ids=lambda p: p.name)
def test_the_snippets_run(page):
    command = [sys.executable, "-c", RUNNER, str(page)]
    done = subprocess.run(
        command, input=code_of(page), cwd=ROOT, env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_tests_in_the_manual_pass(tmp_path):
    (tmp_path / "test_page.py").write_text(code_of(ROOT / "docs/testing.md"))
    command = [sys.executable, "-m", "pytest", "-k", "not trio"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert "4 passed" in done.stdout, done.stdout
