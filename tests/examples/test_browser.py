import pytest
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from tests.examples.launch import by_cli, by_python, data, failure, text
from tests.support import need, serving

pytestmark = pytest.mark.anyio


async def form(request):
    name = request.query_params.get("name", "nobody")
    return HTMLResponse(
        f"<title>For {name}</title><h1>Hello, {name}</h1>"
        "<form><input name=name aria-label=Name><button>Greet</button></form>"
    )


@pytest.mark.parametrize(("start", "mode"), [(by_cli, "auto"), (by_python, "2025-11-25")])
async def test_each_handle_drives_a_page_of_its_own(start, mode):
    need("chromium")
    async with (
        serving(Starlette(routes=[Route("/", form)])) as address,
        start("browser.py", mode=mode) as client,
    ):
        first = (await data(client, "open_page", url=f"http://{address}"))["handle"]
        second = (await data(client, "open_page", url=f"http://{address}"))["handle"]
        await data(client, "type_text", handle=first, selector="input", text="Ada")
        clicked = await data(client, "click", handle=first, selector='role=button[name="Greet"]')
        assert clicked["title"] == "For Ada"
        assert "Hello, Ada" in await text(client, "read_page", handle=first)
        assert "Hello, nobody" in await text(client, "read_page", handle=second, selector="h1")

        assert "selector" in await failure(client, "click", handle=first, selector="[[")
        assert "scheme" in await failure(client, "open_page", url=f"file://{__file__}")
        await data(client, "close_page", handle=first)
        assert "not open" in await failure(client, "read_page", handle=first)
