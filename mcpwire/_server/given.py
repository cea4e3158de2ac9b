"""What one call gives its dependencies, whichever of the two solvers runs them."""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from mcpwire._protocol.codes import bad_params
from mcpwire._server.connection import Body
from mcpwire._server.needs import Variable
from mcpwire._server.request import Request
from mcpwire._server.schemas import describe

# Every variable of a template. An optional one that the URI leaves out is None.
Variables: TypeAlias = Mapping[str, str | None]
Overrides: TypeAlias = Mapping[Any, Callable[..., Any]]

NONE: Variables = MappingProxyType({})


class Given(NamedTuple):
    request: Request
    overrides: Overrides
    variables: Variables
    body: Body | None

    def variable(self, need: Variable) -> Any:
        name, default = need.parameter.name, need.parameter.default
        text, in_path = (
            self.variables[name],
            (self.request.source.scope or {}).get("path_params", {}),
        )
        # The app's own dependency may mean the endpoint's path, which is all that a guard has seen.
        if name in in_path and str(in_path[name]) != text:
            raise bad_params(f"The URI and the endpoint's path differ in their {name}")
        has_default = default is not need.parameter.empty and not isinstance(default, FieldInfo)
        try:
            return default if text is None and has_default else _adapter(need).validate_python(text)
        except ValidationError as error:
            raise bad_params(f"Invalid {name} in the URI: {describe(error)}") from None


@functools.lru_cache(maxsize=1024)
def _adapter(need: Variable) -> TypeAdapter[Any]:
    hint = need.parameter.annotation
    return TypeAdapter(Any if hint is need.parameter.empty else hint)
