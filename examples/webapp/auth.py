"""The app's own login. It is plain FastAPI, and MCP uses it as it is."""

from hashlib import sha256
from typing import Annotated

from fastapi import APIRouter, Cookie, Depends, HTTPException, Request, Response
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from sqlalchemy import select

from db import Db, UserRow

routes = APIRouter()


def digest(key: str) -> str:
    return sha256(key.encode()).hexdigest()  # enough for long random keys, but not for passwords


async def given_key(
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    board_key: Annotated[str, Cookie()] = "",
) -> str:
    """Agents send a header. The page has a cookie, which keeps the key from its scripts."""
    return bearer.credentials if bearer else board_key


Key = Annotated[str, Depends(given_key)]


async def current_user(key: Key, db: Db) -> UserRow:
    user = await db.scalar(select(UserRow).where(UserRow.key_hash == digest(key)))
    if user is None:
        raise HTTPException(401, "Unknown key", headers={"WWW-Authenticate": "Bearer"})
    return user


User = Annotated[UserRow, Depends(current_user)]


async def own_tenant(tenant: str, user: User) -> None:
    """For a tenant that is named in a path or a URI, where the client can write any."""
    if tenant != user.tenant:
        raise HTTPException(404, "Not found")


@routes.post("/session", dependencies=[Depends(current_user)])
async def sign_in(key: Key, request: Request, response: Response) -> None:
    secure = request.url.scheme == "https"
    response.set_cookie("board_key", key, httponly=True, samesite="strict", secure=secure)


@routes.get("/session")
async def who_am_i(user: User) -> dict[str, str]:
    return {"tenant": user.tenant}


@routes.delete("/session")
async def sign_out(response: Response) -> None:
    response.delete_cookie("board_key")
