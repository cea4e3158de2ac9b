"""The memory that this process holds for its clients, over all its servers and event loops."""

import asyncio
import gc
import threading
import weakref
from typing import Any

from mcpwire._protocol.codes import Refusal, over_limit
from mcpwire._protocol.framing import levels_of, structure_of
from mcpwire._session.settings import MIB

# Less than this is not counted, so an ordinary call pays nothing.
UNCOUNTED = 8 * 1024
# A client that holds no more than this is served however much others hold.
ALWAYS_FITS = 64 * 1024
# Bytes of Python objects for each array or object of JSON, and for each further value.
_CONTAINER, _VALUE = 64, 40
# Of calls that have ended, the size past which one is watched and at which all are collected.
LARGE_GARBAGE, _MOST_GARBAGE = 256 * 1024, 64 * MIB
_UNWIND_SECONDS = 0.05

_used = 0
# Reentrant, since a garbage collection may end a `Hold` anywhere.
_lock = threading.RLock()


class Hold:
    """Counts some bytes for as long as it exists, so it is kept beside them and cannot leak."""

    __slots__ = ("size",)

    def __init__(self, size: int = 0) -> None:
        self.size = 0
        self.resize(size)

    def resize(self, size: int) -> None:
        global _used
        with _lock:
            _used += size - self.size
            self.size = size

    def __del__(self) -> None:
        if self.size:
            self.resize(0)


class Remains:
    """Kept by a large call that has ended, and so shows whether a reference cycle keeps the call.

    Exceptions often make one, and the garbage collector goes by objects, not by their size.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        with _lock:
            _remains.add(self)
            if _size_of_remains() > _MOST_GARBAGE:
                asyncio.get_running_loop().call_later(_UNWIND_SECONDS, _collect)


_remains: weakref.WeakSet[Remains] = weakref.WeakSet()


def _size_of_remains() -> int:
    return sum(each.size for each in _remains)


def _collect() -> None:
    with _lock:
        if _size_of_remains() <= _MOST_GARBAGE:
            return
        _remains.clear()
    gc.collect()


def used() -> int:
    return _used


def has_room(limit: int, size: int, counted: int = 0, *, for_result: bool = False) -> bool:
    """Whether one client may hold `size` bytes. `counted` bytes are not held against it.

    Any one message fits while the budget is not spent. Large ones leave its last eighth to others,
    and requests leave half of that to results, whose calls have already run.
    """
    kept_free = limit // 8 if size > MIB else 0 if for_result else limit // 16
    return size <= ALWAYS_FITS or _used - counted < limit - kept_free


def size_when_parsed(data: bytes, value: Any = None) -> int:
    """Given the `value` that `data` was parsed to, long text need not be scanned."""
    if value is not None and (levels := levels_of(value, len(data))) is not None:
        lengths = [len(each) for at in levels for each in at if type(each) in (dict, list)]
        commas = sum(length - 1 for length in lengths if length)
        return len(data) + _CONTAINER * len(lengths) + _VALUE * commas
    extra = _size_of_objects(data)
    # That took commas in text for values too, which matters only where they are many.
    return len(data) + (_size_of_objects(structure_of(data)) if extra > len(data) // 4 else extra)


def _size_of_objects(data: bytes) -> int:
    return _CONTAINER * (data.count(b"{") + data.count(b"[")) + _VALUE * data.count(b",")


def spent(limit: int, what: str = "The server has no memory to spare for this message") -> Refusal:
    return over_limit(what, "max_buffered_bytes", limit, 503)
