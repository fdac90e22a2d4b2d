"""Writes that asyncio runs in threads."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

ResultT = TypeVar("ResultT")


class ThreadedWrites:
    """A cancelled write goes on in its thread. Later ones wait for it, so that it cannot undo them."""

    def __init__(self) -> None:
        self._cancelled: list[Future[None]] = []

    async def run(self, call: Callable[..., ResultT], *arguments: Any, **options: Any) -> ResultT:
        await asyncio.sleep(0)  # for a write whose task has only just been cancelled
        earlier = self._cancelled
        own: Future[None] = Future()

        def write() -> ResultT:
            wait(earlier)
            if not own.set_running_or_notify_cancel():
                raise asyncio.CancelledError
            try:
                return call(*arguments, **options)
            finally:
                own.set_result(None)

        try:
            return await asyncio.to_thread(write)
        finally:
            own.cancel()  # unless it has begun
            self._cancelled = [other for other in (*self._cancelled, own) if not other.done()]
