import pytest

from tests.browser.support import chromium
from tests.support import PATIENCE


@pytest.fixture(scope="package")
async def browser(anyio_backend):
    async with chromium() as browser:
        yield browser


@pytest.fixture
async def page(browser):
    """A test fails if its page throws anything, or leaves a rejection unhandled."""
    async with await browser.new_context(viewport={"width": 1200, "height": 800}) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, thrown = await context.new_page(), []
        page.on("pageerror", lambda error: thrown.append(error))
        yield page
    assert thrown == []
