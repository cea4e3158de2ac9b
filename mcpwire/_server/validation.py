"""Runs pydantic on what a client sent, at a cost in proportion to its size however wrong it is."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import from_json

from mcpwire._protocol import framing
from mcpwire._protocol.codes import bad_params
from mcpwire._server.failfast import FailFast

Model = TypeVar("Model", bound=BaseModel)
Path: TypeAlias = Sequence[str | int]
Problem: TypeAlias = tuple[Path, str]

MAX_PROBLEMS = 50
# Up to this size, a value can have every fault found. pydantic builds all before it shows one.
SMALL_BYTES = 4096
MISSING = "Field required"
_FEW_ITEMS = 5


class Invalid(Exception):
    """Its text names each field that is wrong."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = first_problems(problems)
        super().__init__(join_problems(self.problems))


def first_problems(problems: Iterable[Problem]) -> list[Problem]:
    return [*itertools.islice(problems, MAX_PROBLEMS)]


def describe(error: ValidationError) -> str:
    return join_problems(problems_of(error))


def problems_of(error: ValidationError) -> list[Problem]:
    """Names each field. The values stay out, since they may be huge or secret."""
    if error.error_count() <= MAX_PROBLEMS:
        found = error.errors(include_url=False, include_input=False, include_context=False)
    else:
        # As text they take a tenth of the memory, and only its start need be read.
        text = error.json(include_url=False, include_input=False, include_context=False)
        found = from_json(text[: 1000 * MAX_PROBLEMS], allow_partial=True)
    whole: list[Problem] = [
        (tuple(each["loc"]), each["msg"]) for each in found[:MAX_PROBLEMS] if "msg" in each
    ]
    return whole or [((), f"{error.error_count()} values are wrong")]


def join_problems(problems: Iterable[Problem]) -> str:
    return "; ".join(
        f"{'.'.join(str(key)[:200] for key in path)[:200]}: {text[:300]}" if path else text[:300]
        for path, text in itertools.islice(problems, MAX_PROBLEMS)
    )


def steps_along(value: Any, path: Path) -> Iterable[tuple[int, Any, Any]]:
    """Each position in a problem's path, the container there and its key.

    pydantic's paths also name the members of unions, which are passed over.
    """
    for position, key in enumerate(path):
        in_list = type(value) is list and type(key) is int and key < len(value)
        if in_list or (type(value) is dict and key in value):
            yield position, value, key
            value = value[key]


class Validator:
    def __init__(self, adapter: TypeAdapter[Any]) -> None:
        self._adapter = adapter

    @functools.cached_property
    def _fail_fast(self) -> FailFast:
        return FailFast(self._adapter)

    @property
    def tells_members_apart(self) -> bool:
        """Whether a costly value is checked against only one member of each union."""
        return self._fail_fast.tells_members_apart

    def from_python(self, value: Any) -> Any:
        try:
            return self._fail_fast.validate_python(value)
        except ValidationError as error:
            raise Invalid(problems_of(error)) from None

    def from_json(self, data: bytes, value: Any, *, seems_incomplete: bool, is_costly: bool) -> Any:
        """`data` is the JSON of `value`.

        Only from JSON does a strict model take text for a date, or a list for a set.
        """
        try:
            if not is_costly:
                return self._adapter.validator.validate_json(data)
            if seems_incomplete:
                self._refuse_missing(from_json(data) if self._fail_fast.may_change_input else value)
            return self._fail_fast.validate_json(data)
        except ValidationError as error:
            problems = problems_of(error)
        if is_costly:
            problems += self._in_next_items(value, problems[0][0])
        raise Invalid(problems)

    def _refuse_missing(self, value: Any) -> None:
        """From JSON, the error for each missing field would get its own copy of the object."""
        try:
            self._fail_fast.validate_python(value, strict=False)
        except ValidationError as error:
            if any(text == MISSING for _, text in problems_of(error)):
                raise

    def _in_next_items(self, value: Any, path: Path) -> list[Problem]:
        """The faults of the few items that follow the first wrong one of a long list."""
        steps = []
        for position, container, key in steps_along(value, path):  # noqa: B007
            if type(container) is list and len(container) > 4 * _FEW_ITEMS:
                break
            steps.append((container, key))
        else:
            return []
        sample: Any = container[key + 1 : key + _FEW_ITEMS]
        for outer, name in reversed(steps):
            inner, sample = sample, outer.copy()
            sample[name] = inner
        try:
            # A recursive union can make even a small value costly.
            if (
                len(data := framing.encode(sample)) <= SMALL_BYTES
                and not self._fail_fast.has_recursive_union
            ):
                self._adapter.validator.validate_json(data)
        except ValidationError as error:
            return [
                ((*at[:position], key + 1 + at[position], *at[position + 1 :]), text)
                for at, text in problems_of(error)
                if at[:position] == path[:position] and [*map(type, at[position:][:1])] == [int]
            ]
        return []


@functools.lru_cache(maxsize=256)
def validator_of(model: Any) -> Validator:
    return Validator(TypeAdapter(model))


def read_model(model: type[Model], sent: Any, refusal: str = "Invalid") -> Model:
    """One of the protocol's values, as a client sent it."""
    try:
        value: Model = validator_of(model).from_python(sent)
    except Invalid as error:
        raise bad_params(f"{refusal} {model.__name__}: {error}") from None
    return value
