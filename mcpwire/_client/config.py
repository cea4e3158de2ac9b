"""The servers in a host's config file."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mcpwire._client.document import ConfigError, Document, Keys
from mcpwire._client.endpoint import Endpoint
from mcpwire._log import logger

PROJECT_FILES = {
    "claude-code": Path(".mcp.json"),
    "cursor": Path(".cursor/mcp.json"),
    "vscode": Path(".vscode/mcp.json"),
}
URL_KEYS = ("url", "serverUrl", "httpUrl")

_SECTIONS: tuple[Keys, ...] = (("mcpServers",), ("servers",), ("mcp", "servers"))
# In lower case, without - or _.
_TYPES = {
    "stdio": "stdio",
    "local": "stdio",
    "http": "http",
    "streamablehttp": "http",
    "sse": "sse",
    "ws": "ws",
    "websocket": "ws",
}
_VARIABLE = re.compile(r"\$\{(?:(\w+):(?!-))?([A-Za-z_][\w.-]*|/)(?::-([^}]*))?\}")


@dataclass(frozen=True)
class Target(Endpoint):
    address: str | list[str]
    cwd: Path | None = None
    file: str | None = None
    """FILE.py[:NAME], if the command runs that."""

    def headers_with(self, given: Mapping[str, str], *, without: str = "") -> dict[str, str]:
        """A given header replaces the entry's own, in any case."""
        replaced = {*map(str.lower, given), without}
        return {k: v for k, v in self.headers.items() if k.lower() not in replaced} | {**given}


def split_command(line: str) -> list[str]:
    if os.path.isfile(line):
        return [line]
    if sys.platform == "win32":
        # There a backslash belongs to the path.
        return [word.strip('"') for word in shlex.split(line, posix=False)]
    return shlex.split(line)


class Config:
    def __init__(
        self, path: str | os.PathLike[str], warn: Callable[[str], object] = logger.warning
    ) -> None:
        self.path = path = Path(path).expanduser()
        self._warn = warn
        self._document = document = Document(path)
        folder = path.absolute().parent
        if folder.name in (".cursor", ".vscode"):
            self._project = folder.parent
        else:
            self._project = folder if path.name == ".mcp.json" else Path.cwd()
        self.entries: dict[str, Keys] = {}
        for section in reversed(_SECTIONS):
            servers = document.get(section)
            if not isinstance(servers, dict | None):
                raise document.error(section, f"{section[-1]} must be an object, in {{ }}")
            self.entries |= {name: (*section, name) for name in servers or ()}

    def is_enabled(self, name: str) -> bool:
        at, get = self.entries[name], self._document.get
        return get((*at, "disabled")) is not True and get((*at, "enabled")) is not False

    def target(self, name: str) -> Target:
        if (at := self.entries.get(name)) is None:
            has = ", ".join(self.entries) or 'none under "mcpServers" or "servers"'
            raise ConfigError(f"{self.path} has no server named {name}; it has {has}")
        entry = self._document.get(at)
        if not isinstance(entry, dict):
            raise self._document.error(at, f"the server {name} must be an object, in {{ }}")
        kind = self._kind(at, entry)
        url_key = next((key for key in URL_KEYS if entry.get(key)), None)
        if entry.get("command") and kind in (None, "stdio"):
            return self._command(at, entry)
        if url_key and kind != "stdio":
            url = self._text((*at, url_key), entry[url_key]).strip()
            if not re.match(r"(?i)(http|ws)s?://", url):
                problem = f"{url_key} must start with http://, https://, ws:// or wss://"
                raise self._document.error((*at, url_key), problem)
            headers = {k: v.strip() for k, v in self._table((*at, "headers")).items()}
            return Target(
                re.sub(r"(?i)^http", "ws", url) if kind == "ws" else url,
                headers=headers,
                transport="sse" if kind == "sse" else "http" if kind == "http" else None,
            )
        wanted = {None: "a command or a url", "stdio": "a command"}.get(kind, "a url")
        raise self._document.error(at, f"the server {name} needs {wanted}")

    def _kind(self, at: Keys, entry: dict[str, Any]) -> str | None:
        key = "type" if "type" in entry else "transport"
        if (given := entry.get(key)) is None:
            return None
        if kind := _TYPES.get(re.sub(r"[-_ ]", "", str(given).lower())):
            return kind
        problem = f"{key} must be stdio, http, sse or ws, not {given!r}"
        raise self._document.error((*at, key), problem)

    def _command(self, at: Keys, entry: dict[str, Any]) -> Target:
        program = os.path.expanduser(self._text((*at, "command"), entry["command"]).strip())
        given = entry.get("args") or []
        if not isinstance(given, list):
            raise self._document.error((*at, "args"), "args must be a list, in [ ]")
        command = [program, *(self._text((*at, "args", i), arg) for i, arg in enumerate(given))]
        cwd = self._project / os.path.expanduser(self._text((*at, "cwd"), entry.get("cwd") or ""))
        if not cwd.is_dir():
            raise self._document.error((*at, "cwd"), f"there is no folder {cwd}")
        if not given and not os.path.isfile(cwd / program):
            # Cursor takes a whole command line here.
            try:
                command = split_command(program) or command
            except ValueError as error:
                raise self._document.error((*at, "command"), f"command: {error}") from None
        if entry.get("envFile"):
            problem = "envFile is not read; export its variables first"
            self._warn(str(self._document.error((*at, "envFile"), problem)))
        return Target(command, env=self._table((*at, "env")), cwd=cwd)

    def _table(self, at: Keys) -> dict[str, str]:
        table = self._document.get(at) or {}
        if not isinstance(table, dict):
            raise self._document.error(at, f"{at[-1]} must be an object, in {{ }}")
        return {k: self._text((*at, k), v) for k, v in table.items() if v is not None}

    def _text(self, at: Keys, value: object) -> str:
        if isinstance(value, int | float):
            return json.dumps(value)
        if not isinstance(value, str):
            what = f"each of {at[-2]}" if isinstance(at[-1], int) else at[-1]
            raise self._document.error(at, f"{what} must be a string")
        return _VARIABLE.sub(lambda match: self._variable(at, match), value)

    def _variable(self, at: Keys, match: re.Match[str]) -> str:
        kind, name, default = match.groups()
        if kind not in (None, "env"):
            problem = f"only the editor can fill in {match[0]}; use ${{env:NAME}}"
            raise self._document.error(at, problem)
        editors = {
            "workspaceFolder": str(self._project),
            "workspaceFolderBasename": self._project.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        value = editors[name] if kind is None and name in editors else os.environ.get(name)
        if default is not None:
            return value or default
        if value is None:
            raise self._document.error(at, f"the environment variable {name} is not set")
        return value


def project_configs() -> list[Config]:
    """Those of the hosts that keep one in the current folder."""
    if not (found := [Config(path) for path in PROJECT_FILES.values() if path.is_file()]):
        names = ", ".join(map(str, PROJECT_FILES.values()))
        raise ConfigError(f"{Path.cwd()} has none of {names}; give the path of a host's config")
    return found


def find_target(name: str, path: str | os.PathLike[str] | None) -> Target:
    configs = project_configs() if path is None else [Config(path)]
    return next((each for each in configs if name in each.entries), configs[0]).target(name)
