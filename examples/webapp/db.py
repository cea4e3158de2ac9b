"""The tables, and a database session for each web request or MCP call."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory
from typing import Annotated

from fastapi import Depends
from sqlalchemy.ext.asyncio import AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column


class Base(DeclarativeBase):
    pass


class UserRow(Base):
    __tablename__ = "users"
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[str]
    key_hash: Mapped[str] = mapped_column(unique=True)
    scopes: Mapped[str]  # separated by spaces


class ServiceRow(Base):
    __tablename__ = "services"
    tenant: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    status: Mapped[str]
    message: Mapped[str]


class IncidentRow(Base):
    __tablename__ = "incidents"
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant: Mapped[str] = mapped_column(index=True)
    title: Mapped[str]
    resolved: Mapped[bool] = mapped_column(default=False)


sessions = async_sessionmaker()


@asynccontextmanager
async def connected() -> AsyncIterator[None]:
    # A throwaway file, since SQLite in memory would put every call in one transaction.
    with TemporaryDirectory() as folder:
        url = os.getenv("DATABASE_URL") or f"sqlite+aiosqlite:///{folder}/board.db"
        engine = create_async_engine(url)
        sessions.configure(bind=engine)
        try:
            async with engine.begin() as connection:
                await connection.run_sync(Base.metadata.create_all)
            yield
        finally:
            await engine.dispose()


async def open_db() -> AsyncIterator[AsyncSession]:
    async with sessions.begin() as db:
        yield db  # commits if the call succeeds, and rolls back if not


# With this scope a web route commits before it answers, as an MCP call always does.
Db = Annotated[AsyncSession, Depends(open_db, scope="function")]
