"""Incidents, which everyone in a tenant may read and only some may open and resolve."""

from typing import Annotated

from auth import User, check_tenant
from db import Db, IncidentRow
from fastapi import BackgroundTasks, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import select

from mcpwire import Router
from mcpwire.types import ListResourcesResult, Resource

PAGE_SIZE = 100

router = Router()
Id = Annotated[int, Field(ge=0, lt=2**31)]  # what the column can hold


class Incident(BaseModel, from_attributes=True):
    id: int
    title: str
    resolved: bool


def uri(row: IncidentRow) -> str:
    return f"status://{row.tenant}/incidents/{row.id}"


async def find(id: int, tenant: str, db: Db) -> IncidentRow:
    row = await db.scalar(select(IncidentRow).filter_by(id=id, tenant=tenant))
    if row is None:
        raise HTTPException(404, f"No incident {id}")
    return row


def announce(row: IncidentRow, tasks: BackgroundTasks) -> None:
    # Not notify_list_changed, which every tenant would hear.
    tasks.add_task(router.notify_updated, f"status://{row.tenant}/incidents")
    tasks.add_task(router.notify_updated, uri(row))


@router.resource("status://{tenant}/incidents")
async def unresolved_incidents(tenant: str, user: User, db: Db) -> list[Incident]:
    """The incidents that are still open."""
    check_tenant(tenant, user)
    query = select(IncidentRow).filter_by(tenant=tenant, resolved=False).order_by(IncidentRow.id)
    return [Incident.model_validate(row) for row in await db.scalars(query)]


async def list_incidents(user: User, db: Db, cursor: Id = 0) -> ListResourcesResult:
    # The login says whose rows these are. The cursor only says where to go on.
    query = select(IncidentRow).where(IncidentRow.tenant == user.tenant, IncidentRow.id > cursor)
    rows = (await db.scalars(query.order_by(IncidentRow.id).limit(PAGE_SIZE))).all()
    return ListResourcesResult(
        resources=[Resource(uri=uri(row), name=row.title) for row in rows],
        next_cursor=str(rows[-1].id) if len(rows) == PAGE_SIZE else None,
    )


@router.resource("status://{tenant}/incidents/{id}", list=list_incidents)
async def incident(tenant: str, id: Id, user: User, db: Db) -> Incident:
    """One incident, open or resolved."""
    check_tenant(tenant, user)
    return Incident.model_validate(await find(id, tenant, db))


@router.tool(scopes=["incidents"])
async def open_incident(
    title: Annotated[str, Field(min_length=1, max_length=200)],
    user: User,
    db: Db,
    tasks: BackgroundTasks,
) -> Incident:
    """Show an incident at the top of your board."""
    db.add(row := IncidentRow(tenant=user.tenant, title=title))
    await db.flush()  # gives it an id
    announce(row, tasks)
    return Incident.model_validate(row)


@router.tool(scopes=["incidents"])
async def resolve_incident(id: Id, user: User, db: Db, tasks: BackgroundTasks) -> None:
    """Take an incident off your board."""
    row = await find(id, user.tenant, db)
    row.resolved = True
    announce(row, tasks)
