"""A JSON file that people edit: read with its comments, and changed without disturbing them."""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import json5

Keys: TypeAlias = tuple[str | int, ...]

# Only for finding where things are, in text that json5 has accepted.
_TOKEN = re.compile(
    r"""(?P<comment>//[^\r\n]*|/\*.*?\*/)|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
    r"""|[{}\[\]:,]|[^\s\ufeff{}\[\]:,/]+""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"\\(.)", re.DOTALL)
_JSON_ESCAPES = "\"'\\/bfnrtu\r\n"


class ConfigError(ValueError):
    """Names the file, and the line where it can."""


class _Span(NamedTuple):
    start: int
    end: int


class Document:
    def __init__(self, path: Path, *, missing_ok: bool = False) -> None:
        self.path = path
        try:
            data = b"" if missing_ok and not path.exists() else path.read_bytes()
            self._encoding = json.detect_encoding(data)
            text = data.decode(self._encoding)
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ConfigError(f"{path}:{line}: not UTF-8; save it as UTF-8") from None
        self._newline = "\r\n" if "\r\n" in text else "\n"
        if all(token["comment"] for token in _TOKEN.finditer(text)):
            text = (text.rstrip() + "\n{}\n").lstrip()
        self._parse(text)

    def _parse(self, text: str) -> None:
        self._text = text
        try:
            value = json5.loads(text)
        except RecursionError:
            raise self._error_at(0, "nested too deeply") from None
        except ValueError as error:
            # json5 0.10 gives the place only in its message.
            place = re.search(r":(\d+) .* at column (\d+)", str(error), re.DOTALL)
            line, column = map(int, place.groups()) if place else (1, 1)
            offset = sum(len(each) + 1 for each in text.split("\n")[: line - 1]) + column - 1
            found = repr(text[offset]) if offset < len(text) else "end of file"
            hint = "; write each backslash twice" if "\\" in text[offset - 2 : offset] else ""
            raise self._error_at(offset, f"not valid JSON: unexpected {found}{hint}") from None
        # json5 leaves the two halves of an escaped emoji apart.
        self.value: Any = json.loads(json.dumps(value))
        self._tokens = [token for token in _TOKEN.finditer(text) if not token["comment"]]
        self._spans: dict[Keys, _Span] = {}
        self._locate((), 0)
        for token in self._tokens:
            # JSON5 would read C:\Users as C:Users, where a host refuses the file.
            for escape in _ESCAPE.finditer(token[0]):
                if escape[1] not in _JSON_ESCAPES:
                    problem = f"{escape[0]} is not a JSON escape; write each backslash twice"
                    raise self._error_at(token.start(), problem)
        if not isinstance(self.value, dict):
            raise self.error((), "expected an object, in { }")

    def _locate(self, keys: Keys, first: int) -> int:
        """Record the span of the value at this token and of all within it. Gives the next token."""
        tokens, at, index = self._tokens, first, 0
        if (opener := tokens[first][0]) in ("{", "["):
            at += 1
            while (word := tokens[at][0]) not in ("}", "]"):
                if opener == "{":
                    at = self._locate(
                        (*keys, json5.loads(word) if word[0] in "\"'" else word), at + 2
                    )
                else:
                    at, index = self._locate((*keys, index), at), index + 1
                at += tokens[at][0] == ","
        self._spans[keys] = _Span(tokens[first].start(), tokens[at].end())
        return at + 1

    def get(self, keys: Keys) -> Any:
        value = self.value
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def error(self, keys: Keys, problem: str) -> ConfigError:
        while keys not in self._spans:
            keys = keys[:-1]
        return self._error_at(self._spans[keys].start, problem)

    def _error_at(self, offset: int, problem: str) -> ConfigError:
        line = len((self._text[:offset] + ".").splitlines())
        return ConfigError(f"{self.path}:{line}: {problem}")

    def put(self, keys: Keys, value: Any) -> str | None:
        """Set one member of an object that exists. Gives the text that it replaced, if any."""
        text = self._text
        indented = re.search(r"^[ \t]+(?=[\"'\w])", text, re.MULTILINE)
        step = indented[0] if indented else "  "
        margin = self._newline + step * len(keys)
        written = json.dumps(value, indent=step, ensure_ascii=False).replace("\n", margin)
        if keys[-1] in self.get(keys[:-1]):
            if self.get(keys) == value:
                return None
            start, end = self._spans[keys]
            self._parse(text[:start] + written + text[end:])
            return text[start:end]
        brace = self._spans[keys[:-1]].end - 1
        last = [token for token in self._tokens if token.end() <= brace][-1]
        comma = "" if last[0] in ("{", ",") else ","
        comments = text[last.end() : brace].rstrip()
        member = f"{margin}{json.dumps(keys[-1], ensure_ascii=False)}: {written}"
        closing = margin.removesuffix(step)
        self._parse(text[: last.end()] + comma + comments + member + closing + text[brace:])
        return None

    def save(self) -> None:
        """All at once, through any symbolic link, and with the permissions that it had."""
        path = self.path.resolve()
        draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
        if path.exists() and not os.access(path, os.W_OK):
            raise ConfigError(f"Cannot write {self.path}: it is read-only")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("wb") as file:
                    if path.exists():
                        shutil.copymode(path, draft)
                    file.write(self._text.encode(self._encoding))
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot write {self.path}: {error.strerror}") from None
