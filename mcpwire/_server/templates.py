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
        self._open_ended = False
        *parts, tail = _EXPRESSION.split(text)
        pattern = ""
        for index in range(0, len(parts), 3):
            literal, operator, body = parts[index : index + 3]
            if self._query or (self.names and not literal and operator in ("", "+")):
                raise ValueError(f"nothing tells where {{{body}}} begins in {text!r}")
            following = (parts[index + 3] if index + 3 < len(parts) else tail)[:1]
            pattern += self._literal(literal) + self._variable(operator, body, following)
        if self._query and tail:
            raise ValueError(f"the query must come last in {text!r}")
        self._pattern = re.compile(pattern + self._literal(tail), re.DOTALL)

    def _literal(self, text: str) -> str:
        if "{" in text or "}" in text:
            raise ValueError(f"the braces in {self.text!r} do not pair up")
        return re.escape(text)

    def _variable(self, operator: str, body: str, following: str) -> str:
        names = body.split(",") if operator == "?" else [body.removesuffix("*")]
        for name in names:
            if not name.isidentifier() or name in self.names:
                raise ValueError(f"{{{operator}{body}}} in {self.text!r} is not a usable variable")
            self.names.append(name)
        if operator == "?":
            self._query = names
            return r"(?:\?(?P<_query>[^#]*))?"
        spans = operator == "+" or body.endswith("*")
        # Only one variable may run past the text that follows it, so that matching stays quick.
        stops = "" if spans else "/"
        if self._open_ended:
            if spans and following:
                raise ValueError(f"{{{operator}{body}}} makes {self.text!r} ambiguous")
            stops += following
        elif spans or following not in ("", "/"):
            self._open_ended = True
        group = f"(?P<{names[0]}>[^{re.escape(stops)}?#]+)"
        return f"(?:/{group})?" if operator == "/" else group

    def match(self, uri: str) -> dict[str, str] | None:
        """Values that could lead out of a folder, by `..` or a NUL, never match."""
        if (found := self._pattern.fullmatch(uri)) is None:
            return None
        groups = found.groupdict()
        query = parse_qsl(groups.pop("_query", None) or "", keep_blank_values=True)
        values = {name: unquote(value) for name, value in groups.items() if value is not None}
        values |= {name: value for name, value in query if name in self._query}
        return None if any(map(_CLIMBS.search, values.values())) else values
