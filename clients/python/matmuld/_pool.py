"""A client's connections: one for each call in progress, made anew after a fork or a restart."""

import contextlib
import os
import time
import weakref
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from matmuld._errors import ConnectionLostError, Error
from matmuld._native import Buffer, Connection, detach_results
from matmuld._product import Matrix, describe, microseconds

Transport: TypeAlias = Literal["auto", "payload", "regions", "ring"]

_TRANSPORTS = ("auto", "payload", "regions", "ring")
_SPIN_NEVER = -2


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

    __slots__ = ("connection", "has_arrays", "matrices", "staging")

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

    def allocate(self, nbytes: int) -> Buffer:
        """Memory for the program's own array, which is used in place only while this connection lasts."""
        buffer = self.connection.alloc(nbytes)
        self.has_arrays = True
        return buffer

    def finish_refused_payload(self, error: Error) -> None:
        """Sends the rest of a payload that was refused half way, if losing the connection over it would
        cost the program its arrays."""
        if self.has_arrays and error.code == "overloaded":
            with contextlib.suppress(Error):
                self.connection.ask("health")

    def describe(self, matrix: str | None) -> Matrix:
        self.matrices[matrix] = description = describe(self.connection, matrix)
        return description

    def close(self) -> None:
        self.staging = None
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
        self.idle.append(pooled)
        if self.closed:
            self.drop_idle()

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
        pool.drop_idle()


os.register_at_fork(before=detach_results, after_in_child=_after_fork)
