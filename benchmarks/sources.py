"""Lets one generator hold more connections to a port than one address has ports to call from."""

import asyncio
import itertools
import sys
from urllib.parse import urlsplit

from mcpwire._bench.link import Address, BenchError

PORTS_AN_ADDRESS = 10_000
SPARE_FILES = 500  # for the pipes, logs and other sockets of either process
_hosts = itertools.cycle(f"127.0.0.{last}" for last in range(1, 9))


class SpreadAddress(Address):
    """Each connection comes from the next of several loopback addresses."""

    async def connect(self, protocol: asyncio.Protocol) -> None:
        url, source = urlsplit(self.url), next(_hosts)
        try:
            await asyncio.get_running_loop().create_connection(
                lambda: protocol, url.hostname or "", url.port or 80, local_addr=(source, 0)
            )
        except OSError as error:
            raise BenchError(f"Cannot connect from {source} to {url.netloc}: {error}") from None


def lacking(connections: int) -> str:
    """What this machine lacks for so many connections in one process, if anything."""
    if connections > PORTS_AN_ADDRESS and sys.platform != "linux":
        return "several loopback addresses, as Linux has"
    if connections and sys.platform != "win32":
        import resource

        _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit != resource.RLIM_INFINITY and limit < (needed := connections + SPARE_FILES):
            return f"{needed:,} open files, where `ulimit -Hn` is {limit:,}"
    return ""
