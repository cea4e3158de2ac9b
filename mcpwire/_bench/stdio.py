"""The generator's stdio transport."""

import asyncio
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, cast

from mcpwire._bench.link import BenchError, Lines, Link

EXIT_SECONDS = 2


class StdioLink(Link, asyncio.SubprocessProtocol):
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        stderr: IO[bytes] | None = None,
        cwd: Path | None = None,
    ) -> None:
        self._command, self._env, self._stderr, self._cwd = command, env, stderr, cwd
        self._lines = Lines()
        self._exited = asyncio.Event()
        self._process: asyncio.SubprocessTransport | None = None
        self.pid = 0

    async def open(self) -> None:
        try:
            self._process, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self, *self._command, env=self._env, stderr=self._stderr, cwd=self._cwd
            )
        except OSError as error:
            raise BenchError(f"Cannot start {self._command[0]}: {error}") from None
        self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(0))
        self.pid = self._process.get_pid()

    def send(self, body: bytes, headers: bytes) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(body + b"\n")

    async def close(self) -> None:
        self._stdin.close()
        try:
            await asyncio.wait_for(self._exited.wait(), EXIT_SECONDS)
        except TimeoutError:
            self.abort()
            await self._exited.wait()
        self.abort()

    def abort(self) -> None:
        if self._process:
            self._process.close()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        for line in self._lines.feed(data):
            self.listener.receive(line)

    def process_exited(self) -> None:
        self._exited.set()
        self.listener.fail("The server's process ended.")
