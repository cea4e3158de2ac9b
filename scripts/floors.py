"""Prints the floors in pyproject.toml as pins. With --check, tests that they are installed."""

import re
import sys
import tomllib
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path


def floors() -> Iterator[tuple[str, ...]]:
    path = Path(__file__).parent.parent / "pyproject.toml"
    project = tomllib.loads(path.read_text())["project"]
    for group in [project["dependencies"], *project["optional-dependencies"].values()]:
        for requirement in group:
            found = re.match(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)", requirement)
            if found is None:
                sys.exit(f"{requirement!r} in pyproject.toml needs a floor, as name>=version.")
            yield found.groups()


def is_same(one: str, other: str) -> bool:
    return re.sub(r"(\.0)+$", "", one) == re.sub(r"(\.0)+$", "", other)


if __name__ == "__main__":
    for name, floor in floors():
        if "--check" not in sys.argv:
            print(f"{name}=={floor}")
        elif not is_same(version(name), floor):
            sys.exit(f"{name} {version(name)} is installed, but its floor is {floor}.")
