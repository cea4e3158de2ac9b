import enum
import functools
import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import jsonschema
import pytest
from pydantic import BaseModel, ConfigDict, Field, RootModel
from typing_extensions import TypeAliasType

from mcpwire import Client, Context, Server
from tests.features.common import SESSION, both_eras, refusal, server_with, text_of, try_tool

pytestmark = pytest.mark.anyio

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1


class Point(TypedDict):
    x: int
    label: NotRequired[str]


class LoosePoint(Point, total=False):
    y: int


class Folder(TypedDict):
    children: "list[Folder]"


class Box(TypedDict, Generic[T]):
    item: T


class Corner(TypedDict):
    x: int


@dataclass
class Shape:
    corners: list[Corner]
    scale: float = 1


class Size(TypedDict):
    width: int


class Pair(NamedTuple):
    size: Size
    count: int


class Tree(BaseModel):
    value: int
    children: list["Tree"] = []


class User(BaseModel):
    user_id: int = Field(alias="userId")
    colour: Colour = Colour.RED


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    colour: Colour
    span: tuple[int, int]


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Nested = TypeAliasType("Nested", "list[Nested] | int")
ID = uuid.UUID(int=7)

HINTS = [
    (str, "é\u2028", "é\u2028"),
    (int, 2**80, 2**80),
    (list[int], [-(2**80)], [-(2**80)]),
    (float, 2, 2.0),
    (bool, False, False),
    (int | bool, True, True),
    (int | str, "5", "5"),
    (int | None, None, None),
    (Literal["a", 1], 1, 1),
    (Colour, "red", Colour.RED),
    (Level, 1, Level.LOW),
    (Decimal, "1.10", Decimal("1.10")),
    (uuid.UUID, str(ID), ID),
    (Path, "a.txt", Path("a.txt")),
    (datetime, "2030-01-02T03:04:05", datetime(2030, 1, 2, 3, 4, 5)),
    (timedelta, "PT1S", timedelta(seconds=1)),
    (set[int], [1], {1}),
    (tuple[int, bool], [1, True], (1, True)),
    (Sequence[Colour], ["green"], [Colour.GREEN]),
    (dict[int, Any], {"1": [True, None]}, {1: [True, None]}),
    (Point, {"x": 1}, {"x": 1}),
    (LoosePoint | None, {"x": 1, "label": "a"}, {"x": 1, "label": "a"}),
    (Folder, {"children": [{"children": []}]}, {"children": [{"children": []}]}),
    (Box[Colour], {"item": "red"}, {"item": Colour.RED}),
    (Shape, {"corners": [{"x": 1}]}, Shape([{"x": 1}])),
    (Pair, [{"width": 1}, 2], Pair({"width": 1}, 2)),
    (Tree, {"value": 1, "children": [{"value": 2}]}, Tree(value=1, children=[Tree(value=2)])),
    (list[Tree], [{"value": 1}], [Tree(value=1)]),
    (User, {"userId": 1}, User(userId=1)),
    (
        Strict,
        {"day": "2030-01-02", "colour": "red", "span": [1, 2]},
        Strict(day=date(2030, 1, 2), colour=Colour.RED, span=(1, 2)),
    ),
    (Annotated[date, Field(strict=True)], "2030-01-02", date(2030, 1, 2)),
    (Pet, {"kind": "dog"}, Dog(kind="dog")),
    (Nested, [[1], 2], [[1], 2]),
    (RootModel[list[int]], [1], RootModel[list[int]]([1])),
]


async def echo(hint, value, **options):
    """What a tool that takes and returns `hint` lists, answers and was given."""
    received = []

    async def function(x: hint) -> hint:
        received.append(x)
        return x

    return *await try_tool(function, {"x": value}, **options), received


@pytest.mark.parametrize(("hint", "sent", "expected"), HINTS, ids=lambda each: str(each)[-24:])
async def test_a_hinted_value_goes_in_and_out_as_its_schemas_say(hint, sent, expected):
    tool, result, [received] = await echo(hint, sent, mode=SESSION, structured_output=True)
    assert (received, type(received)) == (expected, type(expected))
    jsonschema.validate({"x": sent}, tool.input_schema)
    assert not result.is_error, result.content
    jsonschema.validate(result.structured_content, tool.output_schema)


async def test_models_and_enums_are_inlined_and_only_cycles_are_references():
    def flat(user: User, other: User, colour: Colour, pet: Pet, shape: Shape) -> list[User]: ...
    def cyclic(tree: Tree, user: User): ...

    tool, _ = await try_tool(flat)
    assert "$" not in json.dumps([tool.input_schema, tool.output_schema])
    assert tool.input_schema["properties"]["colour"] == {"type": "string", "enum": ["red", "green"]}
    assert list((await try_tool(cyclic))[0].input_schema["$defs"]) == ["Tree"]


@pytest.mark.parametrize("hint", [int | None, int, Annotated[int | None, Field()]])
@pytest.mark.parametrize("arguments", [{}, {"limit": None}, {"limit": "null"}])
async def test_an_optional_parameter_is_plain_and_takes_null(hint, arguments):
    def search(limit: hint = None):
        return repr(limit)

    tool, result = await try_tool(search, arguments)
    assert tool.input_schema["properties"] == {"limit": {"type": "integer"}}
    assert "required" not in tool.input_schema
    assert text_of(result) == "None"


@pytest.mark.parametrize(
    ("hint", "sent", "expected"),
    [
        (list[str], '["a"]', ["a"]),
        (list[str] | None, '["a"]', ["a"]),
        (User, '{"userId": 1}', User(userId=1)),
        (Tree, '{"value": 1}', Tree(value=1)),
        (Literal[1, 2], "2", 2),
        (bool, "false", False),
        (int, str(2**80), 2**80),
        (str, '["a"]', '["a"]'),
        (str | None, "null", "null"),
        (str | list[str], '["a"]', '["a"]'),
        (Literal["1", 2], "1", "1"),
        (Any, "[1]", "[1]"),
    ],
)
async def test_json_in_a_string_is_decoded_unless_a_string_would_do(hint, sent, expected):
    assert (await echo(hint, sent))[2] == [expected]


@pytest.mark.parametrize(
    ("hint", "sent", "field"),
    [
        (int, True, "x"),
        (int, "true", "x"),
        (float | None, False, "x"),
        (int | str, True, "x"),
        (Level, True, "x"),
        (list[int], [1, True], "x.1"),
        (tuple[bool, int], [True, True], "x.1"),
        (dict[str, float], {"a": True}, "x.a"),
        (Pet, {"kind": "cat", "lives": True}, "x.lives"),
        (Tree, {"value": 1, "children": [{"value": True}]}, "x.children.0.value"),
        (int, 1.5, "x"),
        (int, 1e30, "x"),
        (float, "NaN", "x"),
        (str, 5, "x"),
        (list[int], "[1", "x"),
        (Point, {}, "x.x"),
        (Box[int], {"item": "a"}, "x.item"),
        (Shape, {"corners": [{"x": "a"}]}, "x.corners.0.x"),
        (Strict, {"day": "2030-01-02", "colour": "red", "span": ["1", 2]}, "x.span.0"),
        (Annotated[int, Field(gt=0)], 0, "x"),
    ],
)
async def test_a_wrong_value_is_refused_by_name(hint, sent, field):
    _, result, received = await echo(hint, sent)
    assert text_of(result, error=True).startswith(f"Invalid arguments for tool: {field}: ")
    assert received == []


@both_eras
async def test_one_error_names_every_wrong_field_and_repeats_no_value(mode):
    def order(symbol: str, shares: int, price: float): ...

    _, result = await try_tool(order, {"shares": "hunter2", "price": True, "sybmol": "A"}, mode)
    text = text_of(result, error=True)
    assert all(f"{name}: " in text for name in ("symbol", "shares", "price", "sybmol"))
    assert "hunter2" not in text


async def test_field_gives_defaults_bounds_aliases_and_descriptions():
    def send(
        to: Annotated[str, "Who gets it"],
        from_: str = Field(alias="from"),
        tries: int = Field(3, ge=1, description="How often"),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        seen: list[str] = [],  # noqa: B006
    ):
        """Send it.

        Really.
        """
        seen.append(to)
        return [from_, tries, tags, seen]

    async with Client(server_with(send)) as client:
        [tool] = (await client.list_tools()).tools
        for _ in range(2):
            result = await client.call_tool("tool", {"to": "a", "from": "b"})
            assert json.loads(text_of(result)) == ["b", 3, [], ["a"]]
    fields = tool.input_schema["properties"]
    assert (tool.description, tool.input_schema["required"]) == (
        "Send it.\n\nReally.",
        ["to", "from"],
    )
    assert fields["to"] == {"type": "string", "description": "Who gets it"}
    assert fields["tries"] == dict(type="integer", default=3, minimum=1, description="How often")  # noqa: C408


async def test_any_parameter_name_works():
    def odd(schema, _x, model_config, self, function, title, type, properties, größe):
        return locals()

    names = odd.__code__.co_varnames
    tool, result = await try_tool(odd, {name: name for name in names})
    assert tuple(tool.input_schema["properties"]) == names
    assert result.structured_content == {name: name for name in names}


async def test_a_tool_with_no_parameters_ignores_an_invented_argument():
    assert text_of((await try_tool(lambda: "ok", {"random_string": "x"}))[1]) == "ok"


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


class Doubler:
    """Doubles."""

    keywords = ("n",)

    def method(self, n: int) -> int:
        """Doubles."""
        return 2 * n

    @classmethod
    async def of_class(cls, n: int) -> int:
        """Doubles."""
        return 2 * n

    async def __call__(self, n: int) -> int:
        return 2 * n


async def multiply(by: int, n: int, lock: Server | None = None) -> int:
    """Doubles."""
    return by * n


@pytest.mark.parametrize(
    "function",
    [
        Doubler().method,
        Doubler.of_class,
        Doubler(),
        functools.partial(Doubler()),
        functools.partial(multiply, 2, lock=None),
        functools.partial(multiply, by=2, lock=Server("not for the client")),
        logged(Doubler.of_class),
        logged(Doubler().method),
        functools.cache(Doubler().method),
    ],
)
async def test_methods_partials_and_wrappers_show_only_their_free_parameters(function):
    tool, result = await try_tool(function, {"n": 4})
    assert tool.input_schema["properties"] == {"n": {"type": "integer"}}
    assert (tool.description, result.structured_content) == ("Doubles.", {"result": 8})


@pytest.mark.parametrize(
    "hint", [Context, Context[dict], Context | None, "Context", TypeAliasType("Ctx", Context)]
)
async def test_the_context_is_given_and_never_listed(hint):
    def typed(request: hint = None):
        return request.method

    for function in (typed, lambda ctx: ctx.method):
        tool, result = await try_tool(function, {"request": "forged", "ctx": "forged"})
        assert (tool.input_schema["properties"], text_of(result)) == ({}, "tools/call")


async def test_a_malformed_call_is_a_protocol_error():
    async with Client(server_with(lambda: "ok")) as client:
        for params in ({"name": "other"}, {}, {"name": ["tool"]}, {"name": "tool", "arguments": 1}):
            assert (await refusal(client.request("tools/call", params))).code == -32602


async def test_a_plain_note_describes_a_parameter_wherever_it_stands():
    def find(
        first: Annotated[int, "One", Field(ge=0)],
        overruled: Annotated[int, "Not this", Field(description="Two")],
        optional: Annotated[str, "Three"] | None = None,
    ): ...

    tool, _ = await try_tool(find)
    fields = tool.input_schema["properties"].values()
    assert [field["description"] for field in fields] == ["One", "Two", "Three"]


@pytest.mark.parametrize("wrong", [None, "count", "share"])
async def test_a_boolean_is_refused_for_a_number_and_taken_for_a_flag_beside_it(wrong):
    def order(note: str, count: int, urgent: bool, share: float | None = None) -> str:
        return f"{count} {urgent}"

    arguments = {"note": "", "count": 2, "urgent": True} | ({wrong: True} if wrong else {})
    _, result = await try_tool(order, arguments)
    said = f"{wrong}: Input should be a number, not a boolean" if wrong else "2 True"
    assert text_of(result, error=bool(wrong)).endswith(said)
