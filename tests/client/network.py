"""What stands between a client and its servers on loopback, and can be made to fail."""

import asyncio
import contextlib
import random


class Proxy:
    """Carries each TCP connection to one of `ports` that listens."""

    def __init__(self, ports, seed=0):
        self.ports, self.jitter = ports, 0
        # Set to lose the next bytes that pass, as if they were still on their way.
        self.swallows_next = False
        self._random = random.Random(seed)
        self._open, self._silenced, self._tasks = set(), set(), set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._connected, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.cut()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def cut(self, share=1):
        for ends in list(self._open):
            if self._random.random() < share:
                for end in ends:
                    end.transport.abort()

    def silence(self):
        """The connections that are open now stay so, and carry nothing more."""
        self._silenced |= self._open

    async def _connected(self, reader, near):
        self._tasks.add(asyncio.current_task())
        with contextlib.closing(near):
            for port in self._random.sample(self.ports, len(self.ports)):
                with contextlib.suppress(OSError):
                    far_reader, far = await asyncio.open_connection("127.0.0.1", port)
                    break
            else:
                return
            self._open.add(ends := (near, far))
            await asyncio.gather(
                self._carry(reader, far, ends), self._carry(far_reader, near, ends)
            )
            self._open.discard(ends)
            far.close()

    async def _carry(self, reader, writer, ends):
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if self.jitter:
                    await asyncio.sleep(self._random.random() * self.jitter)
                if self.swallows_next:
                    self.swallows_next = False
                elif ends not in self._silenced:
                    writer.write(data)
                    await writer.drain()
        if ends not in self._silenced:
            writer.close()
