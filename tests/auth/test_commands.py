"""`mcpwire login` and `logout`, and the commands that use what they saved."""

import asyncio
import contextlib
import json
import signal
import stat
import sys
import time

import pytest

from mcpwire import Client, ClientGroup, MCPError
from tests.auth.support import URLS, Tick, issuing, open_shop
from tests.cli.support import SERVER, mcpwire, refusal
from tests.support import MCPWIRE, PATIENCE, environment, free_port, launched

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MCPWIRE_SIGN_INS", str(tmp_path / "sign-ins"))
    for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "sign-ins"


async def run(*arguments, **options):
    return await asyncio.to_thread(mcpwire, *arguments, **options)


@contextlib.asynccontextmanager
async def running(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(*MCPWIRE, *arguments, env=environment(), **pipes)
    try:
        async with asyncio.timeout(2 * PATIENCE):
            yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def printed_url(process):
    async for line in process.stderr:
        if line.strip().startswith(b"http"):
            return line.strip().decode()
        assert not line.startswith(b"Error"), line
    raise AssertionError("No URL was printed")


async def log_in(url, person, *flags):
    async with running("login", url, "--no-browser", *flags) as process:
        await person(await printed_url(process))
        assert await process.wait() == 0, await process.stderr.read()
        return (await process.stdout.read()).decode()


def expire(folder):
    [path] = folder.glob("*.json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"access_token": "old", "expires_at": 1})
    )


async def test_one_login_serves_every_transport_until_logout(issuer, shop, person, folder):
    advice = f"sign in: mcpwire login {shop.url}"
    assert advice in refusal(await run("call", shop.url, "whoami"))
    assert await log_in(shop.url, person) == f"Signed in to {shop.url}\n"
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()} == {0o600}
    for url in URLS.values():
        assert (await run("call", url.format(shop.address), "whoami")).stdout == "ada\n"
    assert "invalid" in refusal(
        await run("call", shop.url, "whoami", "-H", "Authorization: Bearer x")
    )

    assert (await run("logout", shop.url)).stdout == f"Signed out of {shop.url}\n"
    assert issuer.seen() == ["registered", "authorization_code", "revoked"]
    assert list(folder.glob("*.json")) == []
    assert advice in refusal(await run("list", shop.url))
    assert advice in (await run("bench", shop.url)).stderr
    assert (await run("logout", shop.url)).stdout == f"Not signed in to {shop.url}\n"


async def test_login_opens_the_browser(shop, tmp_path):
    browser = tmp_path / "browser"
    visit = "httpx2.get(sys.argv[1], follow_redirects=True, trust_env=False)"
    browser.write_text(f"#!{sys.executable}\nimport httpx2, sys\n{visit}\n")
    browser.chmod(0o700)
    done = await run("login", shop.url, BROWSER=str(browser))
    assert done.stdout == f"Signed in to {shop.url}\n", done.stderr


async def test_the_address_from_a_browser_elsewhere_can_be_pasted(shop, person):
    async with running("login", shop.url) as process:
        answer = await person.far_away(await printed_url(process))
        process.stdin.write(f"\nwhat?\n  '{answer}'\r\n".encode())
        assert await process.wait() == 0
        assert b"That is not it" in await process.stderr.read()
    assert (await run("call", shop.url, "whoami")).stdout == "ada\n"


async def test_a_registered_client_is_remembered_and_scopes_are_added(issuer, shop, person, folder):
    back = ["--redirect-uri", f"http://127.0.0.1:{free_port()}/back"]
    await log_in(shop.url, person, "--client-id", "desk", "--client-secret", "desk-secret", *back)
    expire(folder)
    for command in (["read", shop.url, "vault://key"], ["call", shop.url, "wipe"]):
        assert refusal(await run(*command)).endswith("--scope 'mcp admin'")
    assert "did you mean whoami?" in refusal(await run("call", shop.url, "whoam"))
    assert "needs its client id" in refusal(await run("login", shop.url, "--client-secret", "new"))
    await log_in(shop.url, person, "--scope", "admin")
    assert (await run("read", shop.url, "vault://key")).stdout == "key\n"
    assert issuer.seen() == ["authorization_code", "refresh_token", "authorization_code"]


async def test_login_sends_a_secret_to_no_second_issuer(issuer, person):
    port, back = free_port(), f"http://127.0.0.1:{free_port()}/back"
    flags = ["--client-id", "desk", "--client-secret", "desk-secret", "--redirect-uri", back]
    async with open_shop(issuer, port) as shop:
        await log_in(shop.url, person, *flags)
    with issuing() as stranger:
        async with open_shop(stranger, port):
            assert f"registered with {issuer.url}" in refusal(await run("login", shop.url, *flags))


async def test_a_command_does_not_leave_before_its_slow_refresh(issuer, shop, person, folder):
    await log_in(shop.url, person)
    await run("list", shop.url)
    [path] = folder.glob("*.json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"expires_at": time.time() + 50, "issued_at": 0})
    )
    issuer.launch.process.send_signal(signal.SIGSTOP)
    async with running("call", shop.url, "whoami") as process:
        assert await process.stdout.readline() == b"ada\n"
        await asyncio.sleep(1)
        assert process.returncode is None
        issuer.launch.process.send_signal(signal.SIGCONT)
        assert await process.wait() == 0
    assert json.loads(path.read_text())["issued_at"] > 0


async def test_processes_that_refresh_at_once_use_the_refresh_token_once(
    issuer, shop, person, folder
):
    await log_in(shop.url, person)
    expire(folder)
    # Each process then finds the old tokens, and reaches for the lock, before any has new ones.
    issuer.launch.process.send_signal(signal.SIGSTOP)
    calls = asyncio.gather(*(run("call", shop.url, "whoami") for _ in range(3)))
    await asyncio.sleep(4)
    issuer.launch.process.send_signal(signal.SIGCONT)
    assert [each.stdout for each in await calls] == ["ada\n"] * 3
    assert issuer.seen()[2:] == ["refresh_token"]


async def test_watch_events_and_the_bridge_go_on_across_expiries(hasty_issuer, person):
    async with open_shop(hasty_issuer) as shop:
        await log_in(shop.url, person)
        async with (
            running("watch", shop.url, "order://1") as watch,
            running("events", shop.url, "tick", "--count", "1") as events,
            Client([*MCPWIRE, "bridge", shop.url], mode="legacy") as host,
            host.subscribe("order://1") as updates,
        ):
            assert await watch.stdout.readline() == b"Order 1\n"
            for _ in range(2):
                assert await anext(updates) == "order://1"
                assert await watch.stdout.readline() == b"Order 1\n"
            assert (await host.call_tool("whoami")).text == "ada"
            heard = asyncio.create_task(events.stdout.readline())
            while not (await asyncio.wait([heard], timeout=0.2))[0]:
                await shop.emit(Tick(number=7))
            assert b'{"number": 7}' in heard.result()
    assert set(hasty_issuer.seen()[2:]) == {"refresh_token"}


async def test_a_bridge_tells_its_host_of_a_logout_and_takes_the_next_login(hasty_issuer, person):
    async with open_shop(hasty_issuer) as shop:
        assert "mcpwire login" in refusal(await run("bridge", shop.url))
        await log_in(shop.url, person)
        async with (
            Client([*MCPWIRE, "bridge", shop.url]) as host,
            host.watch("order://1") as orders,
        ):
            await run("logout", shop.url)
            with pytest.raises(MCPError, match="mcpwire login"):
                async with asyncio.timeout(PATIENCE):
                    async for _ in orders:
                        pass
            await log_in(shop.url, person)
            assert (await asyncio.wait_for(anext(orders), PATIENCE))[1].text == "Order 1"


async def test_bench_takes_a_new_token_between_turns(person):
    with issuing(seconds=5) as issuer:
        async with open_shop(issuer) as shop:
            await log_in(shop.url, person)
            load = ["--seconds", "0.5", "--repeats", "7", "--rate", "20", "--json"]
            done = await run("bench", shop.url, "whoami", *load)
        assert issuer.seen().count("refresh_token") >= 2
    assert [len(each["samples"]) for each in json.loads(done.stdout)["results"]] == [7, 7]


async def test_a_program_uses_the_sign_in_of_a_configured_server(shop, person, tmp_path):
    config = tmp_path / "mcp.json"
    config.write_text(json.dumps({"mcpServers": {"shop": {"url": shop.url}}}))
    await log_in("shop", person, "--config", str(config))
    async with (
        Client.from_config("shop", config) as client,
        ClientGroup.from_config(config) as group,
    ):
        assert (await client.call_tool("whoami")).text == "ada"
        assert (await group.call_tool("shop_whoami")).text == "ada"
    with pytest.raises(MCPError, match="needs a bearer token"):
        await Client(shop.url).__aenter__()


async def test_login_says_why_it_cannot(tmp_path):
    assert "Only a URL" in refusal(await run("login", SERVER))
    assert "Cannot connect" in refusal(await run("login", f"http://127.0.0.1:{free_port()}/mcp"))
    for variables, problem in (
        ({}, "no OAuth metadata"),
        ({"MCPWIRE_TOKEN": "x"}, "no authorization server"),
    ):
        with launched(*MCPWIRE, "serve", SERVER, "--port", "{port}", **variables) as server:
            assert problem in refusal(await run("login", f"http://{server.address}/mcp"))
