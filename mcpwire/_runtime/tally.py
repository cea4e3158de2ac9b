"""Counts of what has gone wrong in this process. They outlive a runtime."""

from collections import Counter

from mcpwire._protocol.codes import LIMIT_EXCEEDED
from mcpwire.errors import MCPError


class Tally:
    def __init__(self) -> None:
        self.refusals: Counter[str] = Counter()

    def answered_with(self, error: MCPError) -> None:
        """Counts an error that a client is sent, if it names a limit."""
        if error.code == LIMIT_EXCEEDED and isinstance(error.data, dict):
            self.refusals[str(error.data.get("limit"))] += 1
