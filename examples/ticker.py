"""A live push server: simulated share prices that move twice a second.

mcpwire serve examples/ticker.py
mcpwire watch http://127.0.0.1:8000/mcp quote://ACME
mcpwire events http://127.0.0.1:8000/mcp trade.executed symbol=ACME
"""

import asyncio
import math
import time
import zlib
from collections import Counter
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Annotated

from pydantic import BaseModel, Field

from mcpwire import Context, Server, ToolError

Symbol = Annotated[str, Field(max_length=16, description="Any ticker symbol, such as ACME")]
TICK_SECONDS = 0.5

server = Server("ticker", version="1.0", instructions="The prices and the trades are simulated.")
holdings: Counter[str] = Counter()


class Quote(BaseModel):
    symbol: str
    price: float
    time: datetime


@server.event("trade.executed", filters=["symbol"])
class Trade(BaseModel):
    """Shares were bought."""

    symbol: str
    shares: int
    price: float


class Confirm(BaseModel):
    ok: bool = Field(title="Place the order")


@server.tool(name="get_quote", annotations={"readOnlyHint": True})
@server.resource("quote://{symbol}")
async def quote(symbol: Symbol) -> Quote:
    """The current price of a share."""
    # A function of the clock, so that every worker process gives the same price.
    tick, opening = time.time() // TICK_SECONDS, 20 + zlib.crc32(symbol.encode()) % 200
    swing = sum(math.sin(tick / period + opening) * period for period in (1, 7, 31)) / 500
    when = datetime.fromtimestamp(tick * TICK_SECONDS, UTC)
    return Quote(symbol=symbol, price=round(opening * (1 + swing), 2), time=when)


@server.watch("quote://{symbol}")
async def quote_changes(symbol: Symbol) -> AsyncIterator[None]:
    """Runs only while this symbol has a subscriber. A real server would read its feed here."""
    while True:
        # Just past the tick: a timer that fired a moment early would announce it twice.
        await asyncio.sleep(TICK_SECONDS - time.time() % TICK_SECONDS + 0.005)
        yield


@server.resource("portfolio://holdings")
async def portfolio() -> dict[str, int]:
    """The shares bought so far, by symbol."""
    return holdings


@server.tool
async def buy(symbol: Symbol, shares: Annotated[int, Field(gt=0)], ctx: Context) -> str:
    """Buy shares at the current price, once the user confirms."""
    # Ask first, then act: the code above a question may run more than once.
    answer = await ctx.elicit(f"Buy {shares} {symbol}?", Confirm)
    if answer.action != "accept" or not answer.data.ok:
        raise ToolError("Not confirmed.")
    price = (await quote(symbol)).price
    holdings[symbol] += shares
    server.notify_updated("portfolio://holdings")
    await server.emit(Trade(symbol=symbol, shares=shares, price=price))
    return f"Bought {shares} {symbol} at {price:.2f}."


if __name__ == "__main__":
    server.run()
