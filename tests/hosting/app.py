"""An order feed. As a module it serves on the port that is given."""

import asyncio
import os
import sys

from mcpwire import Context, Server
from mcpwire.auth import AccessToken
from tests.events.app import Order


class Users:
    """Takes any token, as `subject`, `subject:scopes` or `subject:scopes:iat`."""

    def __init__(self):
        self.disabled, self.scopes, self.is_down, self.checks = set(), {}, False, 0

    async def verify_token(self, token):
        self.checks += 1
        if self.is_down:
            raise ConnectionError
        subject, scopes, issued = [*token.split(":"), "", ""][:3]
        if subject in self.disabled or token in self.disabled:
            return None
        scopes, claims = self.scopes.get(subject, scopes), {"iat": int(issued)} if issued else {}
        return AccessToken(token=token, subject=subject, scopes=scopes, claims=claims)


def make(users=None, **options):
    server = Server("shop", token_verifier=users or Users(), **options)
    server.event("order.changed", filters=["customer"])(Order)
    server.add_resource("order://{customer}", lambda customer: customer)
    server.add_resource("order://{customer}/{number}", lambda customer, number: number)
    server.add_resource("ledger://{page}", lambda page: page, scopes=["books"])

    @server.tool
    async def change(uri: str, parents: list[str] = [], local: bool = False) -> None:  # noqa: B006
        server.notify_updated(uri, parents=parents, local=local)

    @server.tool
    async def change_all(local: bool) -> None:
        server.notify_all_updated(local=local)

    @server.tool
    async def tell(subject: str, text: str) -> None:
        server.broadcast("notifications/note", {"text": text}, subject=subject)

    @server.tool
    async def place(number: int) -> None:
        await server.emit(Order(customer="ada", number=number))

    @server.tool
    async def revoke(subject: str) -> str:
        await server.revoke(subject)
        return "revoked"

    @server.tool(task=True)
    async def work(ctx: Context, label: str) -> None:
        print(f"{label} began in {os.getpid()}", flush=True)
        await ctx.notify("notifications/working")
        try:
            await asyncio.sleep(100)
        finally:
            print(f"{label} ended", flush=True)

    return server


if __name__ == "__main__":
    make().serve(port=int(sys.argv[1]))
