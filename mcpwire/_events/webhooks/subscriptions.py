"""`events/subscribe` and `events/unsubscribe`, which any process answers, and terminations."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from mcpwire._backends.bus import NodeGone, Op
from mcpwire._backends.tables import Tables
from mcpwire._events.exclusive import Lease
from mcpwire._events.kinds import EventKind, Selection
from mcpwire._events.requests import cursor_in, max_age_in, number_in
from mcpwire._events.tail import Tail
from mcpwire._events.webhooks import records
from mcpwire._events.webhooks.addresses import check_literal, parse_callback
from mcpwire._events.webhooks.courier import Courier
from mcpwire._events.webhooks.posting import Failure, Poster
from mcpwire._events.webhooks.records import Progress, Webhook, read_webhook, webhooks_table
from mcpwire._events.webhooks.sender import Sender, control_id, retry_delays
from mcpwire._events.webhooks.verification import EndpointVerifier
from mcpwire._log import logger
from mcpwire._protocol import events, framing
from mcpwire._protocol.codes import bad_params, revoked
from mcpwire._protocol.framing import Object
from mcpwire._runtime.revocations import Revocation
from mcpwire._runtime.runtime import Runtime
from mcpwire._server.request import Request
from mcpwire._server.sealing import fingerprint
from mcpwire.errors import MCPError

_SHORTEST_TTL = 1
# A subscription in memory is lost with its process, until the client's next refresh.
_LONGEST_TTL_IN_MEMORY = 900
_MAX_ARGUMENTS_BYTES = 16 * 1024


class Webhooks:
    def __init__(
        self,
        runtime: Runtime,
        tables: Tables,
        kinds: dict[str, EventKind],
        tail_of: Callable[[EventKind], Tail],
    ) -> None:
        self._runtime = runtime
        self._tables = tables
        self._kinds = kinds
        self._tail_of = tail_of
        self._poster = Poster(runtime)
        self._verifier = EndpointVerifier(tables, self._poster, runtime.limits)
        # By event type: what competes for its lease, and what delivers while this process has it.
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._couriers: dict[str, Courier] = {}
        runtime.bus.responders[Op.WEBHOOK] = self._changed_elsewhere
        runtime.bus.on_resync.append(self._reload_all)
        runtime.on_revoke.append(self._revoke)

    def _is_revoked(self, webhook: Webhook) -> bool:
        return self._runtime.revoked.voids(webhook.subject, webhook.refreshed)

    def _revoke(self, revocation: Revocation) -> None:
        for courier in self._couriers.values():
            courier.rebuild(self._is_revoked)

    async def subscribe(
        self, request: Request, kind: EventKind, admit: Callable[[str], Awaitable[Selection]]
    ) -> Object:
        asked_at, (key, delivery) = time.time(), _identify(request, kind)
        if (mode := delivery.get("mode")) not in (None, "webhook"):
            raise events.unsupported_mode(kind.key, mode)
        try:
            signing_key = events.key_of(delivery.get("secret"))
            check_literal(delivery["url"], self._runtime.settings.webhook_private_hosts)
        except ValueError as error:
            raise bad_params(str(error)) from None
        after, max_age, ttl = cursor_in(request), max_age_in(request), self._grant(request)
        try:
            selection = await admit("webhook")
        except MCPError as error:
            if error.code == events.FORBIDDEN:
                await self._terminate(kind.key, key, error)
            raise
        start = (await self._tail_of(selection.kind).log.read(after, max_age)).start
        # A caller may be signed in by a way that was not known at the start, such as a test's.
        self.deliver(kind.key)
        fresh = _new_webhook(request, key, start, after)
        await self._make_room(fresh, signing_key, ttl)
        table = webhooks_table(kind.key)
        while True:
            stored = await self._tables.get(table, key)
            live = read_webhook(stored)
            goes_on = live and live.expires > time.time() and not self._is_revoked(live)
            webhook = live if live and goes_on else fresh
            webhook.confined, webhook.scopes = selection.confined, list(request.caller.scopes)
            webhook.expires, webhook.refreshed = time.time() + ttl, asked_at
            webhook.set_key(signing_key, self._runtime.secrets)
            if await self._tables.swap(table, key, stored, webhook.model_dump_json().encode()):
                break
        if kind.key not in self._kinds:
            await self._delete(kind.key, key)
            raise events.unknown_event(kind.key)
        progress = await self._announce(kind.key, key, after) or records.progress_of(
            webhook, await self._tables.get(records.progress_table(kind.key), key)
        )
        # A client that still has its old cursor may have missed the answer that told it a gap.
        truncated = bool(progress.untold_gap or (after and after == progress.skipped_from))
        granted = {
            "id": key,
            "refreshBefore": events.iso_time(webhook.expires),
            "truncated": truncated,
        }
        if webhook is fresh:
            return granted | {"cursor": start}
        return granted | {"cursor": progress.cursor, "deliveryStatus": progress.status()}

    async def _make_room(self, webhook: Webhook, signing_key: bytes, ttl: float) -> None:
        """Verifies the endpoint and counts the subscription, unless its principal has too many."""
        quota, most = _quota_of(webhook.principal), self._runtime.limits.max_webhooks
        held = await self._tables.members(quota)
        if webhook.id in held or len(held) < most:
            await self._verifier.verify(
                webhook.principal, webhook.url, webhook.id, signing_key, ttl
            )
            if await self._tables.reserve(quota, webhook.id, ttl, most):
                return
        raise events.exhausted("subscriptions", "max_webhooks", most)

    def _grant(self, request: Request) -> float:
        longest = self._runtime.limits.webhook_ttl
        if not self._runtime.bus.shared:
            longest = min(longest, _LONGEST_TTL_IN_MEMORY)
        wanted = number_in(request, "ttlMs")
        return longest if wanted is None else min(max(wanted / 1000, _SHORTEST_TTL), longest)

    async def unsubscribe(self, request: Request, kind: EventKind) -> None:
        if await self._delete(kind.key, _identify(request, kind)[0]) is None:
            problem = "You have no subscription with that name, those arguments and that URL"
            raise MCPError(events.NOT_FOUND, problem, {"kind": "subscription"})

    async def _delete(self, name: str, key: str, generation: str = "") -> Webhook | None:
        """Of several processes that try, only one is given the subscription."""
        table = webhooks_table(name)
        while webhook := read_webhook(stored := await self._tables.get(table, key)):
            if generation not in ("", webhook.generation):
                break
            if await self._tables.swap(table, key, stored, None):
                await self._tables.release(_quota_of(webhook.principal), key)
                await self._announce(name, key)
                return webhook if webhook.expires > time.time() else None
        return None

    async def _terminate(self, name: str, key: str, reason: MCPError, generation: str = "") -> None:
        if (webhook := await self._delete(name, key, generation)) is not None:
            self._runtime.spawn(self._send_termination(webhook, reason))

    async def _send_termination(self, webhook: Webhook, reason: MCPError) -> None:
        body = framing.encode({"type": "terminated", "error": framing.error_object(reason)})
        message_id, keys = control_id("terminated"), webhook.keys(self._runtime.secrets)
        for delay in (0, *retry_delays(self._runtime.limits)) if keys else ():
            await asyncio.sleep(delay)
            try:
                async with self._poster.turn(webhook.principal, webhook.url) as endpoint:
                    await endpoint.post(webhook.id, message_id, body, webhook.in_use(keys))
                return
            except Failure as failure:
                if failure.is_final:
                    return

    def withdraw(self, name: str, reason: MCPError) -> None:
        async def terminate_all() -> None:
            for key in await self._tables.load(webhooks_table(name)):
                await self._terminate(name, key, reason)

        if (job := self._jobs.pop(name, None)) is not None:
            job.cancel()
        self._runtime.spawn(terminate_all())

    def _lease(self, name: str) -> Lease:
        return Lease(self._runtime, self._tables, f"webhooks:{name}")

    def deliver(self, name: str) -> None:
        """From now on, this process delivers the type's webhooks whenever no other does."""
        if name not in self._jobs:
            job = self._lease(name).keep_running(partial(self._run_courier, name))
            self._jobs[name] = self._runtime.spawn(job)

    async def _run_courier(self, name: str) -> None:
        courier = self._couriers[name] = Courier(self._tables, name, self._build_sender)
        try:
            await courier.run()
        finally:
            if self._couriers.get(name) is courier:
                del self._couriers[name]

    def _build_sender(self, webhook: Webhook, progress: Progress) -> Sender | None:
        if (kind := self._kinds.get(webhook.name)) is None:
            return None
        if self._is_revoked(webhook):
            reason = events.forbidden(revoked())
            self._runtime.spawn(self._terminate(kind.key, webhook.id, reason, webhook.generation))
            return None
        if not webhook.keys(self._runtime.secrets):
            logger.warning("The webhook %s waits for a refresh: its key has changed", webhook.id)
            return None
        try:
            selection = kind.select(webhook.arguments, webhook.confined)
        except MCPError:
            # An earlier release of the author's program took its arguments.
            reason = events.schema_changed(kind.key, "inputSchema")
            self._runtime.spawn(self._terminate(kind.key, webhook.id, reason))
            return None
        return Sender(self._tail_of(kind), selection, webhook, progress, self._poster)

    async def _announce(self, name: str, key: str, cursor: str | None = None) -> Progress | None:
        """Tells the courier of a change. If there is none now, the next reads it at its start."""
        if name in self._couriers:
            return await self._couriers[name].refresh(key, cursor)
        bus, change = self._runtime.bus, {"name": name, "id": key, "cursor": cursor}
        with contextlib.suppress(MCPError, NodeGone):
            node = await self._lease(name).holder()
            if node and node != bus.node and (answer := await bus.ask(node, Op.WEBHOOK, change)):
                return Progress.model_validate(answer)
        return None

    async def _changed_elsewhere(self, change: Object) -> Object:
        if (courier := self._couriers.get(change["name"])) is None:
            return {}
        progress = await courier.refresh(change["id"], change["cursor"])
        return {} if progress is None else progress.model_dump()

    def _reload_all(self) -> None:
        for courier in self._couriers.values():
            courier.reload_soon()


def _identify(request: Request, kind: EventKind) -> tuple[str, Object]:
    """The id of the subscription that a request is about, and its `delivery`."""
    delivery, arguments = request.params.get("delivery"), request.arguments()
    if type(delivery) is not dict:
        raise bad_params('"delivery" must be an object with a "url"')
    try:
        parse_callback(delivery.get("url"))
    except ValueError as error:
        raise bad_params(str(error)) from None
    if len(framing.encode(arguments)) > _MAX_ARGUMENTS_BYTES:
        raise bad_params(f"A webhook's arguments may have {_MAX_ARGUMENTS_BYTES} bytes")
    parts = (request.caller.identity, delivery["url"], kind.key, _canonical(arguments))
    return f"sub_{fingerprint(*parts)}", delivery


def _canonical(value: Any) -> Any:
    """In canonical JSON, 1.0 is 1."""
    if isinstance(value, dict):
        return {name: _canonical(each) for name, each in value.items()}
    if isinstance(value, list):
        return [*map(_canonical, value)]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _new_webhook(request: Request, key: str, start: str, after: str | None) -> Webhook:
    return Webhook(
        id=key,
        name=request.params["name"],
        arguments=request.arguments(),
        url=request.params["delivery"]["url"],
        subject=request.caller.subject,
        client_id=request.caller.client_id,
        generation=secrets.token_hex(16),
        start=start,
        skipped_from=None if after == start else after,
    )


def _quota_of(principal: str) -> str:
    return f"principal:{fingerprint(principal)}"
