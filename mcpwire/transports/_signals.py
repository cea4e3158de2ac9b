"""Learns of a shutdown when the ASGI server does.

ASGI servers wait for open connections before they tell an app to stop, and a stream that nobody
ends would hold them for ever. So the app listens for the same signals.
"""

import contextlib
import contextvars
import signal
import threading
from types import FrameType
from typing import Any

from mcpwire._session.host import Host


def drain_on_exit_signal(host: Host) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            _chain(number, host)


def _chain(number: int, host: Host) -> None:
    previous: Any = signal.getsignal(number)
    # With no handler of the server's there is no orderly shutdown to take part in.
    if not callable(previous) or previous is signal.default_int_handler:
        return

    def handler(number: int, frame: FrameType | None) -> None:
        if not host.closing and not host.loop.is_closed():
            host.loop.call_soon_threadsafe(host.drain, context=contextvars.Context())
        previous(number, frame)

    def restore() -> None:
        if signal.getsignal(number) is handler:
            with contextlib.suppress(ValueError):
                signal.signal(number, previous)

    # sse-starlette finds uvicorn through this, for the app's own streams.
    vars(handler)["__self__"] = getattr(previous, "__self__", None)
    signal.signal(number, handler)
    host.on_stop.append(restore)
