"""The smallest useful server: two tools, a resource and a prompt.

mcpwire run examples/hello.py
"""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from mcpwire import Server, ToolError

server = Server("hello", version="1.0")


@server.tool
async def greet(name: str) -> str:
    """Greet someone by name."""
    return f"Hello, {name}!"


@server.tool
def current_time(timezone: str = "UTC") -> str:
    """The date and time now, in an IANA time zone such as Europe/Paris."""
    try:
        zone = UTC if timezone == "UTC" else ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ToolError(f"There is no time zone {timezone!r}. Try Europe/Paris.") from None
    return datetime.now(zone).isoformat(timespec="seconds")


@server.resource("config://app")
def config() -> dict[str, str]:
    """The application's settings."""
    return {"name": "hello", "language": "en", "timezone": "UTC"}


@server.prompt
def code_review(file: str) -> str:
    """Ask for a review of one file."""
    return f"Review {file}. List bugs first, then unclear code, and suggest a fix for each."


if __name__ == "__main__":
    server.run()
