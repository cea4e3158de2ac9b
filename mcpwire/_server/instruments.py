"""The numbers of `server.stats()`, as OpenTelemetry's observable instruments.

A meter keeps the first instrument of each name for good, with its callback. So they are made once
for the process, and report on whichever servers exist when they are asked.
"""

import threading
import time
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from opentelemetry import metrics

from mcpwire._runtime.runtime import Runtimes
from mcpwire._runtime.stats import snapshot
from mcpwire._runtime.tally import DROPS, REFUSALS, Tally
from mcpwire._version import __version__

SERVER = "mcpwire.server"
# The longest that a snapshot serves the other instruments of its collection.
_FRESH_SECONDS = 1


class _Instrument(NamedTuple):
    # Where its number is in a snapshot.
    key: str
    name: str
    unit: str
    description: str
    # For a dict of numbers: the attribute that takes their keys.
    attribute: str = ""


_AMOUNTS = (
    _Instrument("connections", "connections", "{connection}", "Open connections", "transport"),
    _Instrument("sessions", "sessions", "{session}", "Sessions that this process holds"),
    _Instrument("subscribers", "subscribers", "{subscriber}", "Followers of resources or events"),
    _Instrument("subscriptions", "subscriptions", "{subscription}", "What subscribers follow"),
    _Instrument("calls_in_flight", "calls.in_flight", "{call}", "Requests not yet answered"),
    _Instrument("queued_bytes", "queued", "By", "Output that clients have not yet taken"),
    _Instrument("running_tasks", "tasks.running", "{task}", "Tasks that run in this process"),
)
_TOTALS = (
    _Instrument("drops", "drops", "{drop}", "Readers and messages given up on", "reason"),
    _Instrument("refusals", "refusals", "{refusal}", "Requests refused at a limit", "limit"),
    _Instrument("webhook_failures", "webhook.failures", "{attempt}", "Failed webhook deliveries"),
)
# These make no sense when added up over processes.
_GAUGES = (
    _Instrument("lag_seconds", "subscriber.lag", "s", "How far the slowest subscriber is behind"),
    _Instrument("queued_tasks", "tasks.queued", "{task}", "Tasks that wait, in all processes"),
    _Instrument("redis_up", "redis.up", "", "1 if this process is linked to Redis, else 0"),
)


class _Namesakes:
    """The servers of one name, whose numbers are reported as one."""

    def __init__(self) -> None:
        self.members: dict[Tally, weakref.ref[Runtimes]] = {}
        # Of those that are gone, since a total must never fall.
        self.retired = Tally()

    def alive(self) -> list[Runtimes]:
        found = []
        for tally, reference in list(self.members.items()):
            if (runtimes := reference()) is None:
                tally.add_to(self.retired)
                del self.members[tally]
            else:
                found.append(runtimes)
        return found


class _Observer:
    def __init__(self) -> None:
        self._servers: dict[str, _Namesakes] = {}
        self._lock = threading.Lock()
        self._numbers: dict[str, dict[str, Any]] = {}
        # The instruments that have yet to read those numbers, and until when they may.
        self._unread: set[str] = set()
        self._stale_at = 0.0
        self._is_registered = False

    def add(self, runtimes: Runtimes) -> None:
        with self._lock:
            self._forget_the_gone()
            namesakes = self._servers.setdefault(runtimes.name, _Namesakes())
            namesakes.members[runtimes.tally] = weakref.ref(runtimes)
            was_registered, self._is_registered = self._is_registered, True
        # Outside the lock, since a collection holds the provider's while it waits for this one.
        if not was_registered:
            meter = metrics.get_meter("mcpwire", __version__)
            for create, instruments in (
                (meter.create_observable_up_down_counter, _AMOUNTS),
                (meter.create_observable_counter, _TOTALS),
                (meter.create_observable_gauge, _GAUGES),
            ):
                for each in instruments:
                    callback = partial(self._observe, each)
                    create(f"mcpwire.{each.name}", [callback], each.unit, each.description)

    def _forget_the_gone(self) -> None:
        self._servers = {name: each for name, each in self._servers.items() if each.alive()}

    def _observe(self, instrument: _Instrument, _: object) -> Iterator[metrics.Observation]:
        for server, numbers in self._numbers_for(instrument).items():
            value = numbers[instrument.key]
            if instrument.attribute:
                for key, number in value.items():
                    attributes = {SERVER: server, f"mcpwire.{instrument.attribute}": key}
                    yield metrics.Observation(number, attributes)
            elif value is not None:
                yield metrics.Observation(value, {SERVER: server})

    def _numbers_for(self, instrument: _Instrument) -> dict[str, dict[str, Any]]:
        """A collection asks each instrument once, so one that asks again begins the next."""
        with self._lock:
            if instrument.key not in self._unread or time.monotonic() > self._stale_at:
                self._forget_the_gone()
                self._numbers = {name: _numbers_of(each) for name, each in self._servers.items()}
                self._unread = {each.key for each in (*_AMOUNTS, *_TOTALS, *_GAUGES)}
                self._stale_at = time.monotonic() + _FRESH_SECONDS
            self._unread.remove(instrument.key)
            return self._numbers


def _numbers_of(namesakes: _Namesakes) -> dict[str, Any]:
    numbers = snapshot(*namesakes.alive(), earlier=namesakes.retired)
    return numbers | {
        # A series that first appears at 1 shows no increase.
        "drops": dict.fromkeys(DROPS, 0) | numbers["drops"],
        "refusals": dict.fromkeys(REFUSALS, 0) | numbers["refusals"],
        "queued_tasks": numbers["tasks"]["queued"],
        "running_tasks": numbers["tasks"]["running"],
        "redis_up": {"up": 1, "down": 0}.get(numbers["redis"]),
    }


# Reports a server's numbers from now on, for as long as it exists.
observe = _Observer().add
