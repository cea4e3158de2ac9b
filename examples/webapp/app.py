"""A status board: a FastAPI app whose webhook, web page and MCP clients share one live resource.

pip install fastapi
python examples/webapp/app.py    # then open http://127.0.0.1:8000
"""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastapi.responses import FileResponse
from pydantic import BaseModel, Field

from mcpwire import Server

BOARD = "status://services"
MAX_SERVICES = 100

app = FastAPI(title="Status board")
server = Server("status-board", version="1.0")


class Report(BaseModel):
    service: str = Field(min_length=1, max_length=80)
    status: Literal["up", "degraded", "down"]
    message: str = Field(default="", max_length=500)


class Service(Report):
    updated: datetime


# The service heard from longest ago comes first.
services: dict[str, Service] = {}


@server.resource(BOARD)
async def board() -> list[Service]:
    """The latest report on each service."""
    return sorted(services.values(), key=lambda each: each.service)


# One function is both a web route and a tool. Before exposing it, check the sender's signature.
@app.post("/webhook")
@server.tool
async def report_status(report: Report) -> Service:
    """Put a service's status on the board."""
    services.pop(report.service, None)
    services[report.service] = service = Service(**report.model_dump(), updated=datetime.now(UTC))
    if len(services) > MAX_SERVICES:
        del services[next(iter(services))]
    server.notify_updated(BOARD)
    return service


@app.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


server.mount(app, "/mcp")

if __name__ == "__main__":
    uvicorn.run(app, port=int(os.getenv("PORT", "8000")))
