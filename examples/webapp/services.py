"""The status of each service, reported by a webhook or by an agent."""

from typing import Literal

from fastapi import APIRouter, BackgroundTasks, Depends, HTTPException
from pydantic import BaseModel, Field
from sqlalchemy import func, select, update

from auth import User, own_tenant
from db import Db, ServiceRow
from mcpwire import Router

MAX_SERVICES = 100

router = Router()
routes = APIRouter()


class Service(BaseModel, from_attributes=True):
    name: str = Field(min_length=1, max_length=80)
    status: Literal["up", "degraded", "down"]
    message: str = Field(default="", max_length=500)


# A notice reaches everyone who follows its URI, so each tenant has URIs of its own.
@router.resource("status://{tenant}/services", dependencies=[Depends(own_tenant)])
async def services(tenant: str, db: Db) -> list[Service]:
    """The latest report on each service."""
    rows = await db.scalars(select(ServiceRow).filter_by(tenant=tenant).order_by(ServiceRow.name))
    return [Service.model_validate(row) for row in rows]


# One function is both a web route and a tool. A tool's `scopes` would not guard the route.
@routes.post("/webhook")
@router.tool
async def report_status(service: Service, user: User, db: Db, tasks: BackgroundTasks) -> Service:
    """Put a service's status on your board."""
    # Writing first takes SQLite's lock, so two reports of a new service cannot both add it.
    change = update(ServiceRow).filter_by(tenant=user.tenant, name=service.name)
    if not await db.scalar(change.values(service.model_dump()).returning(ServiceRow.name)):
        db.add(ServiceRow(tenant=user.tenant, **service.model_dump()))
    count = await db.execute(select(func.count()).where(ServiceRow.tenant == user.tenant))
    if count.scalar_one() > MAX_SERVICES:
        raise HTTPException(409, "The board is full")  # which rolls the new row back
    # As a task, so that the web route too announces it only after the commit.
    tasks.add_task(router.notify_updated, f"status://{user.tenant}/services")
    return service
