"""Takes what a docstring says of the parameters out of it, and leaves the rest as written.

The library reads each note. It cannot give back what it did not understand, so the notes are
found here, and any line that is not part of one stays.
"""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

_TITLE = r"(?i:(?:(?:keyword|other) )?(?:args|arguments|parameters|params))"
_GOOGLE_HEAD = re.compile(rf"^{_TITLE}: *\n", re.MULTILINE)
_NUMPY_HEAD = re.compile(rf"^{_TITLE} *\n---+ *\n", re.MULTILINE)
_SPHINX = r":(?:param|parameter|arg|argument|key|keyword|type) "
# A name as people write it: perhaps a bullet's, in bold or as code, and with a colon or a dash.
_NAMED = r"(?:[-*] +)?[*`]*(?P<name>\w+)[*`]*(?P<type> *\(.*?\))?(?::| +- )"
_DEEPER = r"(?:\n(?: *\n)*{indent} +\S.*)"
# A type that says more than a schema does, such as `{'fast', 'slow'}` or `an ISO date`.
_TELLING = re.compile(r"""['"{=]|\b\d|default|\b(?!o[fr] )\w+ (?!o[fr] )\w""")
_HEADS = {"google": "Args:\n", "numpydoc": "Parameters\n----------\n", "rest": ""}


class _Note(NamedTuple):
    span: tuple[int, int]
    names: list[str]
    text: str


def take_notes(
    text: str, movable: Collection[str], hidden: Collection[str]
) -> tuple[str, dict[str, str]]:
    """What is left of `text`, and the note on each of the `movable` parameters.

    Notes on `hidden` ones are dropped.
    """
    notes: dict[str, str] = {}
    cuts, known = [], {*movable, *hidden}
    for head, body_end, found in _sections(text):
        taken = [note for note in found if known.issuperset(note.names)]
        for note in taken:
            for name in note.names if note.text else ():
                notes[name] = f"{notes.get(name, '')} {note.text}".strip()
        spans = [note.span for note in taken]
        # What follows a blank line is prose, which needs no such heading.
        is_emptied = taken and not _without(text, spans, head[1], body_end).partition("\n")[0]
        cuts += [head, *spans] if is_emptied else spans
    if cuts:
        text = re.sub(r"\n\s*\n\n", "\n\n", _without(text, sorted(cuts), 0, len(text))).strip()
    return text, {name: note for name, note in notes.items() if name in movable}


def _without(text: str, spans: list[tuple[int, int]], start: int, end: int) -> str:
    kept = []
    for first, last in spans:
        kept.append(text[start:first])
        start = last + text.startswith("\n", last)
    return "".join(kept) + text[start:end]


def _sections(text: str) -> Iterator[tuple[tuple[int, int], int, list[_Note]]]:
    """The span of each one's heading, where its body ends, and its notes."""
    for head in _GOOGLE_HEAD.finditer(text):
        rest = text[head.end() :].lstrip("\n")
        indent = " " * (len(rest) - len(rest.lstrip(" ")))
        end = _find(r"\n\S" if indent else r"\n\n", text, len(text) - len(rest))
        # A line that is no deeper goes on with the note above, unless it starts one.
        going_on = rf"\n{indent}(?![-*] |[*`]*\w+[*`]*(?: *\(.*?\))?(?::| +- ))\S.*"
        entry = rf"^{indent}{_NAMED}(?P<rest>.*(?:{_DEEPER.format(indent=indent)}|{going_on})*)"
        found = re.compile(entry, re.MULTILINE).finditer(text, head.end(), end)
        tidied = ((m, f"  {m['name']}{m['type'] or ''}:{_indented(m['rest'])}") for m in found)
        yield head.span(), end, [_read("google", m.span(), entry) for m, entry in tidied]
    for head in _NUMPY_HEAD.finditer(text):
        end = _find(r"\n.+\n---", text, head.end())
        entry = rf"^\*{{0,2}}\w+(?:, *\w+)* *(?::.*)?${_DEEPER.format(indent='')}*"
        found = re.compile(entry, re.MULTILINE).finditer(text, head.end(), end)
        yield head.span(), end, [_read("numpydoc", m.span(), m[0]) for m in found]
    entry = rf"^{_SPHINX}.*(?:{_DEEPER.format(indent='')}|\n[^:\s].*)*"
    for m in re.finditer(entry, text, re.MULTILINE):
        # The library takes a type only before the name, and a field of its own only beside a note.
        tidy = re.sub(r"^:type (\w+): *(.*)", r":param \1 (\2):", m[0])
        typed = re.match(rf"{_SPHINX}(\w+ \(.*?\):.*)", tidy, re.DOTALL)
        style, entry = ("google", f"  {typed[1]}") if typed else ("rest", tidy)
        yield (m.start(), m.start()), m.end(), [_read(style, m.span(), _indented(entry))]


def _find(pattern: str, text: str, start: int) -> int:
    found = re.compile(pattern).search(text, start)
    return len(text) if found is None else found.start()


def _indented(entry: str) -> str:
    return entry.replace("\n", "\n    ")


def _read(style: str, span: tuple[int, int], entry: str) -> _Note:
    import docstring_parser

    try:
        [found] = getattr(docstring_parser, style).parse(f"\n{_HEADS[style]}{entry}").params
    except (docstring_parser.ParseError, ValueError):
        return _Note(span, [""], "")
    text, kind = (found.description or "").strip(), found.type_name or ""
    if style == "numpydoc":
        # The library keeps only some of this line, and misses a default in it.
        kind = entry.partition("\n")[0].partition(":")[2].strip()
    if _TELLING.search(kind):
        text = f"{text} ({kind})".strip()
    return _Note(span, [name.strip(" *") for name in found.arg_name.split(",")], text)
