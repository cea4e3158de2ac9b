"""Takes what a docstring says of the parameters out of it, and leaves the rest as written."""

import functools
import inspect
import re
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

from mcpwire._server.hints import layers

_TITLE = r"(?i:(?:(?:keyword|other) )?(?:args|arguments|parameters|params))"
# The lines that are indented below a line, and blank ones between those.
_BELOW = r"(?:\n(?:[ \t]*\n)*[ \t]+\S.*)"
_NUMPY_NAME = r"\n+(?!.*\n---)\*{0,2}\w+(?:, *\w+)* *(?::.*)?$"
# Where each style's sections lie. The library reads them, but cannot give back the rest unchanged.
_SECTIONS = {
    "google": rf"^{_TITLE}:[ \t]*(?P<body>{_BELOW}+)",
    "numpydoc": rf"^{_TITLE}[ \t]*\n-{{3,}}[ \t]*(?P<body>(?:{_NUMPY_NAME}{_BELOW}*)+)",
    "rest": rf"^(?P<body>:(?:param|parameter|arg|argument|key|keyword|type) [^:\n]+:.*{_BELOW}*)",
}
_HEADS = {"google": "Args:", "numpydoc": "Parameters\n----------", "rest": ""}


def read_docstring(
    function: Any, movable: Collection[str], hidden: Collection[str]
) -> tuple[str | None, dict[str, str]]:
    """The description, and the note on each of the `movable` parameters.

    With none of those the notes have no other place, so only those on `hidden` ones are dropped.
    """
    docs = (each.__doc__ for each in layers(function) if each.__doc__ != functools.partial.__doc__)
    text = inspect.cleandoc(next(filter(None, docs), ""))
    rest, notes = text, dict[str, str]()
    for style, pattern in _SECTIONS.items() if "\n" in text or text.startswith(":") else ():
        for section in re.finditer(pattern, text, re.MULTILINE):
            found = dict(_notes_in(style, section["body"]))
            is_type = section["body"].startswith(":type ")
            if found or is_type:
                notes |= found
                rest = re.sub(rf"(?m)^{re.escape(section[0])}$\n*", "\n", rest, count=1)
    if not any(name in movable or name in hidden for name in notes):
        return text or None, {}
    rest = re.sub(r"\n{3,}", "\n\n", rest).strip()
    kept = [f"{name}: {note}" for name, note in notes.items() if note and name not in hidden]
    if kept and not movable:
        rest = f"{rest}\n\nArgs:\n{textwrap.indent(chr(10).join(kept), '    ')}".strip()
    return rest or None, {name: note for name, note in notes.items() if note and name in movable}


def _notes_in(style: str, body: str) -> Iterator[tuple[str, str]]:
    import docstring_parser

    try:
        parsed = getattr(docstring_parser, style).parse(f"\n{_HEADS[style]}{body}")
    except docstring_parser.ParseError:
        return
    for parameter in parsed.params:
        for name in parameter.arg_name.split(","):
            yield name.strip(" *`-"), (parameter.description or "").strip()
