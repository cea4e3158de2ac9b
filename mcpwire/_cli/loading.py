"""From FILE.py[:NAME] or MODULE:NAME to the server that it names."""

import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Self

import click

if TYPE_CHECKING:
    from mcpwire._front.base import BaseServer
    from mcpwire._runtime.runtime import Runtimes

_FILE = re.compile(r"(.+\.py)(?::([\w.]+))?", re.IGNORECASE)
_MODULE = re.compile(r"(\w+(?:\.\w+)*)(?::([\w.]+))?")


@dataclass(frozen=True)
class Source:
    where: Path | str
    """A file's absolute path, or a module's name."""
    name: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        if match := _FILE.fullmatch(text):
            path = Path(os.path.abspath(os.path.expanduser(match[1])))
            if not path.is_file():
                raise click.ClickException(f"There is no file {match[1]}")
            return cls(path, match[2])
        if match := _MODULE.fullmatch(text):
            return cls(match[1], match[2])
        raise click.ClickException(f"Expected FILE.py, FILE.py:NAME or MODULE:NAME, not {text!r}")

    def __str__(self) -> str:
        return f"{self.where}:{self.name}" if self.name else str(self.where)

    @property
    def root(self) -> Path:
        """The folder that its imports start from: the one above its package, if it is in one."""
        if isinstance(self.where, str):
            return Path.cwd()
        folder = self.where.parent
        while (folder / "__init__.py").is_file() and folder.name.isidentifier():
            folder = folder.parent
        return folder

    def load(self) -> "Runtimes":
        # The code may read its own command line, and ours would confuse it.
        sys.argv = [str(self.where)]
        sys.path.insert(0, str(self.root))
        try:
            if isinstance(self.where, Path):
                module = _import_file(self.where, self.root)
            else:
                module = importlib.import_module(self.where)
        except Exception as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if missing and f"{self.where}.".startswith(f"{missing}."):
                raise click.ClickException(f"There is no module {self.where}") from None
            _print_users_traceback(error)
            raise SystemExit(1) from None
        return self._find_server(module)._runtimes  # noqa: SLF001

    def _find_server(self, module: ModuleType) -> "BaseServer":
        from mcpwire._front.base import BaseServer

        servers = {k: v for k, v in vars(module).items() if issubclass(type(v), BaseServer)}
        names = ", ".join(servers)
        if self.name is None:
            # Of servers that include each other, the outermost is meant.
            servers = {k: v for k, v in servers.items() if not v._parents} or servers  # noqa: SLF001
            if len(set(servers.values())) == 1:
                only: BaseServer = servers.popitem()[1]
                return only
            if not servers:
                raise click.ClickException(f"{self.where} has no mcpwire Server at its top level")
            raise click.ClickException(
                f"{self.where} has several servers ({names}); choose one with {self.where}:NAME"
            )
        hint = f"; its servers: {names}" if servers else ""
        found: object = module
        for part in self.name.split("."):
            if not hasattr(found, part):
                raise click.ClickException(f"{self.where} has no {self.name}{hint}")
            found = getattr(found, part)
        if not isinstance(found, BaseServer):
            kind = f"{type(found).__module__}.{type(found).__name__}".removeprefix("builtins.")
            raise click.ClickException(f"{self} is of type {kind}, not an mcpwire Server{hint}")
        return found


def names_a_file(text: str) -> Path | None:
    """The path in FILE.py[:NAME], whether or not it exists."""
    match = _FILE.fullmatch(text)
    return Path(os.path.expanduser(match[1])) if match else None


def _import_file(path: Path, root: Path) -> ModuleType:
    """Under the name that `import` would give it, so that siblings and pickle find this copy."""
    parts = path.relative_to(root).with_suffix("").parts
    if path.parent != root:
        sys.path.append(str(path.parent))
        if parts[0] not in sys.modules and "." not in path.stem:
            return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = path.stem.replace(".", "_")
    if name in sys.modules or name in sys.stdlib_module_names:
        name = f"_mcpwire_{name}"
    spec = importlib.util.spec_from_loader(
        name, importlib.machinery.SourceFileLoader(name, str(path))
    )
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # As for `python FILE.py`, no bytecode is cached.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _print_users_traceback(error: Exception) -> None:
    frames = error.__traceback__
    ours = (__file__, importlib.__file__, "<frozen importlib")
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(ours):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)
