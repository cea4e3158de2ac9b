"""The same small server, written once for each framework.

Each runs as `python -m benchmarks.servers.NAME TRANSPORT PORT VARIANT`. This module holds what
they share, and imports little because stdio start-up is timed.
"""

import os
from typing import Any

# How many tools to list: echo, echo_sync, steps and publish, and then fillers.
TOOLS = int(os.environ.get("BENCH_TOOLS", "10"))
# Peers drop progress when they reply in JSON, so that one workload turns their streaming on.
JSON_REPLIES = not os.environ.get("BENCH_STREAM")
# Whether there is one more tool, with a nested model. Building it would add to the start-up.
MODELS = bool(os.environ.get("BENCH_MODELS"))
MOUNTED = bool(os.environ.get("BENCH_MOUNTED"))
# With this, every request needs a JWT.
JWKS_URL = os.environ.get("BENCH_JWKS_URL", "")
ISSUER, AUDIENCE = "https://issuer.invalid", "https://bench.invalid/mcp"
STEPS = 3
DOCUMENT_URI = "bench://document"
DOCUMENT = "0123456789abcdef" * 64


def filler_names(taken: int = 4) -> list[str]:
    return [f"filler_{index}" for index in range(TOOLS - taken)]


async def echo(text: str) -> str:
    """Return the text."""
    return text


def echo_sync(text: str) -> str:
    """Return the text."""
    return text


async def filler(query: str, limit: int = 10) -> str:
    """Take up a place in the list."""
    return query[:limit]


async def document() -> str:
    return DOCUMENT


def web_app(lifespan: Any = None) -> Any:
    """The app that a server is mounted in."""
    from starlette.applications import Starlette
    from starlette.responses import PlainTextResponse
    from starlette.routing import Route

    return Starlette(routes=[Route("/document", PlainTextResponse(DOCUMENT))], lifespan=lifespan)


def serve(app: Any, port: str) -> None:
    import uvicorn

    uvicorn.run(
        app,
        host="127.0.0.1",
        port=int(port),
        loop="uvloop",
        http="httptools",
        ws="websockets-sansio",
        ws_per_message_deflate=False,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        log_level="warning",
        timeout_graceful_shutdown=1,
    )
