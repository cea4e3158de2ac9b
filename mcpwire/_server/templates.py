"""URI templates (RFC 6570), read backwards: from a URI to the values of its variables."""

import re
from typing import Any
from urllib.parse import parse_qsl, unquote

from mcpwire._protocol.codes import bad_params, quoted

MAX_URI_LENGTH = 8192
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:")
_EXPRESSION = re.compile(r"\{([+/?]?)([^{}]*)\}")
_CLIMBS = re.compile(r"(^|[/\\])\.\.($|[/\\])|\x00")


def checked_uri(uri: Any) -> str:
    if type(uri) is not str or not _SCHEME.match(uri):
        raise bad_params(f"{quoted(uri)} is not a URI with a scheme, such as config://app")
    if len(uri) > MAX_URI_LENGTH:
        raise bad_params(f"The URI is longer than {MAX_URI_LENGTH} characters")
    return uri


class Template:
    """`{x}` is one segment, `{+x}` and `{x*}` span several, `{/x}` and `{?x,y}` are optional."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or not _SCHEME.match(text):
            raise ValueError(f"{text!r} is not a URI with a scheme, such as config://app")
        self.text = text
        self.names: list[str] = []
        self._query: list[str] = []
        self._relative: list[str] = []
        # Whether the next variable may begin in several places: in this segment, or in any.
        self._loose = self._spanned = False
        *parts, tail = _EXPRESSION.split(text)
        self._marks = _marks("".join(parts[::3]) + tail)
        pattern = ""
        for index in range(0, len(parts), 3):
            literal, operator, body = parts[index : index + 3]
            if self._query or (self.names and not literal and operator in ("", "+")):
                raise ValueError(f"nothing tells where {{{body}}} begins in {text!r}")
            last = not tail and parts[index + 3 : index + 5] in ([], ["", "?"])
            pattern += self._literal(literal) + self._variable(literal, operator, body, last)
        if self._query and (tail or any(self._marks)):
            raise ValueError(f"the query must come last in {text!r}, and only once")
        self._pattern = re.compile(pattern + self._literal(tail), re.DOTALL)

    def _literal(self, text: str) -> str:
        if "{" in text or "}" in text:
            raise ValueError(f"the braces in {self.text!r} do not pair up")
        return re.escape(text)

    def _variable(self, before: str, operator: str, body: str, last: bool) -> str:
        """No two tries at a variable read the same text, so matching takes linear time."""
        names = body.split(",") if operator == "?" else [body.removesuffix("*")]
        for name in names:
            if not name.isidentifier() or name in self.names:
                raise ValueError(f"{{{operator}{body}}} in {self.text!r} is not a usable variable")
            self.names.append(name)
        if operator == "?":
            self._query = names
            return ""
        spans = operator == "+" or body.endswith("*")
        new_segment = "/" in before or operator == "/"
        self._loose = self._spanned or (self._loose and not new_segment)
        if not spans:
            barrier = f"(?!{re.escape(before)})" if self._loose and not new_segment else ""
            value = f"(?:{barrier}[^/?#])+" if barrier else "[^/?#]+"
        elif last or not self._loose:
            value = "[^?#]+"
        else:
            raise ValueError(f"{{{operator}{body}}} makes {self.text!r} ambiguous")
        # `file://{+path}` and `http://host{+path}` are meant to take a path from its first slash.
        if not spans or operator == "/" or (before.endswith("/") and not before.endswith("://")):
            self._relative.append(names[0])
        self._loose, self._spanned = True, self._spanned or spans
        group = f"(?P<{names[0]}>{value})"
        return f"(?:/{group})?" if operator == "/" else group

    def match(self, uri: str) -> dict[str, str] | None:
        """Values that could lead out of a folder, by `..`, a NUL or a first slash, never match."""
        path, _, query = uri.partition("?") if self._query else (uri, "", "")
        # No variable takes these, and a spanning one would find that out again at every try.
        if _marks(path) != self._marks or "#" in query:
            return None
        if (found := self._pattern.fullmatch(path)) is None:
            return None
        values = {name: unquote(value) for name, value in found.groupdict().items() if value}
        if query:
            pairs = parse_qsl(query, keep_blank_values=True)
            values |= {name: value for name, value in pairs if name in self._query}
        absolute = any(values.get(name, "").startswith(("/", "\\")) for name in self._relative)
        return None if absolute or any(map(_CLIMBS.search, values.values())) else values


def _marks(text: str) -> tuple[int, int]:
    return text.count("?"), text.count("#")
