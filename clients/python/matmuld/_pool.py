"""A client's connections: one for each call in progress, made anew after a fork or a restart."""

import contextlib
import mmap
import os
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from matmuld._errors import ConnectionLostError, Error
from matmuld._native import Buffer, Connection, after_fork_in_child, after_fork_in_parent, before_fork
from matmuld._product import Matrix, describe, microseconds

Transport: TypeAlias = Literal["auto", "payload", "regions", "ring"]

_TRANSPORTS = ("auto", "payload", "regions", "ring")
_SPIN_NEVER = -2
SPIN_US = 10_000

# Shared memory is pinned, and slow to make. A connection keeps what it has used until it has been idle for
# IDLE_S, and then only IDLE_BYTES of what no array holds.
IDLE_S = 5.0
IDLE_BYTES = 16 << 20


@dataclass(frozen=True)
class Settings:
    socket: str | None
    transport: Transport
    timeout: float | None
    reconnect: float
    spin_us: int

    def __post_init__(self) -> None:
        if self.transport not in _TRANSPORTS:
            raise ValueError(f"the transport must be one of {', '.join(_TRANSPORTS)}, got {self.transport!r}")
        if self.spin_us < -1:
            raise ValueError(f"spin_us must be -1 (always), 0 (never) or microseconds, got {self.spin_us}")

    @property
    def timeout_us(self) -> int:
        return 0 if self.timeout is None else microseconds(self.timeout)


class PooledConnection:
    """A connection, and what has been learnt or made through it."""

    __slots__ = ("closed", "connection", "has_arrays", "idle_since", "matrices", "staging")

    def __init__(self, settings: Settings) -> None:
        self.connection = Connection(
            os.fsencode(settings.socket or ""),
            _TRANSPORTS.index(settings.transport),
            settings.spin_us or _SPIN_NEVER,
            settings.timeout_us,
        )
        self.matrices: dict[str | None, Matrix] = {}
        self.staging: Any = None  # for CUDA tensors
        self.has_arrays = False
        self.closed = False
        self.idle_since = 0.0  # kept only while it has much shared memory

    def allocate(self, nbytes: int) -> Buffer:
        """Memory for the program's own array, which is used in place only while this connection lasts."""
        buffer = self.connection.alloc(nbytes + -nbytes % mmap.PAGESIZE)  # a fork needs whole pages
        self.has_arrays = True
        return buffer

    def finish_refused_payload(self, error: Error) -> None:
        """Sends the rest of a payload that was refused half way, if losing the connection over it would
        cost the program its arrays."""
        if self.has_arrays and error.code == "overloaded":
            with contextlib.suppress(Error):
                self.connection.ask("health")

    def has_much_memory(self) -> bool:
        return self.connection.shared_bytes() > IDLE_BYTES

    def trim(self) -> None:
        self.staging = None
        self.connection.trim(IDLE_BYTES)

    def describe(self, matrix: str | None) -> Matrix:
        self.matrices[matrix] = description = describe(self.connection, matrix)
        return description

    def close(self) -> None:
        self.staging = None
        self.closed = True
        self.connection.close()


def needs_new_connection(error: Error) -> bool:
    return isinstance(error, ConnectionLostError) or error.code == "unavailable"


class Backoff:
    """How long one call goes on trying to reach a daemon, counted from its first failure."""

    def __init__(self, settings: Settings, timeout_us: int) -> None:
        seconds = min(settings.reconnect, timeout_us / 1e6) if timeout_us else settings.reconnect
        self._deadline = time.monotonic() + seconds
        self._pause = 0.0

    def next_pause(self, error: Error) -> float:
        """Seconds until the next try, or raises `error`. The first try is at once, and always allowed."""
        pause, self._pause = self._pause, min(2 * self._pause + 0.005, 0.25)
        left = self._deadline - time.monotonic()
        if pause and left <= 0:
            raise error
        return max(0.0, min(pause, left))


class Pool:
    """Takes no lock, which a fork or a signal's handler could find held; each list operation is atomic."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.idle: list[PooledConnection] = []
        self.closed = False
        self.will_trim = False
        _pools.add(self)

    def take(self, array: object = None) -> PooledConnection:
        """Prefers the connection that `array` was allocated on, which alone can use it in place."""
        if len(self.idle) > 1 and (pooled := self._take_owner(array)):
            return pooled
        try:
            return self.idle.pop()
        except IndexError:
            pass
        if self.closed:
            raise Error("the client is closed")
        return PooledConnection(self.settings)

    def _take_owner(self, array: object) -> PooledConnection | None:
        while array is not None and not isinstance(array, Buffer):
            array = getattr(array, "base", None)
        if array is None:
            return None
        for pooled in self.idle.copy():
            if pooled.connection.serial == array.owner:
                try:
                    self.idle.remove(pooled)
                except ValueError:
                    break
                return pooled
        return None

    def give_back(self, pooled: PooledConnection) -> None:
        has_much_memory = pooled.has_much_memory()
        if has_much_memory:
            pooled.idle_since = time.monotonic()
        self.idle.append(pooled)
        if self.closed:
            self.drop_idle()
        elif has_much_memory and not self.will_trim:
            self._trim_later()

    def _trim_later(self) -> None:
        self.will_trim = True
        reference = weakref.ref(self)

        def trim() -> None:
            if (pool := reference()) is not None:
                pool._trim()

        timer = threading.Timer(IDLE_S, trim)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # the interpreter is ending
            timer.start()

    def _trim(self) -> None:
        """Repeats while arrays hold much memory, as the program may drop them without another call."""
        self.will_trim = False
        for pooled in self.idle.copy():
            if pooled.idle_since and time.monotonic() - pooled.idle_since >= IDLE_S:
                try:
                    self.idle.remove(pooled)
                except ValueError:
                    continue
                pooled.trim()
                pooled.idle_since = 0.0
                self.give_back(pooled)
            elif pooled.idle_since and not self.will_trim:
                self._trim_later()

    def drop_idle(self) -> None:
        while True:
            try:
                pooled = self.idle.pop()
            except IndexError:
                return
            pooled.close()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _after_fork() -> None:
    """A child that held its parent's sockets would keep their memory alive in the daemon."""
    for pool in list(_pools):
        pool.will_trim = False
        pool.drop_idle()


os.register_at_fork(
    before=before_fork, after_in_parent=after_fork_in_parent, after_in_child=after_fork_in_child
)
os.register_at_fork(after_in_child=_after_fork)
