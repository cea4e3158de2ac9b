"""Chromium, and what stands between it and a server."""

import asyncio
import contextlib
import re
import tempfile
from pathlib import Path

from playwright.async_api import async_playwright, expect

from tests.client.network import Proxy
from tests.support import MCPWIRE, PATIENCE, ROOT, free_port, launched, need, serving

# What the tests' scripts share.
PRELUDE = """async () => {
  Object.assign(window, await import("/mcp/client.js"), { states: [], seen: [], errors: [] });
  window.onError = (error) => errors.push(error);
  window.start = (options) => (window.mcp = connect({
    onState: (state, error) => states.push([state, error?.message]), ...options }));
  window.text = async (...given) => (await mcp.call(...given)).content[0].text;
  window.failure = (promise) => promise.then(() => null,
    ({ name, code, message, mayHaveRun }) => ({ name, code, message, mayHaveRun }));
}"""
FOLLOW = "void mcp.follow('value://a', ([{ text }]) => seen.push(+text), { onError })"
EVENTS = """(args) => void mcp.events(args.name ?? "counted", args.filters ?? {},
  (event) => { seen.push(event.data.number); window.cursor = event.cursor },
  { cursor: args.cursor, onGap: () => seen.push("gap"), onError })"""


@contextlib.asynccontextmanager
async def chromium():
    expect.set_options(timeout=PATIENCE * 1000)
    path = need("chromium")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=path) as browser,
    ):
        yield browser


async def load_client(page, address):
    await page.goto(f"http://{address}/mcp/blank")
    await page.evaluate(PRELUDE)


@contextlib.asynccontextmanager
async def connected(page, server, options="{}", through=None):
    async with contextlib.AsyncExitStack() as stack:
        address = await stack.enter_async_context(serving(server.asgi()))
        proxy = through and await stack.enter_async_context(through([port_of(address)]))
        await load_client(page, proxy.address if proxy else address)
        await page.evaluate(f"void start({options})")
        await page.wait_for_function("mcp.state !== 'connecting'")
        yield proxy or address


def frames_of(page):
    """Fills a list with what the page sends from now on."""
    sent = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda frame: sent.append(frame)))
    return sent


def serve(source, *flags, **options):
    return launched(*MCPWIRE, "serve", source, "--port", "{port}", *flags, **options)


@contextlib.contextmanager
def nginx(first, second):
    """The deployment page's configuration, with only its addresses changed."""
    page, port = (ROOT / "docs/deployment.md").read_text(), free_port()
    site = re.search(r"```nginx\n(.*?)```", page, re.DOTALL)[1]
    site = site.replace("127.0.0.1:8001", first).replace("127.0.0.1:8002", second)
    site = site.replace("listen 8080", f"listen 127.0.0.1:{port}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(
            "daemon off; master_process off; pid pid; events {}"
            f"http {{access_log off; {paths}{site}\n}}"
        )
        command = [need("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
        with launched(*command, port=port) as running:
            yield running.address


class Distant(Proxy):
    """Everything takes 50 ms each way."""

    async def _carry(self, reader, writer, ends):
        loop, travelling = asyncio.get_running_loop(), asyncio.Queue()

        async def arrive():
            with contextlib.closing(writer), contextlib.suppress(OSError):
                while (item := await travelling.get()) is not None:
                    await asyncio.sleep(item[0] - loop.time())
                    writer.write(item[1])
                    await writer.drain()

        arriving = asyncio.create_task(arrive())
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                travelling.put_nowait((loop.time() + 0.05, data))
        travelling.put_nowait(None)
        await arriving


def port_of(address):
    return int(address.rpartition(":")[2])


async def entry(page, label, /, **values):
    """Opens one of the console's entries, and fills its form."""
    name = page.locator("summary code").get_by_text(label, exact=True)
    await name.click()
    opened = page.locator(".entry").filter(has=name)
    for field, value in values.items():
        await opened.get_by_label(field).fill(value)
    return opened


async def press(place, button):
    await place.get_by_role("button", name=button, exact=True).click()
    return place


def chart(page, label):
    return page.locator(".chart").filter(has_text=label).locator("strong")


async def sign_in(page, token):
    await page.get_by_label("Bearer token").fill(token)
    await press(page, "Sign in")
