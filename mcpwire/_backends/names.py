"""Where a server's keys and channels are in Redis."""

from urllib.parse import quote

# Of session records and of the messages between processes.
FORMAT_VERSION = 1
# Seconds that one exchange with Redis may take.
TIMEOUT = 2.0


class Names:
    def __init__(self, server_name: str, database: int) -> None:
        self._keys = f"mcpwire:v{FORMAT_VERSION}:{quote(server_name, safe='')}"
        # Channels, unlike keys, are common to all of a Redis server's databases.
        self._channels = f"{self._keys}:db{database}"
        self.secret = f"{self._keys}:secret"
        self.everyone = f"{self._channels}:all"

    def session(self, session_id: str) -> str:
        return f"{self._keys}:session:{session_id}"

    def node(self, node: str) -> str:
        return f"{self._channels}:node:{node}"
