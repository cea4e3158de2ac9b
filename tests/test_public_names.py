"""What is public is a promise: `public_names.txt` may gain a line or a parameter, not lose one."""

import importlib
import inspect
import pkgutil
import re
import typing
from pathlib import Path

import pytest
from pydantic import BaseModel

import mcpwire
from tests.support import ROOT

MODULES = ["mcpwire", *(f"mcpwire.{each.name}" for each in pkgutil.iter_modules(mcpwire.__path__))]
MODULES = [name for name in MODULES if "._" not in name]
PINNED = Path(__file__).with_name("public_names.txt")


def parameters(function):
    kept = []
    for each in inspect.signature(function).parameters.values():
        if typing.get_origin(each.annotation) is typing.Unpack:
            options = typing.get_args(each.annotation)[0].__annotations__
            kept += [inspect.Parameter(name, each.KEYWORD_ONLY, default=...) for name in options]
        elif each.name != "self":
            default = each.default if each.default is each.empty else ...
            kept.append(each.replace(annotation=each.empty, default=default))
    return str(inspect.Signature(kept)).replace("=Ellipsis", "=")


def describe(path, value):
    if inspect.isfunction(value):
        yield path + parameters(value)
    elif not inspect.isclass(value):
        yield path
    elif issubclass(value, BaseModel):
        yield f"{path}({', '.join(value.model_fields)})"
    else:
        builds = inspect.isfunction(value.__init__) and typing.Protocol not in value.__bases__
        yield path + (parameters(value.__init__) if builds and value is not mcpwire.Context else "")
        for name, member in inspect.getmembers(value, lambda m: callable(m) or type(m) is property):
            if not name.startswith("_") and not hasattr(Exception, name):
                yield from describe(f"{path}.{name}", member)


def public_names():
    for name in MODULES:
        module = importlib.import_module(name)
        for export in module.__all__:
            yield from describe(f"{name}.{export}", getattr(module, export))


def test_the_public_names_are_the_pinned_ones():
    assert list(public_names()) == PINNED.read_text().splitlines()


@pytest.mark.parametrize("name", MODULES)
def test_the_reference_lists_every_export(name):
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text()))
    assert set(importlib.import_module(name).__all__) - listed == set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_names()))
