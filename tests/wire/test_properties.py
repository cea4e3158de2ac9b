"""Seeded property tests of the framing, the header decoding and the session core."""

import asyncio
import itertools
import json
from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mcpwire import Limits, MCPError, Server
from mcpwire._protocol import framing, headers
from mcpwire._session import budget
from mcpwire.transports import serve_connection
from tests.behaviour.wire import (
    PREFIX,
    REVISIONS,
    SESSION,
    STATELESS,
    as_list,
    hello,
    message,
    tool,
)
from tests.support import PATIENCE

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=["too_slow"],
)

texts = st.text(max_size=8) | st.text('"\\\n\u2028\x85{}[]0,:é', max_size=8)
ids = st.integers(-(2**70), 2**70) | texts
scalars = st.none() | st.booleans() | ids | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8
)


@st.composite
def damaged(draw, whole):
    data = json.dumps(draw(whole)).encode()
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=3)) + data[start + draw(st.integers(0, 3)) :]


@seeded
@given(values)
@example([2**64, -(2**63) - 1, 10**400, "1" * 30, 1.2345678901234567e-5])
def test_any_value_survives_as_one_line(value):
    data = framing.encode(value)
    assert len(data.decode().splitlines()) == 1
    assert repr(json.loads(data)) == repr(framing.decode(data)) == repr(value)


@seeded
@given(st.binary() | damaged(values))
@example(b"0" * 30)
@example(b"[" + b"1" * 30 + b",NaN]")
def test_any_bytes_are_read_as_the_standard_library_reads_them_or_refused(data):
    try:
        value = framing.decode(data)
    except MCPError as error:
        assert error.code == -32700
        assert json.loads(framing.error(framing.refused_id(data, error), error))["error"]
    else:
        assert repr(value) == repr(json.loads(data.decode("utf-8-sig"), parse_constant=pytest.fail))


def depth_of(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(depth_of, value.values() if type(value) is dict else value), default=0)


@seeded
@given(values)
@example(["\\", ["]", '\\"[[', {"": [[]], '"': "{"}]])
def test_depth_is_exact_whatever_brackets_and_quotes_the_strings_hold(value):
    data = json.dumps([[value], *[[]] * 20]).encode()
    assert framing.decode(data, depth_of(value) + 2)[0] == [value]
    with pytest.raises(MCPError, match="max_depth"):
        framing.decode(data, depth_of(value) + 1)


@seeded
@given(values)
@example([2**64, 1])
@example({"a": [-(2**63) - 1]})
@example([10**400, 1e19, 2**64 - 1])
def test_a_value_beside_long_text_is_read_and_limited_and_counted_as_it_is_alone(value):
    short, long = (json.dumps([text, value]).encode() for text in ("", '"[{,\n' * 10_000))
    depth = depth_of(value) + 1
    assert repr((read := framing.decode(long, depth))[1]) == repr(value)
    with pytest.raises(MCPError, match="max_depth"):
        framing.decode(long, depth - 1)
    marks = framing.structure_of(short)
    assert budget.size_when_parsed(long, read) == len(long) + budget._size_of_objects(marks)


def split(splitter, data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [line for a, b in itertools.pairwise(edges) for line in splitter.feed(data[a:b])]


cuts = st.lists(st.integers(0, 10_000), max_size=12)
pieces = st.sampled_from([b"\n", b"\r\n", b"\r", b" ", b"\xef\xbb\xbf", b"x" * 7]) | st.binary(
    max_size=4
)


@seeded
@given(st.lists(pieces, max_size=25).map(b"".join), cuts)
def test_lines_do_not_depend_on_where_chunks_end(data, cuts):
    lines = [line.removeprefix(b"\xef\xbb\xbf").removesuffix(b"\r") for line in data.split(b"\n")]
    expected = [
        line if len(line) <= 10 else None for line in lines if line.strip() or len(line) > 10
    ]
    assert split(framing.LineSplitter(10), data + b"\n", cuts) == expected


@seeded
@given(ids, values, st.permutations(["jsonrpc", "id", "method", "params"]), cuts)
def test_a_line_too_long_to_keep_still_gives_its_own_id(id, value, order, cuts):
    request = message("a/b", {"first": {"id": "inner"}, "pad": "x" * 5000, "id": value}, id)
    data = json.dumps({key: request[key] for key in order}).encode() + b"\r\n{}\n"
    excerpt, following = split(framing.LineSplitter(100, excerpts=True), data, cuts)
    assert (framing.refused_id(excerpt, MCPError(-31001, "")), following) == (id, b"{}")


MIRRORS = {"Mcp-Param-A": ("a",)}
mirrorable = st.one_of(
    st.text(),
    st.text().map("=?base64?{}?=".format),
    st.booleans(),
    st.integers(-(2**53) + 1, 2**53 - 1),
)


def accepted(raw, value):
    try:
        headers.check_mirrors({b"mcp-param-a": raw}, MIRRORS, {"a": value})
    except MCPError as error:
        assert error.code == -32020
        return False
    return True


@seeded
@given(mirrorable, st.text())
def test_an_encoded_header_matches_its_own_value_and_no_other(value, suffix):
    encoded = headers.encode_value(value)
    assert encoded.isascii() and encoded.isprintable() and encoded == encoded.strip()
    assert accepted(encoded.encode(), value)
    if type(value) is str:
        assert accepted(encoded.encode(), value + suffix) == (not suffix)


@seeded
@given(st.binary() | st.binary().map(b"=?base64?%b?=".__mod__), values)
def test_any_header_is_a_match_or_a_mismatch(raw, value):
    assert not accepted(raw, value) or raw.isascii()


def converse(steps, revision=SESSION, **limits):
    """Feeds a server bytes, with integers for turns of the loop. Returns what it sent."""
    server, gates, sent = Server("core", limits=Limits(**limits)), {}, []

    @server.tool
    async def work(turns: int, outcome: str) -> str:
        try:
            for _ in range(turns):
                await asyncio.sleep(0)
        except asyncio.CancelledError:
            if outcome != "stubborn":
                raise
        if outcome == "error":
            raise MCPError(1, "Asked to fail")
        return outcome

    server.add_prompt(lambda a="": a, name="work")
    server.add_resource("test://{a}", lambda a: a, name="any", thread=False)

    async def incoming():
        yield json.dumps(message("initialize", hello(revision), "hello")).encode()
        await gates["greeted"].wait()
        for step in steps:
            if isinstance(step, bytes):
                yield step
            else:
                for _ in range(step):
                    await asyncio.sleep(0)

    async def send(data):
        sent.extend(as_list(json.loads(data)))
        gates["greeted"].set()
        await asyncio.sleep(0)

    async def main():
        gates["greeted"] = asyncio.Event()
        async with asyncio.timeout(PATIENCE):
            await serve_connection(server, incoming(), send)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(main())
    return sent[1:]


few_ids = st.sampled_from([1, "1", 2, 3, 4])
calls = st.builds(
    lambda id, turns, outcome: message(
        "tools/call", tool("work", turns=turns, outcome=outcome), id
    ),
    few_ids,
    st.integers(0, 6),
    st.sampled_from(["fine", "error", "stubborn"]),
)
cancellations = few_ids.map(lambda id: message("notifications/cancelled", {"requestId": id}))
traffic = calls | cancellations | st.lists(calls | cancellations, min_size=1, max_size=4)


@seeded
@given(st.lists(traffic | st.integers(1, 4) | st.binary(max_size=5).map(b"!".__add__), max_size=30))
def test_each_request_that_is_not_cancelled_gets_exactly_one_reply(script):
    steps = [each if type(each) in (int, bytes) else json.dumps(each).encode() for each in script]
    replies = Counter(each.get("id") for each in converse(steps, "2025-03-26", max_in_flight=4))
    assert replies.pop(None, 0) == sum(type(each) is bytes for each in script)
    asked, cancellable, open_ = Counter(), Counter(), Counter()
    for each in (m for step in script if type(step) in (dict, list) for m in as_list(step)):
        if "id" in each:
            asked[each["id"]] += 1
            open_[each["id"]] = 1
        else:
            id = each["params"]["requestId"]
            cancellable[id] += open_.pop(id, 0)
    assert asked - cancellable <= replies <= asked


METHODS = """initialize ping server/discover logging/setLevel tools/list tools/call prompts/list
prompts/get resources/list resources/read resources/subscribe resources/unsubscribe
subscriptions/listen completion/complete""".split()  # noqa: SIM905
KEYS = """name uri arguments cursor level ref argument context notifications protocolVersion
capabilities clientInfo requestState inputResponses resourceSubscriptions progressToken type
value""".split()  # noqa: SIM905
words = st.sampled_from(["work", "test://a", "ref/prompt", "debug", *REVISIONS])
inner = words | scalars | st.lists(words | scalars, max_size=2)
loose = st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
metas = st.dictionaries(
    st.sampled_from([PREFIX + k for k in ("protocolVersion", "clientCapabilities", "logLevel")]),
    inner,
    max_size=1,
)
requests = st.builds(
    lambda method, params, meta, revision: (method, params | {"_meta": meta}, revision),
    st.sampled_from(METHODS),
    st.dictionaries(st.sampled_from(KEYS), inner | loose, max_size=6),
    metas,
    st.sampled_from([SESSION, STATELESS]),
)


@seeded
@given(
    st.lists(requests, max_size=10), st.lists(damaged(st.just(message("ping", id="p"))), max_size=2)
)
def test_no_parameters_crash_a_handler(requests, noise):
    sent = [message(method, params, id, rev) for id, (method, params, rev) in enumerate(requests)]
    got = converse([*noise, *(json.dumps(each).encode() for each in sent)])
    assert sorted(m["id"] for m in got if type(m.get("id")) is int) == list(range(len(sent)))
    assert [each for each in got if each.get("error", {}).get("code") == -32603] == []
