from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, NotRequired, TypedDict

import pytest
from pydantic import BaseModel, Field

from mcpwire import Context
from tests.features.common import text_of, try_tool

pytestmark = pytest.mark.anyio


@dataclass
class Order:
    lines: list[Line]


class Line(TypedDict):
    count: Annotated[int, Field(gt=0)]
    note: NotRequired[str]


async def test_postponed_hints_are_read_through_dataclasses_and_typed_dicts():
    def first(order: Order, ctx: Context) -> Line:
        return order.lines[0]

    tool, result = await try_tool(first, {"order": {"lines": [{"count": 2}]}})
    assert (tool.output_schema["required"], result.structured_content) == (["count"], {"count": 2})
    _, result = await try_tool(first, {"order": {"lines": [{"count": 0}]}})
    assert "order.lines.0.count" in text_of(result, error=True)


async def test_a_postponed_hint_may_name_a_local_class():
    class Local(BaseModel):
        n: int

    def double(value: Local) -> Local:
        return Local(n=2 * value.n)

    assert (await try_tool(double, {"value": {"n": 2}}))[1].structured_content == {"n": 4}
