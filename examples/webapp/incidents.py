"""Incidents, which everyone in a tenant may read and only some may open and resolve."""

from typing import Annotated

from fastapi import Depends, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import select

from auth import User, own_tenant
from db import Db, IncidentRow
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


def announce(row: IncidentRow) -> None:
    # Not notify_list_changed, which every tenant would hear.
    router.notify_updated(f"status://{row.tenant}/incidents")
    router.notify_updated(uri(row))


@router.resource("status://{tenant}/incidents", dependencies=[Depends(own_tenant)])
async def unresolved_incidents(tenant: str, db: Db) -> list[Incident]:
    """The incidents that are still open."""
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


@router.resource(
    "status://{tenant}/incidents/{id}", list=list_incidents, dependencies=[Depends(own_tenant)]
)
async def incident(tenant: str, id: Id, db: Db) -> Incident:
    """One incident, open or resolved."""
    return Incident.model_validate(await find(id, tenant, db))


@router.tool(scopes=["incidents"])
async def open_incident(
    title: Annotated[str, Field(min_length=1, max_length=200)], user: User, db: Db
) -> Incident:
    """Show an incident at the top of your board."""
    db.add(row := IncidentRow(tenant=user.tenant, title=title))
    await db.flush()  # gives it an id
    announce(row)
    return Incident.model_validate(row)


@router.tool(scopes=["incidents"])
async def resolve_incident(id: Id, user: User, db: Db) -> None:
    """Take an incident off your board."""
    row = await find(id, user.tenant, db)
    row.resolved = True
    announce(row)
