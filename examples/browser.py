"""Open, click, type and read, in a headless Chromium.

The browser is lifespan state, shared by every call. Each page has a handle that the model passes
back, so nothing depends on a session, which 2026-07-28 clients do not have.

pip install playwright    # and `playwright install chromium`, unless one is on PATH
mcpwire run examples/browser.py
"""

import contextlib
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Annotated

from playwright.async_api import Browser, Error, Page, async_playwright
from pydantic import BaseModel, Field, HttpUrl

from mcpwire import Context, Server, ToolError

MAX_PAGES, MAX_CHARACTERS, TIMEOUT_MS = 16, 50_000, 10_000

Handle = Annotated[str, Field(description="From open_page")]
Selector = Annotated[str, Field(description='CSS, text=Sign in, or role=button[name="Save"]')]


@dataclass
class State:
    browser: Browser
    # The page used longest ago comes first.
    pages: dict[str, Page] = field(default_factory=dict)


class View(BaseModel):
    handle: str
    url: str
    title: str


@contextlib.asynccontextmanager
async def lifespan(server: Server) -> AsyncIterator[State]:
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        yield State(browser)


server = Server("browser", version="1.0", lifespan=lifespan)


@contextlib.contextmanager
def using(handle: str, ctx: Context[State]) -> Iterator[Page]:
    pages = ctx.lifespan_context.pages
    if handle not in pages:
        raise ToolError("That page is not open. Call open_page for a new handle.")
    pages[handle] = page = pages.pop(handle)
    try:
        yield page
    except Error as error:
        raise ToolError(error.message) from None


async def view(handle: str, page: Page) -> View:
    await page.wait_for_load_state()
    return View(handle=handle, url=page.url, title=await page.title())


@server.tool
async def open_page(url: HttpUrl, ctx: Context[State]) -> View:
    """Open a web page, with cookies of its own, and return the handle that the other tools take."""
    state = ctx.lifespan_context
    # Whoever holds a handle controls the page, so it must not be guessable.
    handle = secrets.token_urlsafe(16)
    state.pages[handle] = await state.browser.new_page()
    try:
        with using(handle, ctx) as page:
            page.set_default_timeout(TIMEOUT_MS)
            await page.goto(str(url))
            opened = await view(handle, page)
    except BaseException:
        await close_page(handle, ctx)
        raise
    # Clients leave without closing their pages.
    while len(state.pages) > MAX_PAGES:
        await close_page(next(iter(state.pages)), ctx)
    return opened


@server.tool
async def click(handle: Handle, selector: Selector, ctx: Context[State]) -> View:
    """Click an element."""
    with using(handle, ctx) as page:
        await page.locator(selector).click()
        return await view(handle, page)


@server.tool
async def type_text(handle: Handle, selector: Selector, text: str, ctx: Context[State]) -> View:
    """Replace the text in a field."""
    with using(handle, ctx) as page:
        await page.locator(selector).fill(text)
        return await view(handle, page)


@server.tool(annotations={"readOnlyHint": True})
async def read_page(handle: Handle, ctx: Context[State], selector: Selector = "body") -> str:
    """Read the page, or one element, as an outline of its text, links and controls."""
    with using(handle, ctx) as page:
        return (await page.locator(selector).aria_snapshot())[:MAX_CHARACTERS]


@server.tool
async def close_page(handle: Handle, ctx: Context[State]) -> None:
    """Close a page."""
    if page := ctx.lifespan_context.pages.pop(handle, None):
        await page.close()


if __name__ == "__main__":
    server.run()
