"""Several servers as one, whose tools have their server's name in front."""

import asyncio
import os
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self, TypeVar

import anyio

from mcpwire import types
from mcpwire._client.callbacks import Callback
from mcpwire._client.client import Client, tools_of, within
from mcpwire._client.config import Config, project_configs
from mcpwire._client.credentials import Shared
from mcpwire._client.document import ConfigError
from mcpwire._log import logger
from mcpwire._protocol.codes import bad_params, quoted
from mcpwire._protocol.framing import Object
from mcpwire.errors import ConnectionClosedError

T = TypeVar("T")

# How long a list waits for a server that has failed before, and retries one that refuses it.
_BRIEF_SECONDS = 1.0


def _prefix_of(name: str) -> str:
    """Models take only these characters in a tool's name."""
    return re.sub(r"[^A-Za-z0-9_-]", "-", name) + "_"


class _Member:
    def __init__(self, name: str, client: Client) -> None:
        self.name, self.client = name, client
        self.prefix = _prefix_of(name)
        self.is_open = False
        self.opening = Shared[None](ends_unheard=False)
        self.listing = Shared[list[types.Tool]](ends_unheard=False)

    async def open(self) -> None:
        if not self.is_open:
            await self.opening.run(self.enter)

    async def enter(self) -> None:
        await self.client.__aenter__()
        self.is_open = True

    async def tools(self) -> list[types.Tool]:
        await self.open()
        return await tools_of(self.client, _BRIEF_SECONDS)

    async def aclose(self) -> None:
        for task in filter(None, (self.listing.running, self.opening.running)):
            task.cancel()
            await asyncio.wait([task])
        if self.is_open:
            self.is_open = False
            await self.client.__aexit__()


class ClientGroup:
    """Opens and closes its clients. A server that fails is left out until it is back."""

    def __init__(self, clients: Mapping[str, Client], *, timeout: float = 10) -> None:
        """`timeout` is the most seconds that one server can hold up the opening, or a list."""
        self.clients: Mapping[str, Client] = MappingProxyType(dict(clients))
        # Why each server was left out of the last opening or list.
        self.errors: dict[str, Exception] = {}
        self._members = [_Member(name, client) for name, client in clients.items()]
        self._timeout = timeout
        self._routes: dict[str, _Member] = {}
        self._is_open = False
        by_prefix: dict[str, str] = {}
        for member in self._members:
            if (other := by_prefix.setdefault(member.prefix, member.name)) != member.name:
                raise ValueError(
                    f"{other!r} and {member.name!r} both give the prefix {member.prefix}"
                )

    @classmethod
    def from_config(
        cls, path: str | os.PathLike[str] | None = None, *, timeout: float = 10, **options: Any
    ) -> Self:
        """Every server in a host's config that is not disabled. `options` go to each `Client`."""
        if isinstance(options.get("auth"), str) or callable(options.get("auth")):
            raise ValueError("A token is for one server; give the group an OAuth provider")
        clients: dict[str, Client] = {}
        errors: dict[str, Exception] = {}
        for config in project_configs() if path is None else [Config(path)]:
            for name in filter(config.is_enabled, config.entries):
                try:
                    if name not in clients and name not in errors:
                        clients[name] = Client.from_config(name, config.path, **options)
                except ConfigError as error:
                    logger.warning("Left out the server %s: %s", name, error)
                    errors[name] = error
        group = cls(clients, timeout=timeout)
        group.errors |= errors
        return group

    async def __aenter__(self) -> Self:
        if self._is_open:
            raise RuntimeError("The group is already open")
        self._is_open = True
        try:
            await self._gather({each: each.opening.start(each.enter) for each in self._members})
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_open = False
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(member.aclose() for member in self._members))

    def _check_open(self) -> None:
        if not self._is_open:
            raise ConnectionClosedError("The group is not open; use it in `async with`")

    async def _gather(self, tasks: "dict[_Member, asyncio.Task[T]]") -> dict[_Member, T]:
        """The results of those that answer in time. The others go on, for the next time."""

        async def result_of(member: _Member) -> T:
            seconds = (
                min(self._timeout, _BRIEF_SECONDS) if member.name in self.errors else self._timeout
            )
            if not (await asyncio.wait([tasks[member]], timeout=seconds))[0]:
                raise TimeoutError(f"{member.name} did not answer within {seconds:g} s")
            return tasks[member].result()

        results = {}
        outcomes = await asyncio.gather(*map(result_of, tasks), return_exceptions=True)
        for member, outcome in zip(tasks, outcomes, strict=True):
            if not isinstance(outcome, BaseException):
                results[member] = outcome
                self.errors.pop(member.name, None)
            elif isinstance(outcome, Exception):
                if member.name not in self.errors:
                    logger.warning("Left out the server %s: %s", member.name, outcome)
                self.errors[member.name] = outcome
        return results

    async def list_tools(self) -> types.ListToolsResult:
        self._check_open()
        listed = await self._gather(
            {each: each.listing.start(each.tools) for each in self._members}
        )
        # A name keeps its server while that is down, or a call to it would go to another.
        routes = {name: each for name, each in self._routes.items() if each not in listed}
        tools = []
        for member, own in listed.items():
            for tool in own:
                name = member.prefix + tool.name
                if (first := routes.setdefault(name, member)) is member:
                    tools.append(tool.model_copy(update={"name": name}))
                else:
                    logger.warning("Left out %s of %s: %s has it", name, member.name, first.name)
        self._routes = routes
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        self,
        name: str,
        arguments: Object | None = None,
        read_timeout_seconds: float | None = None,
        progress_callback: Callback | None = None,
        *,
        meta: Object | None = None,
    ) -> types.CallToolResult:
        self._check_open()
        fitting = [each for each in self._members if name.startswith(each.prefix)]
        if len(fitting) > 1 and name not in self._routes:
            await self.list_tools()
        if (
            member := self._routes.get(name) or (fitting[0] if len(fitting) == 1 else None)
        ) is None:
            raise self._no_such_tool(name)
        async with within(read_timeout_seconds, f"the opening of {member.name}"):
            await member.open()
        tool = name.removeprefix(member.prefix)
        return await member.client.call_tool(
            tool, arguments, read_timeout_seconds, progress_callback, meta=meta
        )

    def _no_such_tool(self, name: str) -> Exception:
        for server, error in self.errors.items():
            if server not in self.clients and name.startswith(_prefix_of(server)):
                return error
        prefixes = ", ".join(each.prefix for each in self._members)
        unknown = bad_params(f"No server has the tool {quoted(name)}. The prefixes are {prefixes}")
        unknown.may_have_run = False
        return unknown
