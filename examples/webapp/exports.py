"""An export that takes a while. With MCPWIRE_REDIS and DATABASE_URL, it survives a restart."""

import asyncio
import csv
import io
from typing import Annotated

from fastapi import Depends, HTTPException
from sqlalchemy import select

from db import Db, IncidentRow, UserRow
from mcpwire import Context, Router

# Stands for slow work on each row, such as a call to another service.
SECONDS_A_ROW = 0.5

router = Router()


async def known_user(ctx: Context, db: Db) -> UserRow:
    """A task's request has no key for `auth.User` to read. It has the caller that the key named."""
    token = ctx.access_token
    user = await db.get(UserRow, int(token.subject)) if token and token.subject else None
    if user is None:
        raise HTTPException(401, "Unknown user")
    return user


def as_text(title: str) -> str:
    """A spreadsheet would take these for the start of a formula."""
    return f"'{title}" if title.startswith(("=", "+", "-", "@", "\t", "\r")) else title


# It only reads, so it may safely start again.
@router.tool(task=True, retries=2, scopes=["incidents"])
async def export_incidents(
    user: Annotated[UserRow, Depends(known_user)], db: Db, ctx: Context
) -> str:
    """All of your incidents, as CSV."""
    query = select(IncidentRow).filter_by(tenant=user.tenant).order_by(IncidentRow.id)
    rows = (await db.scalars(query)).all()
    table = csv.writer(text := io.StringIO())
    table.writerow(["id", "title", "resolved"])
    for done, row in enumerate(rows, 1):
        await asyncio.sleep(SECONDS_A_ROW)
        table.writerow([row.id, as_text(row.title), row.resolved])
        await ctx.report_progress(done, len(rows), f"Exported incident {row.id}")
    return text.getvalue()
