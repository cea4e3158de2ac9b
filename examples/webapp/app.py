"""A status board for many tenants: one login guards its webhook, its live page and its MCP tools.

pip install fastapi "sqlalchemy[asyncio]" aiosqlite
python examples/webapp/app.py    # open http://127.0.0.1:8000 and sign in with demo-acme-admin

Agents connect to /mcp with the key as a bearer token. The data lasts until the app stops, unless
DATABASE_URL names a database, such as sqlite+aiosqlite:///board.db. With that and MCPWIRE_REDIS,
an export that is running when the app stops is finished when it is back.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import uvicorn
from fastapi import Depends, FastAPI
from fastapi.responses import FileResponse
from sqlalchemy import select

import auth
import exports
import incidents
import services
from db import UserRow, connected, sessions
from mcpwire import Server
from mcpwire.auth import AccessToken

# DEMO KEYS, put in any database that has no users. They are public: remove them before you deploy.
DEMO_USERS = [
    ("demo-acme-admin", "acme", "incidents"),
    ("demo-acme-member", "acme", ""),
    ("demo-globex-admin", "globex", "incidents"),
]


@asynccontextmanager
async def lifespan(server: Server) -> AsyncIterator[None]:
    async with connected():
        async with sessions.begin() as db:
            if await db.scalar(select(UserRow).limit(1)) is None:
                for key, tenant, scopes in DEMO_USERS:
                    db.add(UserRow(key_hash=auth.digest(key), tenant=tenant, scopes=scopes))
        yield


# The server has the lifespan, so it also runs without the app. Mounting joins it to the app's.
server = Server("status-board", version="1.0", lifespan=lifespan)
server.include(services.router)
server.include(incidents.router)
server.include(exports.router)


@server.resource("status://me")
async def me(user: auth.User) -> dict[str, str]:
    """Your tenant, which the other URIs start with."""
    return {"tenant": user.tenant}


async def caller(user: auth.User) -> AccessToken:
    """Tells mcpwire who owns a session, and which scopes they have."""
    return AccessToken(subject=str(user.id), scopes=user.scopes.split())


app = FastAPI(title="Status board")
app.include_router(auth.routes)
app.include_router(services.routes)
server.mount(app, "/mcp", dependencies=[Depends(caller)])


@app.get("/", include_in_schema=False)
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


if __name__ == "__main__":
    uvicorn.run(app, port=int(os.getenv("PORT", "8000")))
