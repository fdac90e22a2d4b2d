"""The section on overload: ten times the payloads that memory holds, and ten times the peak rate."""

import contextlib
import io
import json
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from suite.daemon import Daemon
from suite.figures import Figure, at_least_times, at_most_times
from suite.programs import BenchError
from suite.session import Session

MIB = 1 << 20
FACTOR = 10
REQUESTS_IN_MEMORY = 10
SHARE_OF_PEAK = at_least_times(0.9)


class Caller:
    """One connection, which writes a whole request and only then reads, as most clients do."""

    def __init__(self, daemon: Daemon, request: bytes, result_bytes: int) -> None:
        self.socket = daemon.connect()
        self.result = bytearray(result_bytes)
        self._replies = io.BufferedReader(socket.SocketIO(self.socket, "rb"), 512)
        self._request = request

    def close(self) -> None:
        self._replies.close()
        self.socket.close()

    def call(self) -> bool:
        """False if the request was refused as overloaded."""
        self.socket.sendall(self._request)
        reply = json.loads(self._replies.readline())
        if not reply["ok"]:
            if reply["error"]["code"] != "overloaded":
                raise BenchError(reply["error"]["message"])
            return False
        head = self._replies.read1()
        self.result[: len(head)] = head
        self.socket.recv_into(memoryview(self.result)[len(head) :], 0, socket.MSG_WAITALL)
        return True


@dataclass
class Tally:
    seconds: float
    completed_ms: list[float] = field(default_factory=list)
    refused_ms: list[float] = field(default_factory=list)

    @property
    def completed_per_s(self) -> float:
        return len(self.completed_ms) / self.seconds


def flood(callers: list[Caller], expected: bytes, seconds: float) -> Tally:
    """Each caller sends again at once, even after a refusal. The first third of the time is not counted."""
    tally = Tally(seconds * 2 / 3)
    end = time.monotonic() + seconds

    def keep_calling(caller: Caller) -> None:
        while (began := time.monotonic()) < end:
            completed = caller.call()
            if end - tally.seconds <= (now := time.monotonic()) < end:
                (tally.completed_ms if completed else tally.refused_ms).append((now - began) * 1e3)
            if completed and caller.result != expected:
                raise BenchError("a result changed under load")

    with ThreadPoolExecutor(len(callers)) as threads:
        list(threads.map(keep_calling, callers))
    return tally


@contextlib.contextmanager
def on_cores(half: int) -> Iterator[None]:
    """What starts in the block stays on one half of the cores, so that clients take none of the daemon's."""
    cores = sorted(os.sched_getaffinity(0))
    middle = len(cores) // 2
    os.sched_setaffinity(0, (cores[middle:] if half else cores[:middle]) or cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def past_the_memory(session: Session, daemon: Daemon, memory_bytes: int) -> Iterator[Figure]:
    (n, k), m = session.scale.reference, session.scale.overload_height
    rows = np.random.default_rng(0).standard_normal((m, k), np.float32).astype("f2").tobytes()
    header = {"op": "gemm", "shape": [m, k], "dtype": "f16", "bytes": len(rows)}
    request = json.dumps(header).encode() + b"\n" + rows
    with contextlib.ExitStack() as stack, on_cores(1):
        callers = [
            stack.enter_context(contextlib.closing(Caller(daemon, request, 2 * m * n)))
            for _ in range(FACTOR * REQUESTS_IN_MEMORY)
        ]
        callers[0].call()
        expected = bytes(callers[0].result)
        calm = [flood(callers[:count], expected, session.seconds(0.45)) for count in (3, 7)]
        rest_bytes = daemon.unbudgeted_bytes()
        with daemon.watch_memory() as seen:
            tally = flood(callers, expected, session.seconds(1.5))

    peak_per_s = max(each.completed_per_s for each in calm)
    offered_per_s = tally.completed_per_s + len(tally.refused_ms) / tally.seconds
    name = f"{len(callers)} payloads of M={m}"
    yield Figure(f"{name}: offered", offered_per_s, "req/s", peak_per_s)
    yield Figure(f"{name}: completed", tally.completed_per_s, "req/s", peak_per_s, SHARE_OF_PEAK)
    for kind, times_ms in (("success", tally.completed_ms), ("refusal", tally.refused_ms)):
        for percent in (50, 99) if times_ms else ():
            yield Figure(f"{name}: {kind} p{percent}", float(np.percentile(times_ms, percent)), "ms")
    grown_bytes = max(seen) - rest_bytes
    yield Figure(f"{name}: resident growth", grown_bytes / MIB, "MiB", memory_bytes / MIB, at_most_times(1))


def past_the_rate(session: Session, daemon: Daemon, transport: str) -> Figure:
    """Single rows are not refused: what does not fit a pipeline or a ring waits in the client."""
    load = {"transport": transport, "clients": min(4, session.scale.clients)}
    with on_cores(1):
        (calm,) = session.bench(0.2, daemon, depth=64, **load)
        peak_per_s = calm["requests_per_s"]
        (run,) = session.bench(0.04, daemon, depth=640, rate=round(FACTOR * peak_per_s), warm_up=0, **load)
    name = f"{transport} M=1 at ten times its peak rate: completed"
    return Figure(name, run["requests_per_s"], "req/s", peak_per_s, SHARE_OF_PEAK)


def overload(session: Session) -> Iterator[Figure]:
    session.stop()
    memory_bytes = REQUESTS_IN_MEMORY * 2 * session.scale.overload_height * sum(session.scale.reference)
    limits = {"memory_bytes": memory_bytes, "region_bytes": memory_bytes}
    with on_cores(0):
        daemon = session.new_daemon(session.reference, limits=limits)
    try:
        daemon.wait_ready()
        yield from past_the_memory(session, daemon, memory_bytes)
        for transport in ("payload", "ring"):
            yield past_the_rate(session, daemon, transport)
    finally:
        daemon.stop()
