"""WebSocket: one message in each text frame."""

from mcpwire._runtime.runtime import Runtime
from mcpwire._runtime.session import Connection
from mcpwire._session.outbox import Write
from mcpwire.transports._http import Frames, HttpRequest, Socket, Watch

GOING_AWAY, POLICY_VIOLATION = 1001, 1008


async def upgrade(runtime: Runtime, request: HttpRequest) -> Socket:
    async def converse(frames: Frames, write: Write) -> tuple[int, str] | None:
        connection = Connection(runtime, request)
        watch = Watch(request, connection.session.close, hangup=False)
        await connection.run(frames, write)
        if connection.pump.broken:
            return None
        if watch.expired:
            return POLICY_VIOLATION, "The token has expired"
        return GOING_AWAY, "The server is shutting down"

    return Socket(converse, "mcp")
